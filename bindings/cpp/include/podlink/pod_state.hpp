// TensorFlow's pod state, the service that it keeps running, and that service's client.
// PodlinkPodStateConfigure sets where services listen; by default that is loopback.
#ifndef PODLINK_POD_STATE_HPP
#define PODLINK_POD_STATE_HPP

#include <memory>
#include <string>
#include <vector>

#include "podlink/compilation_cache.hpp"
#include "podlink/pod_state.h"

namespace podlink {

inline constexpr char kTpuPodStateResourceName[] = PODLINK_POD_STATE_NAME;

// Lets other hosts look programs up in a cache, which it keeps alive. Destroying it is
// Shutdown(20).
class TpuCompilationCacheService {
 public:
  explicit TpuCompilationCacheService(tpu::TpuCompilationCacheInterface *cache) {
    status_ = cache ? cache->status() : errors::InvalidArgument("the service's cache is null");
    if (status_.ok())
      status_ = internal::Call(PodlinkCacheServiceCreate, cache->handle(), handle_.out());
  }

  // Serves on the port from GetServerAddressAndPort, or else binds one.
  Status Start(std::string *server_address = nullptr) {
    PODLINK_RETURN_IF_ERROR(status_);
    auto address = internal::FetchString(TpuCompilationCacheServiceStart, handle_.get());
    if (address.ok() && server_address) *server_address = *address;
    return address.status();
  }

  // Returns false if it had never started, or fetches were cut short.
  bool Shutdown(int timeout_sec) {
    bool drained = false;
    Within within(std::chrono::seconds{timeout_sec});
    TpuCompilationCacheServiceShutdown(handle_.get(), within.timeout_us(), 0, &drained, nullptr);
    return drained;
  }

  void SetMemoryQuota(size_t max_bytes) {
    TpuCompilationCacheServiceSetMemoryQuota(handle_.get(), max_bytes, nullptr);
  }

 private:
  friend class TpuPodState;
  Status status_;
  Handle handle_;
};

// At its last Unref it gives the service 20 s to shut down, and then gives the port back.
class TpuPodState : public ResourceBase {
 public:
  // `service` may be null, and `service_port` negative.
  TpuPodState(int service_port, std::unique_ptr<TpuCompilationCacheService> service) {
    // This fails only in a forked child, which has nothing to give back.
    PodlinkPodStateCreate(service_port, service ? service->handle_.release() : 0, handle_.out(),
                          nullptr);
  }
  // Takes over a PodlinkPodState.
  explicit TpuPodState(Handle state) : handle_(std::move(state)) {}
  ~TpuPodState() override = default;

  std::string DebugString() const override {
    auto text = internal::FetchString(TpuPodStateDebugString, handle_.get());
    return text.ok() ? *text : text.status().ToString();
  }

