// A step's request and response, behind the wrappers of TensorFlow's message_wrappers.h.
#ifndef PODLINK_MESSAGE_WRAPPERS_HPP
#define PODLINK_MESSAGE_WRAPPERS_HPP

#include <string>
#include <vector>

#include "podlink/convert.hpp"
#include "podlink/master_messages.hpp"

namespace podlink {
namespace internal {

template <typename AnyTensor>
Status TensorAt(const std::vector<NamedTensorProto> &list, size_t i, AnyTensor *out) {
  if (i >= list.size()) return errors::InvalidArgument("tensor ", i, " is not among ", list.size());
  PODLINK_ASSIGN_OR_RETURN(*out, Convert<AnyTensor>(list[i].tensor()));
  return {};
}

}  // namespace internal

class RunStepRequestWrapper {
 public:
  virtual ~RunStepRequestWrapper() = default;
  virtual const RunStepRequest &ToProto() const = 0;

  const std::string &session_handle() const { return ToProto().session_handle(); }
  const std::string &partial_run_handle() const { return ToProto().partial_run_handle(); }
  size_t num_feeds() const { return ToProto().feed().size(); }
  const std::string &feed_name(size_t i) const { return ToProto().feed().at(i).name(); }
  Status FeedValue(size_t i, Tensor *out) const { return FeedValue<Tensor>(i, out); }
  template <typename AnyTensor>
  Status FeedValue(size_t i, AnyTensor *out) const {
    return internal::TensorAt(ToProto().feed(), i, out);
  }
  size_t num_fetches() const { return ToProto().fetch().size(); }
  const std::string &fetch_name(size_t i) const { return ToProto().fetch().at(i); }
  size_t num_targets() const { return ToProto().target().size(); }
  const std::string &target_name(size_t i) const { return ToProto().target().at(i); }
  const RunOptions &options() const { return ToProto().options(); }
  bool store_errors_in_response_body() const { return ToProto().store_errors_in_response_body(); }
  int64_t request_id() const { return ToProto().request_id(); }

  std::string DebugString() const {
    std::string text = "session " + session_handle();
    for (const auto &feed : ToProto().feed())
      text += "\nfeed " + feed.name() + ": " + feed.tensor().DebugString();
    for (const std::string &fetch : ToProto().fetch()) text += "\nfetch " + fetch;
    for (const std::string &target : ToProto().target()) text += "\ntarget " + target;
    return text;
  }
};

// Views a request that must outlive it.
class ProtoRunStepRequest final : public RunStepRequestWrapper {
 public:
  explicit ProtoRunStepRequest(const RunStepRequest *request) : request_(request) {}
  const RunStepRequest &ToProto() const override { return *request_; }

 private:
  const RunStepRequest *request_;
};

class MutableRunStepRequestWrapper : public RunStepRequestWrapper {
 public:
  const RunStepRequest &ToProto() const override { return request_; }

  void set_session_handle(const std::string &handle) { request_.set_session_handle(handle); }
  void set_partial_run_handle(const std::string &handle) {
    request_.set_partial_run_handle(handle);
  }
  // Shares the tensor.
  virtual void add_feed(const std::string &name, const Tensor &value) {
    NamedTensorProto *feed = request_.add_feed();
    feed->set_name(name);
    feed->set_tensor(value);
  }
  void add_fetch(const std::string &name) { request_.add_fetch(name); }
  void add_target(const std::string &name) { request_.add_target(name); }
  RunOptions *mutable_options() { return request_.mutable_options(); }
  void set_store_errors_in_response_body(bool store) {
    request_.set_store_errors_in_response_body(store);
  }

 private:
  RunStepRequest request_;
};

class InMemoryRunStepRequest : public MutableRunStepRequestWrapper {};

// Copies each feed, as encoding it would.
class MutableProtoRunStepRequest : public MutableRunStepRequestWrapper {
 public:
  void add_feed(const std::string &name, const Tensor &value) override {
    MutableRunStepRequestWrapper::add_feed(name, value.Clone());
  }
};

class MutableRunStepResponseWrapper {
 public:
  virtual ~MutableRunStepResponseWrapper() = default;

  size_t num_tensors() const { return response().tensor().size(); }
  const std::string &tensor_name(size_t i) const { return response().tensor().at(i).name(); }
  Status TensorValue(size_t i, Tensor *out) const { return TensorValue<Tensor>(i, out); }
  template <typename AnyTensor>
  Status TensorValue(size_t i, AnyTensor *out) const {
    return internal::TensorAt(response().tensor(), i, out);
  }
  const RunMetadata &metadata() const { return response().metadata(); }
  RunMetadata *mutable_metadata() { return get_proto()->mutable_metadata(); }
  Status status() const { return status_; }
  StatusCode status_code() const { return status_.code(); }
  void set_status(const Status &status) { status_ = status; }
  RunStepResponse *get_proto() { return borrowed_ ? borrowed_ : &own_; }

 private:
  friend class NonOwnedProtoRunStepResponse;
  const RunStepResponse &response() const { return borrowed_ ? *borrowed_ : own_; }

  RunStepResponse own_, *borrowed_ = nullptr;
  Status status_;
};

class InMemoryRunStepResponse : public MutableRunStepResponseWrapper {};
class OwnedProtoRunStepResponse : public MutableRunStepResponseWrapper {};

// Fills a response that must outlive it.
class NonOwnedProtoRunStepResponse : public MutableRunStepResponseWrapper {
 public:
  explicit NonOwnedProtoRunStepResponse(RunStepResponse *response) { borrowed_ = response; }
};

}  // namespace podlink

#endif
