#include "response_cache_callback.h"
#include "wrapper.h"

PodlinkCode PodlinkResponseCacheCreate(const PodlinkResponseCacheOptions *options,
                                       PodlinkResponseCache *cache, PodlinkError *error) {
  return CALL_GO(goPodlinkResponseCacheCreate(options, cache, error));
}

static uint64_t answer_forked(const char *function, PodlinkFinishResponseCallback callback,
                              void *user_data) {
  PodlinkError status;
  podlink_fail_no_runtime(function, &status);
  podlink_answer((uintptr_t)callback, (uintptr_t)user_data, NULL, false, &status);
  return 0;
}

bool QueueRequest(PodlinkResponseCache cache, int64_t request_id, int64_t step_id,
                  PodlinkFinishResponseCallback callback, void *user_data) {
  return !CALL_GO_OR(
      goQueueRequest(cache, request_id, step_id, (uintptr_t)callback, (uintptr_t)user_data, false),
      answer_forked(__func__, callback, user_data));
}

uint64_t PodlinkQueueRequest(PodlinkResponseCache cache, int64_t request_id, int64_t step_id,
                             PodlinkFinishResponseCallback callback, void *user_data) {
  return CALL_GO_OR(
      goQueueRequest(cache, request_id, step_id, (uintptr_t)callback, (uintptr_t)user_data, true),
      answer_forked(__func__, callback, user_data));
}

void OnRequestFinished(PodlinkResponseCache cache, int64_t request_id, const PodlinkTensor *tensor,
                       bool is_dead, const PodlinkError *status) {
  PodlinkFinishRequest(cache, request_id, 0, tensor, is_dead, status, NULL);
}

PodlinkCode PodlinkFinishRequest(PodlinkResponseCache cache, int64_t request_id, uint64_t token,
                                 const PodlinkTensor *tensor, bool is_dead,
                                 const PodlinkError *status, PodlinkError *error) {
  /* Calling a lone callback from here saves a crossing, which is a fifth of a whole request. */
  uintptr_t lone[2] = {0};
  PodlinkCode code = CALL_GO(
      goPodlinkFinishRequest(cache, request_id, token, tensor, is_dead, status, lone, error));
  podlink_answer(lone[0], lone[1], tensor, is_dead, status);
  return code;
}

PodlinkCode EraseRequestId(PodlinkResponseCache cache, int64_t request_id, PodlinkError *error) {
  return CALL_GO(goEraseRequestId(cache, request_id, error));
}

PodlinkCode CleanEntriesForStep(PodlinkResponseCache cache, int64_t step_id, PodlinkError *error) {
  return CALL_GO(goCleanEntriesForStep(cache, step_id, error));
}

PodlinkCode PodlinkResponseCacheGetStats(PodlinkResponseCache cache,
                                         PodlinkResponseCacheStats *stats, PodlinkError *error) {
  return CALL_GO(goPodlinkResponseCacheGetStats(cache, stats, error));
}

PodlinkCode PodlinkRecentRequestIdsCreate(int64_t tracked, int32_t shards,
                                          PodlinkRecentRequestIds *recent, PodlinkError *error) {
  return CALL_GO(goPodlinkRecentRequestIdsCreate(tracked, shards, recent, error));
}

PodlinkCode TrackUnique(PodlinkRecentRequestIds recent, int64_t request_id, const char *method_name,
                        PodlinkError *error) {
  return CALL_GO(goTrackUnique(recent, request_id, method_name, error));
}

int64_t GetUniqueRequestId(void) { return CALL_GO_OR(goGetUniqueRequestId(), 0); }
