// TensorFlow's LocalMaster, for a master in this process or on another node.
// Include podlink/master.hpp, which adds Master and LocalMaster::Register.
#ifndef PODLINK_LOCAL_MASTER_HPP
#define PODLINK_LOCAL_MASTER_HPP

#include <algorithm>
#include <atomic>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <string>

#include "podlink/master_records.hpp"
#include "podlink/message_wrappers.hpp"

namespace podlink {
namespace internal {

inline int64_t MillisToMicros(int64_t ms) {
  return std::clamp<int64_t>(ms, -1, std::numeric_limits<int64_t>::max() / 1000) * 1000;
}

}  // namespace internal

// Any thread may use it. Unlike TensorFlow's, it remembers a cancellation for its whole life.
class CallOptions {
 public:
  // 0 stands for the master's default, and less for no limit.
  void SetTimeout(int64_t ms) { timeout_ms_ = ms; }
  int64_t GetTimeout() const { return timeout_ms_; }

  void StartCancel() {
    cancellation_.Cancel();
    std::lock_guard lock(mutex_);
    cancelled_ = true;
    RunCallback();
  }
  // The callback runs once: at StartCancel, or now if that has been.
  void SetCancelCallback(std::function<void()> callback) {
    std::lock_guard lock(mutex_);
    callback_ = std::move(callback);
    if (cancelled_) RunCallback();
  }
  // Waits for a callback that is running on another thread.
  void ClearCancelCallback() { SetCancelCallback(nullptr); }

  PodlinkCallOptions view() const {
    return {sizeof(PodlinkCallOptions), internal::MillisToMicros(timeout_ms_),
            cancellation_.handle(), nullptr, nullptr};
  }

 private:
  void RunCallback() {
    if (auto callback = std::exchange(callback_, nullptr)) callback();
  }

  Cancellation cancellation_;
  std::atomic<int64_t> timeout_ms_{0};
  std::recursive_mutex mutex_;
  bool cancelled_ = false;
  std::function<void()> callback_;
};

// The methods block, and any thread may call them. CallOptions may be null.
class MasterInterface {
 public:
  virtual ~MasterInterface() = default;
  virtual Status CreateSession(CallOptions *, const CreateSessionRequest *,
                               CreateSessionResponse *) = 0;
  virtual Status ExtendSession(CallOptions *, const ExtendSessionRequest *,
                               ExtendSessionResponse *) = 0;
  virtual Status PartialRunSetup(CallOptions *, const PartialRunSetupRequest *,
                                 PartialRunSetupResponse *) = 0;
  virtual Status RunStep(CallOptions *, RunStepRequestWrapper *,
                         MutableRunStepResponseWrapper *) = 0;
  virtual Status RunStep(CallOptions *options, const RunStepRequest *request,
                         RunStepResponse *response) {
    ProtoRunStepRequest wrapped(request);
    MutableRunStepResponseWrapper result;
    PODLINK_RETURN_IF_ERROR(RunStep(options, &wrapped, &result));
    *response = std::move(*result.get_proto());
    return {};
  }
  // The caller owns the results.
  virtual MutableRunStepRequestWrapper *CreateRunStepRequest() {
    return new InMemoryRunStepRequest;
  }
  virtual MutableRunStepResponseWrapper *CreateRunStepResponse() {
    return new InMemoryRunStepResponse;
  }
  virtual Status CloseSession(CallOptions *, const CloseSessionRequest *,
                              CloseSessionResponse *) = 0;
  virtual Status ListDevices(CallOptions *, const ListDevicesRequest *, ListDevicesResponse *) = 0;
  virtual Status Reset(CallOptions *, const ResetRequest *, ResetResponse *) = 0;
  virtual Status MakeCallable(CallOptions *, const MakeCallableRequest *,
                              MakeCallableResponse *) = 0;
  virtual Status RunCallable(CallOptions *, const RunCallableRequest *, RunCallableResponse *) = 0;
  virtual Status ReleaseCallable(CallOptions *, const ReleaseCallableRequest *,
                                 ReleaseCallableResponse *) = 0;
};

class Master;

// podlink/master.h says what each method does.
class LocalMaster final : public MasterInterface {
 public:
  LocalMaster(const LocalMaster &) = delete;
  LocalMaster &operator=(const LocalMaster &) = delete;

