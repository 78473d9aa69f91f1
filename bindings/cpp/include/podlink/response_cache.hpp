// TensorFlow's response cache, under both of the names that it has had.
#ifndef PODLINK_RESPONSE_CACHE_HPP
#define PODLINK_RESPONSE_CACHE_HPP

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "podlink/response_cache.h"
#include "podlink/tensor.hpp"

namespace podlink {

// The first request with an id does the work, and every duplicate gets the same answer.
//
// Any thread may call any method. Each callback runs exactly once, on the thread of the call that
// triggers it, and may use the cache. If callbacks throw, the rest still run, and that call throws
// the first exception; the destructor, which answers ABORTED, drops it.
class RpcResponseCache {
 public:
  using FinishResponseCB =
      std::function<void(const Tensor &tensor, bool is_dead, const Status &status)>;

  // Limits on the finished entries, of which the oldest go first. Zero means none.
  struct Limits {
    int64_t max_bytes = 0;
    std::chrono::microseconds max_age{0};
  };

  RpcResponseCache() : RpcResponseCache(Limits()) {}
  // If the limits are refused, every callback is told why.
  explicit RpcResponseCache(const Limits &limits) {
    PodlinkResponseCacheOptions options{sizeof options, limits.max_bytes, limits.max_age.count()};
    status_ = internal::Call(PodlinkResponseCacheCreate, &options, handle_.out());
  }
  ~RpcResponseCache() {
    internal::ExceptionRelay dropped;
    handle_.reset();
  }

  // Returns true for a duplicate. Otherwise the caller must compute the response and report it.
  bool QueueRequest(int64_t request_id, int64_t step_id, const FinishResponseCB &cb) {
    return Claim(request_id, step_id, cb) == 0;
  }

  // QueueRequest that returns 0 for a duplicate, and otherwise a token for RequestFinished.
  uint64_t Claim(int64_t request_id, int64_t step_id, const FinishResponseCB &cb) {
    if (!status_.ok()) {
      if (cb) cb(Tensor(), false, status_);
      return 0;
    }
    internal::ExceptionRelay relay;
    uint64_t token =
        PodlinkQueueRequest(handle_.get(), request_id, step_id, Answer, new FinishResponseCB(cb));
    relay.Rethrow();
    return token;
  }

  // Stores the response, which shares the tensor, and runs the callbacks in order of arrival. With
  // a token, it cannot answer a later request that reuses the id.
  void RequestFinished(int64_t request_id, const Tensor &tensor, bool is_dead, const Status &status,
                       uint64_t token = 0) {
    const Tensor kept = tensor;  // a callback may destroy the caller's
    StatusOr<const PodlinkTensor *> view = kept.Describe();
    PodlinkError outcome;
    (status.ok() ? view.status() : status).CopyTo(&outcome);
    Trigger(PodlinkFinishRequest, request_id, token,
            kept.IsInitialized() ? view.value_or(nullptr) : nullptr, is_dead, &outcome);
  }
  void OnRequestFinished(int64_t request_id, const Tensor &tensor, bool is_dead,
                         const Status &status) {
    RequestFinished(request_id, tensor, is_dead, status);
  }

  // The callbacks of a request that has not finished get ABORTED.
  void EraseRequestId(int64_t request_id) { Trigger(::EraseRequestId, request_id); }
  void CleanEntriesForStep(int64_t step_id) { Trigger(::CleanEntriesForStep, step_id); }

  int64_t size() const { return stats().size; }
  PodlinkResponseCacheStats stats() const {
    auto stats = PODLINK_INIT(PodlinkResponseCacheStats);
    PodlinkResponseCacheGetStats(handle_.get(), &stats, nullptr);
    return stats;
  }

 private:
  // These functions fail only where no request can have been queued.
  template <typename Function, typename... Arguments>
  void Trigger(Function function, Arguments... arguments) {
    internal::ExceptionRelay relay;
    function(handle_.get(), arguments..., nullptr);
    relay.Rethrow();
  }

  static void Answer(const PodlinkTensor *shown, bool is_dead, const PodlinkError *status,
                     void *user_data) noexcept {
    internal::ExceptionRelay::Run([&] {
      std::unique_ptr<FinishResponseCB> cb(static_cast<FinishResponseCB *>(user_data));
      if (!*cb) return;
      if (StatusOr<Tensor> tensor = shown ? Tensor::Hold(*shown) : Tensor(); tensor.ok()) {
        (*cb)(*tensor, is_dead, Status(*status));
      } else {
        (*cb)(Tensor(), false, tensor.status());
      }
    });
  }

  Handle handle_;
  Status status_;
};

using GrpcResponseCache = RpcResponseCache;

// Remembers the last ids it accepted, to refuse a duplicate whose response has been erased.
class RecentRequestIds {
 public:
  explicit RecentRequestIds(int num_tracked_request_ids, int num_shards = 1)
      : status_(internal::Call(PodlinkRecentRequestIdsCreate, num_tracked_request_ids, num_shards,
                               handle_.out())) {}

  // Gives ABORTED for an id that it remembers. Id 0 always passes.
  Status TrackUnique(int64_t request_id, const std::string &method_name) {
    PODLINK_RETURN_IF_ERROR(status_);
    return internal::Call(::TrackUnique, handle_.get(), request_id, method_name.c_str());
  }
  // TensorFlow puts the request in the error's text; podlink leaves it unread.
  template <typename Request>
  Status TrackUnique(int64_t request_id, const std::string &method_name,
                     const Request & /*request*/) {
    return TrackUnique(request_id, method_name);
  }

 private:
  Handle handle_;
  Status status_;
};

using ::GetUniqueRequestId;

}  // namespace podlink

#endif
