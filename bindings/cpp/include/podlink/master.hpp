// TensorFlow's Master over podlink's executors, and single functions that a node exposes.
#ifndef PODLINK_MASTER_HPP
#define PODLINK_MASTER_HPP

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "podlink/local_master.hpp"

namespace podlink {

// The call that a function is serving.
class CallContext {
 public:
  CallContext(PodlinkCall call, uint64_t step_id) : call_(call), step_id_(step_id) {}
  uint64_t step_id() const { return step_id_; }
  // OK while the call is wanted, and otherwise why it is not.
  Status Check() const { return Wait(std::chrono::microseconds(0)); }
  // Check that first sleeps until the call is no longer wanted, or the time is up.
  Status Wait(std::chrono::microseconds timeout = std::chrono::microseconds::max()) const {
    return internal::Call(PodlinkCallWait, call_, Within(timeout).timeout_us());
  }

 private:
  PodlinkCall call_;
  uint64_t step_id_;
};

// Gets empty outputs to add to. It may run on several threads at once, and what it throws reaches
// the caller as UNKNOWN.
using Function = std::function<Status(const CallContext &, const std::vector<Tensor> &inputs,
                                      std::vector<Tensor> *outputs)>;
// A Function whose values may each be several named tensors, such as a Python dict.
using BatchFunction = std::function<Status(const CallContext &, const std::vector<Batch> &inputs,
                                           std::vector<Batch> *outputs)>;

namespace internal {

// Function or BatchFunction.
template <typename Value>
using FunctionOver =
    std::function<Status(const CallContext &, const std::vector<Value> &, std::vector<Value> *)>;

template <typename Value>
PodlinkCode RunFunction(void *function, PodlinkCall call, const PodlinkFunctionRequest *request,
                        PodlinkError *error) noexcept {
  return Report(error, [&]() -> Status {
    PodlinkBatchList held{};
    if (request->inputs.count > 0)
      PODLINK_RETURN_IF_ERROR(Call(PodlinkBatchListHold, &request->inputs, &held));
    std::vector<Value> inputs, outputs;
    PODLINK_RETURN_IF_ERROR(TakeValues(held, held.owner, &inputs));
    PODLINK_RETURN_IF_ERROR((*static_cast<FunctionOver<Value> *>(function))(
        {call, request->step_id}, inputs, &outputs));
    if (outputs.empty()) return {};
    RequestRoom room;
    auto result = PODLINK_INIT(PodlinkStepResult);
    result.values = room.Values(outputs);
    PODLINK_RETURN_IF_ERROR(room.status());
    return Call(PodlinkCallReply, call, &result);
  });
}

// Describes functions, and owns their copies until the library has taken them.
template <typename Value>
class FunctionTables {
 public:
  void Add(const char *name, FunctionOver<Value> function) {
    copies_.push_back(std::make_unique<FunctionOver<Value>>(std::move(function)));
    auto destroy = [](void *copy) { delete static_cast<FunctionOver<Value> *>(copy); };
    tables_.push_back(
        {name, *copies_.back() ? RunFunction<Value> : nullptr, {copies_.back().get(), destroy, 0}});
  }
  const std::vector<PodlinkFunction> &tables() const { return tables_; }
  Status GiveAwayIfOk(Status status) {
    if (status.ok())
      for (auto &copy : copies_) static_cast<void>(copy.release());
    return status;
  }

 private:
  std::vector<std::unique_ptr<FunctionOver<Value>>> copies_;
  std::vector<PodlinkFunction> tables_;
};

template <typename Value>
StatusOr<Handle> ExposeFunction(PodlinkNode node, const std::string &name,
                                FunctionOver<Value> function) {
  PODLINK_RETURN_IF_ERROR(CheckText(name, "name"));
  FunctionTables<Value> functions;
  functions.Add(name.c_str(), std::move(function));
  Handle exposure;
  PODLINK_RETURN_IF_ERROR(functions.GiveAwayIfOk(
      Call(PodlinkNodeExpose, node, functions.tables().data(), exposure.out())));
  return exposure;
}

template <typename Value>
StatusOr<std::vector<Value>> CallFunction(PodlinkPeer peer, const std::string &name,
                                          const std::vector<Value> &inputs, Within within) {
  PODLINK_RETURN_IF_ERROR(CheckText(name, "name"));
  RequestRoom room;
  PodlinkBatchList in = room.Values(inputs), out{};
  PODLINK_RETURN_IF_ERROR(room.status());
  PODLINK_RETURN_IF_ERROR(Call(PodlinkPeerCall, peer, name.c_str(), &in, within.timeout_us(),
                               within.cancellation(), &out));
  std::vector<Value> outputs;
  PODLINK_RETURN_IF_ERROR(TakeValues(out, out.owner, &outputs));
  return outputs;
}

}  // namespace internal

// What runs a master's graphs: either of these. A Master copies what it needs.
struct MasterEnv {
  // What the default executor's graphs may call.
  std::map<std::string, Function> functions;
  const PodlinkExecutor *executor = nullptr;
};

// Its methods run on the caller's thread, and call `done` before they return. Destroying it closes
// its sessions and unregisters it; its clients then get UNAVAILABLE.
class Master {
 public:
  using MyClosure = std::function<void(const Status &)>;