  // The first registration of a target stands, until it is unregistered or the master is
  // destroyed. This one is defined in podlink/master.hpp.
  static void Register(const std::string &target, Master *master, int64_t default_timeout_in_ms);

  // Returns whether the target was in use.
  static bool Unregister(const std::string &target) {
    return internal::CheckText(target, "target").ok() &&
           LocalMasterUnregister(target.c_str(), nullptr) == PODLINK_OK;
  }

  // Null if this process has no such target.
  static std::unique_ptr<LocalMaster> Lookup(const std::string &target) {
    std::unique_ptr<LocalMaster> client(new LocalMaster);
    bool found = internal::CheckText(target, "target").ok() &&
                 LocalMasterLookup(target.c_str(), client->handle_.out(), nullptr) == PODLINK_OK;
    return found ? std::move(client) : nullptr;
  }

  // Lookup, or else the master of the node at that address.
  static StatusOr<std::unique_ptr<LocalMaster>> Connect(PodlinkNode node, const std::string &target,
                                                        Within within = std::chrono::seconds(3)) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(target, "target"));
    std::unique_ptr<LocalMaster> client(new LocalMaster);
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkNodeConnectMaster, node, target.c_str(),
                                           within.timeout_us(), within.cancellation(),
                                           client->handle_.out()));
    return client;
  }

  Status CreateSession(CallOptions *options, const CreateSessionRequest *request,
                       CreateSessionResponse *response) override {
    internal::RequestRoom room;
    const ConfigProto &config = request->config();
    PodlinkCreateSessionRequest in{sizeof in,
                                   internal::SpanOf(request->graph_def()),
                                   internal::SpanOf(config.executor_options()),
                                   internal::SpanOf(config.cluster_def()),
                                   room.Names(config.device_filters()),
                                   room.Text(request->target())};
    auto out = PODLINK_INIT(PodlinkCreateSessionResponse);
    PODLINK_RETURN_IF_ERROR(Call(LocalMasterCreateSession, options, room, &in, &out));
    Handle owner(out.owner);
    response->set_session_handle(out.session_handle);
    response->set_graph_version(out.graph_version);
    return {};
  }

  Status ExtendSession(CallOptions *options, const ExtendSessionRequest *request,
                       ExtendSessionResponse *response) override {
    internal::RequestRoom room;
    PodlinkExtendSessionRequest in{sizeof in, room.Text(request->session_handle()),
                                   internal::SpanOf(request->graph_def()),
                                   request->current_graph_version()};
    auto out = PODLINK_INIT(PodlinkExtendSessionResponse);
    PODLINK_RETURN_IF_ERROR(Call(LocalMasterExtendSession, options, room, &in, &out));
    response->set_new_graph_version(out.new_graph_version);
    return {};
  }

  Status PartialRunSetup(CallOptions *options, const PartialRunSetupRequest *request,
                         PartialRunSetupResponse *response) override {
    internal::RequestRoom room;
    PodlinkPrepareRequest in{sizeof in,
                             room.Text(request->session_handle()),
                             room.Signature(*request),
                             {},
                             request->request_id()};
    auto out = PODLINK_INIT(PodlinkPartialRunSetupResponse);
    PODLINK_RETURN_IF_ERROR(Call(LocalMasterPartialRunSetup, options, room, &in, &out));
    Handle owner(out.owner);
    response->set_partial_run_handle(out.partial_run_handle);
    return {};
  }

  using MasterInterface::RunStep;
  Status RunStep(CallOptions *options, RunStepRequestWrapper *wrapper,
                 MutableRunStepResponseWrapper *response) override {
    internal::RequestRoom room;
    const RunStepRequest &request = wrapper->ToProto();
    PodlinkRunStepRequest in{sizeof in,
                             room.Text(request.session_handle()),
                             room.Signature(request),
                             room.Values(request.feed()),
                             internal::SpanOf(request.options().executor_options()),
                             room.Text(request.partial_run_handle()),
                             request.request_id()};
    auto out = PODLINK_INIT(PodlinkStepResult);
    PODLINK_RETURN_IF_ERROR(Call(LocalMasterRunStep, options, room, &in, &out));
    std::vector<Tensor> tensors;
    PODLINK_RETURN_IF_ERROR(internal::TakeResult(out, &tensors, response->mutable_metadata()));
    std::vector<NamedTensorProto> &named = *response->get_proto()->mutable_tensor();
    named.resize(tensors.size());
    for (size_t i = 0; i < named.size(); i++) {
      named[i].set_name(request.fetch()[i]);
      named[i].set_tensor(std::move(tensors[i]));
    }
    return {};
  }

  Status CloseSession(CallOptions *options, const CloseSessionRequest *request,
                      CloseSessionResponse *) override {
    internal::RequestRoom room;
    return Call(LocalMasterCloseSession, options, room, room.Text(request->session_handle()));
  }

  Status ListDevices(CallOptions *options, const ListDevicesRequest *request,
                     ListDevicesResponse *response) override {
    internal::RequestRoom room;
    auto out = PODLINK_INIT(PodlinkListDevicesResponse);
    PODLINK_RETURN_IF_ERROR(
        Call(LocalMasterListDevices, options, room, room.Text(request->session_handle()), &out));
    Handle owner(out.owner);
    *response->mutable_local_device() = internal::CopyDevices(out.local_devices, out.local_count);
    *response->mutable_remote_device() =
        internal::CopyDevices(out.remote_devices, out.remote_count);
    return {};
  }

  Status Reset(CallOptions *options, const ResetRequest *request, ResetResponse *) override {
    internal::RequestRoom room;
    PodlinkResetRequest in{sizeof in, room.Names(request->container()),
                           room.Names(request->device_filters())};
    return Call(LocalMasterReset, options, room, &in);
  }

  Status MakeCallable(CallOptions *options, const MakeCallableRequest *request,
                      MakeCallableResponse *response) override {
    internal::RequestRoom room;
    const CallableOptions &callable = request->options();
    PodlinkPrepareRequest in{
        sizeof in, room.Text(request->session_handle()), room.Signature(callable),
        internal::SpanOf(callable.run_options().executor_options()), request->request_id()};
    auto out = PODLINK_INIT(PodlinkMakeCallableResponse);
    PODLINK_RETURN_IF_ERROR(Call(LocalMasterMakeCallable, options, room, &in, &out));
    response->set_handle(out.handle);
    return {};
  }

  Status RunCallable(CallOptions *options, const RunCallableRequest *request,
                     RunCallableResponse *response) override {
    internal::RequestRoom room;
    PodlinkRunCallableRequest in{sizeof in, room.Text(request->session_handle()), request->handle(),
                                 room.Values(request->feed()), request->request_id()};
    auto out = PODLINK_INIT(PodlinkStepResult);
    PODLINK_RETURN_IF_ERROR(Call(LocalMasterRunCallable, options, room, &in, &out));
    return internal::TakeResult(out, response->mutable_fetch(), response->mutable_metadata());
  }

  Status ReleaseCallable(CallOptions *options, const ReleaseCallableRequest *request,
                         ReleaseCallableResponse *) override {
    internal::RequestRoom room;
    PodlinkReleaseCallableRequest in{sizeof in, room.Text(request->session_handle()),
                                     request->handle()};
    return Call(LocalMasterReleaseCallable, options, room, &in);
  }

 private:
  friend class Master;
  LocalMaster() = default;

  template <typename Method, typename... Arguments>
  Status Call(Method method, const CallOptions *options, const internal::RequestRoom &room,
              Arguments... arguments) {
    PODLINK_RETURN_IF_ERROR(room.status());
    PodlinkCallOptions view = options ? options->view() : PODLINK_INIT(PodlinkCallOptions);
    return internal::Call(method, handle_.get(), &view, arguments...);
  }

  Handle handle_;
};

}  // namespace podlink

#endif