 private:
  Handle handle_;
};

// Gives a reference that the caller must drop.
inline Status GetTPUPodState(const ResourceMgr *rmgr, TpuPodState **pod_state) {
  if (!rmgr) return errors::Internal("get the pod state: there is no resource manager");
  Status status = rmgr->Lookup(rmgr->default_container(), kTpuPodStateResourceName, pod_state);
  if (!errors::IsNotFound(status)) return status;
  return errors::FailedPrecondition(
      "get the pod state: the resource manager has none; construct it first");
}

inline bool HasTPUPodState(const ResourceMgr *rmgr) {
  TpuPodState *state = nullptr;
  bool has = GetTPUPodState(rmgr, &state).ok();
  core::ScopedUnref unref(state);
  return has;
}

// Binds the port that the next service will serve on. Until one takes it, the answer is the same.
inline Status GetServerAddressAndPort(std::string *server_address, int *serving_port) {
  if (!server_address || !serving_port)
    return errors::InvalidArgument("GetServerAddressAndPort: an output is null");
  int32_t port = 0;
  auto address = internal::FetchString([&](PodlinkBytes *bytes, PodlinkError *error) {
    return ::GetServerAddressAndPort(bytes, &port, error);
  });
  if (address.ok()) *server_address = *address, *serving_port = port;
  return address.status();
}

// Serves the cache, and replaces any earlier pod state in one step. A failure changes neither that
// nor the output, which is a JSON object with "server_address" and "devices_per_host".
inline Status ConstructTpuPodState(ResourceMgr *rmgr,
                                   const std::vector<int32_t> &num_devices_per_host,
                                   tpu::TpuCompilationCacheInterface *compilation_cache,
                                   std::string *host_config_proto) {
  if (!compilation_cache || !host_config_proto)
    return errors::InvalidArgument("construct the pod state: the cache or the output is null");
  PODLINK_RETURN_IF_ERROR(compilation_cache->status());
  // `rmgr` holds C++ objects, so the library's state is made in a manager of its own first. With
  // no `rmgr` there is none, which the library refuses after giving the port back.
  Handle staging, state;
  if (rmgr)
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkResourceMgrCreate, nullptr, staging.out()));
  auto config =
      internal::FetchString(::ConstructTpuPodState, staging.get(), num_devices_per_host.data(),
                            num_devices_per_host.size(), compilation_cache->handle());
  PODLINK_RETURN_IF_ERROR(config.status());
  PODLINK_RETURN_IF_ERROR(internal::Call(::GetTPUPodState, staging.get(), state.out()));
  PODLINK_RETURN_IF_ERROR(rmgr->Replace(rmgr->default_container(), kTpuPodStateResourceName,
                                        new TpuPodState(std::move(state))));
  *host_config_proto = *config;
  return {};
}

namespace tpu {

// Fetches programs from a service or a pod's host, and keeps the most recently used. Any thread may
// call it, and a slow fetch holds up nobody else. It may be a counted resource or a plain object.
class TpuCompilationCacheRpcLookup : public ResourceBase {
 public:
  // If the arguments are refused, every call says why.
  TpuCompilationCacheRpcLookup(const std::string &server_address, int64_t max_cache_size) {
    status_ = internal::CheckText(server_address, "the server's address");
    status_.Update(internal::Call(PodlinkRpcLookupCreate, server_address.c_str(), max_cache_size,
                                  handle_.out()));
  }
  // Each of the two keeps its own count of references.
  TpuCompilationCacheRpcLookup(TpuCompilationCacheRpcLookup &&other) noexcept {
    *this = std::move(other);
  }
  TpuCompilationCacheRpcLookup &operator=(TpuCompilationCacheRpcLookup &&other) noexcept {
    status_ = std::move(other.status_);
    handle_ = std::move(other.handle_);
    return *this;
  }

  std::string DebugString() const override { return "A client of a compilation cache"; }

  Status Lookup(const std::string &proto_key, std::unique_ptr<CompilationCacheEntryRef> *entry,
                CompilationCacheFetchTarget fetch_target = MAIN, const Within &within = {}) {
    return Fetch(entry, fetch_target, within, GetTpuProgram, proto_key.data(), proto_key.size());
  }
  Status Lookup(int64_t uid, int proto_index, std::unique_ptr<CompilationCacheEntryRef> *entry,
                CompilationCacheFetchTarget fetch_target = MAIN, const Within &within = {}) {
    return Fetch(entry, fetch_target, within, GetTpuProgramByUid, uid, proto_index);
  }

 private:
  template <typename Function, typename... Which>
  Status Fetch(std::unique_ptr<CompilationCacheEntryRef> *entry, CompilationCacheFetchTarget target,
               const Within &within, Function fetch, Which... which) {
    if (!entry) return errors::InvalidArgument("Lookup: the output is null");
    entry->reset();
    PODLINK_RETURN_IF_ERROR(status_);
    auto program = PODLINK_INIT(PodlinkProgram);
    PODLINK_RETURN_IF_ERROR(internal::Call(fetch, handle_.get(), which..., &program, target,
                                           within.timeout_us(), within.cancellation()));
    *entry = std::make_unique<CompilationCacheEntryRef>(TpuCompilationCacheEntry(program));
    return {};
  }

  Status status_;
  Handle handle_;
};

}  // namespace tpu
}  // namespace podlink

#endif
