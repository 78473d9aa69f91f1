// The requests and responses of TensorFlow's master, with the accessors of its protobuf messages.
// They hold native values: a tensor is a Tensor, and what only an executor reads is a string.
#ifndef PODLINK_MASTER_MESSAGES_HPP
#define PODLINK_MASTER_MESSAGES_HPP

#include <string>
#include <utility>
#include <vector>

#include "podlink/tensor.hpp"

#define PODLINK_FIELD(Type, name)                             \
 public:                                                      \
  const Type &name() const { return name##_; }                \
  Type *mutable_##name() { return &name##_; }                 \
  void set_##name(Type value) { name##_ = std::move(value); } \
                                                              \
 private:                                                     \
  Type name##_ {}

#define PODLINK_REPEATED(Type, name)                                           \
 public:                                                                       \
  const std::vector<Type> &name() const { return name##_; }                    \
  const Type &name(int i) const { return name##_.at(static_cast<size_t>(i)); } \
  int name##_size() const { return static_cast<int>(name##_.size()); }         \
  std::vector<Type> *mutable_##name() { return &name##_; }                     \
  Type *add_##name() { return &name##_.emplace_back(); }                       \
  void add_##name(Type value) { name##_.push_back(std::move(value)); }         \
                                                                               \
 private:                                                                      \
  std::vector<Type> name##_

namespace podlink {

class ConfigProto {
  PODLINK_REPEATED(std::string, device_filters);
  PODLINK_FIELD(std::string, cluster_def);
  PODLINK_FIELD(std::string, executor_options);
};

class RunOptions {
  // As in TensorFlow, it has no effect at this level: copy it into CallOptions.
  PODLINK_FIELD(int64_t, timeout_in_ms);
  PODLINK_FIELD(std::string, executor_options);
};

class RunMetadata {
  PODLINK_FIELD(std::string, executor_metadata);
};

class NamedTensorProto {
  PODLINK_FIELD(std::string, name);
  PODLINK_FIELD(Tensor, tensor);
};

class DeviceAttributes {
  PODLINK_FIELD(std::string, name);
  PODLINK_FIELD(std::string, device_type);
  PODLINK_FIELD(int64_t, memory_limit);
};

class CallableOptions {
  PODLINK_REPEATED(std::string, feed);
  PODLINK_REPEATED(std::string, fetch);
  PODLINK_REPEATED(std::string, target);
  PODLINK_FIELD(RunOptions, run_options);
};

class CreateSessionRequest {
  PODLINK_FIELD(std::string, graph_def);
  PODLINK_FIELD(ConfigProto, config);
  PODLINK_FIELD(std::string, target);
};

class CreateSessionResponse {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(int64_t, graph_version);
};

class ExtendSessionRequest {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(std::string, graph_def);
  PODLINK_FIELD(int64_t, current_graph_version);
};

class ExtendSessionResponse {
  PODLINK_FIELD(int64_t, new_graph_version);
};

class RunStepRequest {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_REPEATED(NamedTensorProto, feed);
  PODLINK_REPEATED(std::string, fetch);
  PODLINK_REPEATED(std::string, target);
  PODLINK_FIELD(RunOptions, options);
  PODLINK_FIELD(std::string, partial_run_handle);
  // As in TensorFlow's LocalMaster, errors are returned whatever this says.
  PODLINK_FIELD(bool, store_errors_in_response_body);
  PODLINK_FIELD(int64_t, request_id);
};

class RunStepResponse {
  PODLINK_REPEATED(NamedTensorProto, tensor);
  PODLINK_FIELD(RunMetadata, metadata);
};

class PartialRunSetupRequest {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_REPEATED(std::string, feed);
  PODLINK_REPEATED(std::string, fetch);
  PODLINK_REPEATED(std::string, target);
  PODLINK_FIELD(int64_t, request_id);
};

class PartialRunSetupResponse {
  PODLINK_FIELD(std::string, partial_run_handle);
};

class CloseSessionRequest {
  PODLINK_FIELD(std::string, session_handle);
};

class CloseSessionResponse {};

class ListDevicesRequest {
  PODLINK_FIELD(std::string, session_handle);
};

class ListDevicesResponse {
  PODLINK_REPEATED(DeviceAttributes, local_device);
  PODLINK_REPEATED(DeviceAttributes, remote_device);
};

class ResetRequest {
  PODLINK_REPEATED(std::string, container);
  PODLINK_REPEATED(std::string, device_filters);
};

class ResetResponse {};

class MakeCallableRequest {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(CallableOptions, options);
  PODLINK_FIELD(int64_t, request_id);
};

class MakeCallableResponse {
  PODLINK_FIELD(int64_t, handle);
};

class RunCallableRequest {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(int64_t, handle);
  PODLINK_REPEATED(Tensor, feed);
  PODLINK_FIELD(int64_t, request_id);
};

class RunCallableResponse {
  PODLINK_REPEATED(Tensor, fetch);
  PODLINK_FIELD(RunMetadata, metadata);
};

class ReleaseCallableRequest {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(int64_t, handle);
};

class ReleaseCallableResponse {};

namespace internal {

inline Status TensorAt(const std::vector<NamedTensorProto> &list, size_t i, Tensor *out) {
  if (i >= list.size()) return errors::InvalidArgument("tensor ", i, " is not among ", list.size());
  *out = list[i].tensor();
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
  Status FeedValue(size_t i, Tensor *out) const {
    return internal::TensorAt(ToProto().feed(), i, out);
  }
  size_t num_fetches() const { return ToProto().fetch().size(); }
  const std::string &fetch_name(size_t i) const { return ToProto().fetch().at(i); }
  size_t num_targets() const { return ToProto().target().size(); }
  const std::string &target_name(size_t i) const { return ToProto().target().at(i); }
  const RunOptions &options() const { return ToProto().options(); }
  bool store_errors_in_response_body() const { return ToProto().store_errors_in_response_body(); }
  int64_t request_id() const { return ToProto().request_id(); }
};

// Views a request that must outlive it.
class ProtoRunStepRequest final : public RunStepRequestWrapper {
 public:
  explicit ProtoRunStepRequest(const RunStepRequest *request) : request_(request) {}
  const RunStepRequest &ToProto() const override { return *request_; }

 private:
  const RunStepRequest *request_;
};

class MutableRunStepRequestWrapper final : public RunStepRequestWrapper {
 public:
  const RunStepRequest &ToProto() const override { return request_; }

  void set_session_handle(const std::string &handle) { request_.set_session_handle(handle); }
  void set_partial_run_handle(const std::string &handle) {
    request_.set_partial_run_handle(handle);
  }
  void add_feed(const std::string &name, const Tensor &value) {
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

class MutableRunStepResponseWrapper {
 public:
  size_t num_tensors() const { return response_.tensor().size(); }
  const std::string &tensor_name(size_t i) const { return response_.tensor().at(i).name(); }
  Status TensorValue(size_t i, Tensor *out) const {
    return internal::TensorAt(response_.tensor(), i, out);
  }
  const RunMetadata &metadata() const { return response_.metadata(); }
  RunMetadata *mutable_metadata() { return response_.mutable_metadata(); }
  Status status() const { return status_; }
  StatusCode status_code() const { return status_.code(); }
  void set_status(const Status &status) { status_ = status; }
  RunStepResponse *get_proto() { return &response_; }

 private:
  RunStepResponse response_;
  Status status_;
};

}  // namespace podlink

#undef PODLINK_FIELD
#undef PODLINK_REPEATED

#endif
