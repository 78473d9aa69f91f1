/* The response cache, as in TensorFlow's GrpcResponseCache. It makes retries safe: the first
 * request with an id does the work, and every duplicate gets the same answer.
 *
 * Every callback runs exactly once, on the thread of the call that triggers it and before that
 * call returns. Every int64_t is a valid request id and step id. */
#ifndef PODLINK_RESPONSE_CACHE_H
#define PODLINK_RESPONSE_CACHE_H

#include "podlink/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* PodlinkRelease gives PODLINK_ABORTED to the callbacks that are still waiting. */
typedef PodlinkHandle PodlinkResponseCache;

/* Limits on the finished entries, of which the oldest go first. By default there are none. */
typedef struct PodlinkResponseCacheOptions {
  size_t struct_size;
  int64_t max_bytes;  /* of all their tensors together */
  int64_t max_age_us; /* since each finished */
} PodlinkResponseCacheOptions;

/* Receives a response, which is read-only and valid until the callback returns. `tensor` is NULL if
 * there is none. `status` is never NULL.
 *
 * PodlinkTensorHold keeps the tensor for longer. It shares the memory, except that it may copy a
 * tensor of under 4 KiB, where that is quicker. */
typedef void (*PodlinkFinishResponseCallback)(const PodlinkTensor *tensor, bool is_dead,
                                              const PodlinkError *status, void *user_data);

/* `options` may be NULL. */
PODLINK_API PodlinkCode PodlinkResponseCacheCreate(const PodlinkResponseCacheOptions *options,
                                                   PodlinkResponseCache *cache,
                                                   PodlinkError *error);

/* Arranges for `callback`, which may be NULL, to get the response to a request. Returns false for
 * the first request with the id: the caller must then compute it and call OnRequestFinished.
 * Returns true for a duplicate, whose step_id is ignored.
 *
 * If it cannot queue (a stale handle, a forked child), the callback gets the error and it returns
 * true. */
PODLINK_API bool QueueRequest(PodlinkResponseCache cache, int64_t request_id, int64_t step_id,
                              PodlinkFinishResponseCallback callback, void *user_data);

/* Stores the response and runs the request's callbacks in order of arrival. It does nothing if the
 * request is absent or has finished. `tensor` may be NULL, and enters by the rules of tensor.h; an
 * invalid one makes the response PODLINK_INVALID_ARGUMENT. NULL for `status` means OK. */
PODLINK_API void OnRequestFinished(PodlinkResponseCache cache, int64_t request_id,
                                   const PodlinkTensor *tensor, bool is_dead,
                                   const PodlinkError *status);

/* QueueRequest that returns 0 for a duplicate, and otherwise a token for PodlinkFinishRequest. */
PODLINK_API uint64_t PodlinkQueueRequest(PodlinkResponseCache cache, int64_t request_id,
                                         int64_t step_id, PodlinkFinishResponseCallback callback,
                                         void *user_data);

/* OnRequestFinished that reports its own errors, and does nothing if the request was erased and
 * queued again since `token` was given out. A token of 0 matches any. */
PODLINK_API PodlinkCode PodlinkFinishRequest(PodlinkResponseCache cache, int64_t request_id,
                                             uint64_t token, const PodlinkTensor *tensor,
                                             bool is_dead, const PodlinkError *status,
                                             PodlinkError *error);

/* Forgets a request. If it has not finished, its callbacks get PODLINK_ABORTED. */
PODLINK_API PodlinkCode EraseRequestId(PodlinkResponseCache cache, int64_t request_id,
                                       PodlinkError *error);

/* EraseRequestId for every request that was first queued with the step. */
PODLINK_API PodlinkCode CleanEntriesForStep(PodlinkResponseCache cache, int64_t step_id,
                                            PodlinkError *error);

typedef struct PodlinkResponseCacheStats {
  size_t struct_size;
  int64_t size;      /* entries, active or finished */
  int64_t bytes;     /* of the stored tensors */
  int64_t hits;      /* duplicates so far */
  int64_t evictions; /* entries that a limit has removed */
} PodlinkResponseCacheStats;

PODLINK_API PodlinkCode PodlinkResponseCacheGetStats(PodlinkResponseCache cache,
                                                     PodlinkResponseCacheStats *stats,
                                                     PodlinkError *error);

/* Remembers the last ids that it accepted, so that a duplicate which arrives after its response was
 * erased fails and is not computed again. Release it with PodlinkRelease. */
typedef PodlinkHandle PodlinkRecentRequestIds;

/* Each shard remembers an equal part of `tracked` ids, those equal to its number modulo `shards`.
 */
PODLINK_API PodlinkCode PodlinkRecentRequestIdsCreate(int64_t tracked, int32_t shards,
                                                      PodlinkRecentRequestIds *recent,
                                                      PodlinkError *error);

/* Remembers an id, or gives PODLINK_ABORTED if it does already. Id 0 always passes. `method_name`
 * labels the error and may be NULL. */
PODLINK_API PodlinkCode TrackUnique(PodlinkRecentRequestIds recent, int64_t request_id,
                                    const char *method_name, PodlinkError *error);

/* TensorFlow has a function with the next one's name and parameters. Where its header is at hand,
 * C++ sees ours as a template, so that after `using namespace tensorflow` a call takes theirs. */
#if defined(__cplusplus) && defined(__has_include)
#if __has_include("tensorflow/core/distributed_runtime/request_id.h")
#define PODLINK_BESIDE_TENSORFLOW
namespace podlink_c {
#endif
#endif

/* Returns an id that this process has not returned before, or 0 in a forked child. */
PODLINK_API int64_t GetUniqueRequestId(void);

#ifdef PODLINK_BESIDE_TENSORFLOW
#undef PODLINK_BESIDE_TENSORFLOW
}
extern "C++" template <typename = void>
int64_t GetUniqueRequestId() {
  return podlink_c::GetUniqueRequestId();
}
#endif

#ifdef __cplusplus
}
#endif

#endif