  Master(MasterEnv *env, double session_gc_seconds) { Open(Create(*env, session_gc_seconds)); }
  // A master of the host's own.
  explicit Master(const PodlinkMasterMethods &methods) {
    Open(internal::Call(PodlinkMasterFromMethods, &methods, handle_.out()));
  }

  // Why the master could not be made, if so. Its methods then report that, and it cannot be
  // registered.
  const Status &status() const { return status_; }
  PodlinkMaster handle() const { return handle_.get(); }

  // Offers the master to a node's peers, and registers it under the node's address.
  Status Serve(PodlinkNode node, int64_t default_timeout_in_ms = 0) const {
    PODLINK_RETURN_IF_ERROR(status_);
    return internal::Call(PodlinkNodeServeMaster, node, handle(),
                          internal::MillisToMicros(default_timeout_in_ms));
  }

#define PODLINK_MASTER_METHOD(X)                                             \
  void X(const X##Request *request, X##Response *response, MyClosure done) { \
    done(status_.ok() ? client_.X(nullptr, request, response) : status_);    \
  }
  PODLINK_MASTER_METHOD(CreateSession)
  PODLINK_MASTER_METHOD(ExtendSession)
  PODLINK_MASTER_METHOD(PartialRunSetup)
  PODLINK_MASTER_METHOD(CloseSession)
  PODLINK_MASTER_METHOD(ListDevices)
  PODLINK_MASTER_METHOD(Reset)
  PODLINK_MASTER_METHOD(MakeCallable)
  PODLINK_MASTER_METHOD(ReleaseCallable)
#undef PODLINK_MASTER_METHOD

  void RunStep(CallOptions *options, const RunStepRequestWrapper *request,
               MutableRunStepResponseWrapper *response, MyClosure done) {
    ProtoRunStepRequest view(&request->ToProto());
    done(status_.ok() ? client_.RunStep(options, &view, response) : status_);
  }
  void RunCallable(CallOptions *options, const RunCallableRequest *request,
                   RunCallableResponse *response, MyClosure done) {
    done(status_.ok() ? client_.RunCallable(options, request, response) : status_);
  }

 private:
  Status Create(const MasterEnv &env, double session_gc_seconds) {
    internal::RequestRoom room;
    internal::FunctionTables<Tensor> functions;
    for (const auto &[name, function] : env.functions) functions.Add(room.Text(name), function);
    PODLINK_RETURN_IF_ERROR(room.status());
    PodlinkMasterOptions options{
        sizeof options, env.executor, functions.tables().data(), functions.tables().size(),
        Within(std::chrono::duration<double>(session_gc_seconds)).timeout_us()};
    return functions.GiveAwayIfOk(internal::Call(PodlinkMasterCreate, &options, handle_.out()));
  }

  void Open(Status made) {
    status_ =
        made.ok() ? internal::Call(PodlinkMasterClient, handle(), client_.handle_.out()) : made;
  }

  Handle handle_;
  LocalMaster client_;
  Status status_;
};

inline void LocalMaster::Register(const std::string &target, Master *master,
                                  int64_t default_timeout_in_ms) {
  if (master && internal::CheckText(target, "target").ok())
    LocalMasterRegister(target.c_str(), master->handle(),
                        internal::MillisToMicros(default_timeout_in_ms), nullptr);
}

// Lets a node's peers call a function for as long as the result lives.
inline StatusOr<Handle> Expose(PodlinkNode node, const std::string &name, Function function) {
  return internal::ExposeFunction<Tensor>(node, name, std::move(function));
}

inline StatusOr<Handle> ExposeWithBatches(PodlinkNode node, const std::string &name,
                                          BatchFunction function) {
  return internal::ExposeFunction<Batch>(node, name, std::move(function));
}

// Runs a function that a peer exposes, at most once.
inline StatusOr<std::vector<Tensor>> CallPeer(PodlinkPeer peer, const std::string &name,
                                              const std::vector<Tensor> &inputs,
                                              Within within = {}) {
  return internal::CallFunction(peer, name, inputs, within);
}

// CallPeer for values that may each be several named tensors.
inline StatusOr<std::vector<Batch>> CallPeerWithBatches(PodlinkPeer peer, const std::string &name,
                                                        const std::vector<Batch> &inputs,
                                                        Within within = {}) {
  return internal::CallFunction(peer, name, inputs, within);
}

}  // namespace podlink

#endif
