#include "podlink/response_cache.h"

#include <pthread.h>
#include <sys/wait.h>

#include "check.h"

static const PodlinkDType INT64 = {PODLINK_INT, 64};

typedef struct Answer {
  int count;
  PodlinkCode code;
  bool is_dead;
  PodlinkTensor held; /* all zero without a tensor */
} Answer;

static void record(const PodlinkTensor *tensor, bool is_dead, const PodlinkError *status,
                   void *user_data) {
  Answer *answer = user_data;
  answer->count++;
  answer->code = status->code;
  answer->is_dead = is_dead;
  CHECK((status->code == PODLINK_OK) == (status->message[0] == '\0'));
  if (tensor) CHECK_OK(PodlinkTensorHold(tensor, &answer->held, ERROR));
}

static int64_t take_value(Answer *answer) {
  CHECK_EQ(answer->count, 1);
  CHECK_EQ(answer->code, PODLINK_OK);
  int64_t value = *(int64_t *)answer->held.data;
  CHECK_OK(PodlinkRelease(answer->held.owner, ERROR));
  return value;
}

static PodlinkTensor scalar(int64_t *value) {
  return (PodlinkTensor){.data = value, .data_bytes = sizeof *value, .dtype = INT64};
}

static PodlinkResponseCache new_cache(void) {
  PodlinkResponseCache cache;
  CHECK_OK(PodlinkResponseCacheCreate(NULL, &cache, ERROR));
  return cache;
}

static PodlinkResponseCacheStats stats_of(PodlinkResponseCache cache) {
  PodlinkResponseCacheStats stats = PODLINK_INIT(PodlinkResponseCacheStats);
  CHECK_OK(PodlinkResponseCacheGetStats(cache, &stats, ERROR));
  return stats;
}

static void count_release(void *count) { __atomic_add_fetch((int *)count, 1, __ATOMIC_SEQ_CST); }

static void duplicates_get_the_first_response(void) {
  PodlinkResponseCache cache = new_cache();
  Answer first = {0}, waiting = {0}, late = {0};
  CHECK(!QueueRequest(cache, INT64_MIN, 0, record, &first));
  CHECK(QueueRequest(cache, INT64_MIN, 1, record, &waiting));
  CHECK_EQ(first.count, 0);
  for (int64_t value = 42; value < 44; value++) {
    PodlinkTensor tensor = scalar(&value);
    OnRequestFinished(cache, INT64_MIN, &tensor, false, NULL);
  }
  CHECK(QueueRequest(cache, INT64_MIN, 2, record, &late));
  PodlinkResponseCacheStats stats = stats_of(cache);
  CHECK(stats.size == 1 && stats.hits == 2 && stats.bytes == 8);
  CHECK_OK(CleanEntriesForStep(cache, 0, ERROR));
  CHECK_EQ(stats_of(cache).size, 0);
  CHECK(take_value(&first) == 42 && take_value(&waiting) == 42 && take_value(&late) == 42);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

static void failures_and_dead_tensors_are_replayed(void) {
  PodlinkResponseCache cache = new_cache();
  PodlinkError failure;
  PodlinkErrorSet(&failure, PODLINK_DATA_LOSS, "torn");
  CHECK(!QueueRequest(cache, 1, 1, NULL, NULL));
  OnRequestFinished(cache, 1, NULL, true, &failure);
  Answer late = {0};
  CHECK(QueueRequest(cache, 1, 1, record, &late));
  CHECK(late.count == 1 && late.code == PODLINK_DATA_LOSS && late.is_dead && !late.held.owner);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

static void a_lent_tensor_is_shared_until_its_last_user_is_done(void) {
  static int64_t values[1024];
  const int64_t shape[] = {1024};
  int releases = 0;
  PodlinkTensor tensor = {values, sizeof values, shape, 1, INT64, 0, count_release, &releases};
  PodlinkResponseCache cache = new_cache();
  Answer answer = {0};
  QueueRequest(cache, 1, 1, record, &answer);
  OnRequestFinished(cache, 1, &tensor, false, NULL);
  CHECK_OK(EraseRequestId(cache, 1, ERROR));
  CHECK(answer.held.data == values && answer.held.shape[0] == 1024 && releases == 0);
  take_value(&answer);
  CHECK_EQ(releases, 1);

  OnRequestFinished(cache, 2, &tensor, false, NULL);
  CHECK_EQ(releases, 2);
  CHECK_OK(PodlinkRelease(cache, ERROR));
  OnRequestFinished(cache, 2, &tensor, false, NULL);
  CHECK_EQ(releases, 3);
}

static void removed_requests_are_aborted_and_stale_tokens_ignored(void) {
  PodlinkResponseCache cache = new_cache();
  Answer erased = {0}, again = {0}, abandoned = {0}, refused = {0};
  uint64_t stale = PodlinkQueueRequest(cache, 1, 1, record, &erased);
  CHECK_OK(EraseRequestId(cache, 1, ERROR));
  uint64_t fresh = PodlinkQueueRequest(cache, 1, 1, record, &again);
  int64_t value = 5;
  PodlinkTensor tensor = scalar(&value);
  CHECK_OK(PodlinkFinishRequest(cache, 1, stale, &tensor, false, NULL, ERROR));
  CHECK_EQ(again.count, 0);
  CHECK_OK(PodlinkFinishRequest(cache, 1, fresh, &tensor, false, NULL, ERROR));
  CHECK_EQ(take_value(&again), 5);

  QueueRequest(cache, 2, 1, record, &abandoned);
  CHECK_OK(PodlinkRelease(cache, ERROR));
  CHECK(QueueRequest(cache, 3, 1, record, &refused));
  CHECK(erased.count == 1 && erased.code == PODLINK_ABORTED);
  CHECK(abandoned.count == 1 && abandoned.code == PODLINK_ABORTED);
  CHECK(refused.count == 1 && refused.code == PODLINK_INVALID_ARGUMENT);
}

static void an_invalid_tensor_still_answers(void) {
  PodlinkResponseCache cache = new_cache();
  Answer answer = {0};
  QueueRequest(cache, 1, 1, record, &answer);
  PodlinkTensor tensor = scalar(NULL);
  CHECK_FAILS(PodlinkFinishRequest(cache, 1, 0, &tensor, false, NULL, ERROR),
              PODLINK_INVALID_ARGUMENT, "NULL");
  CHECK(answer.count == 1 && answer.code == PODLINK_INVALID_ARGUMENT);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

static void erase_and_read(const PodlinkTensor *tensor, bool is_dead, const PodlinkError *status,
                           void *cache) {
  CHECK(!is_dead && status->code == PODLINK_OK);
  CHECK_OK(EraseRequestId(*(PodlinkResponseCache *)cache, 1, ERROR));
  CHECK_EQ(*(int64_t *)tensor->data, 7);
}

static void poison(void *value) { *(int64_t *)value = -1; }

static void a_callback_may_erase_what_it_is_shown(void) {
  PodlinkResponseCache cache = new_cache();
  int64_t value = 7;
  PodlinkTensor tensor = scalar(&value);
  tensor.release = poison;
  tensor.release_context = &value;
  QueueRequest(cache, 1, 1, NULL, NULL);
  OnRequestFinished(cache, 1, &tensor, false, NULL);
  CHECK(QueueRequest(cache, 1, 1, erase_and_read, &cache));
  CHECK_EQ(value, -1);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

static void old_entries_expire(void) {
  PodlinkResponseCacheOptions options = PODLINK_INIT(PodlinkResponseCacheOptions);
  PodlinkResponseCache cache;
  options.max_age_us = -1;
  CHECK_FAILS(PodlinkResponseCacheCreate(&options, &cache, ERROR), PODLINK_INVALID_ARGUMENT, "-1");
  options.max_age_us = 1000;
  CHECK_OK(PodlinkResponseCacheCreate(&options, &cache, ERROR));
  QueueRequest(cache, 1, 1, NULL, NULL);
  OnRequestFinished(cache, 1, NULL, false, NULL);
  CHECK_EVENTUALLY(stats_of(cache).evictions == 1);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

enum { THREADS = 4, REQUESTS = 2000 };
static int answered, computed;

static void count_answer(const PodlinkTensor *tensor, bool is_dead, const PodlinkError *status,
                         void *id) {
  CHECK(!is_dead && status->code == PODLINK_OK && *(int64_t *)tensor->data == (intptr_t)id);
  count_release(&answered);
}

static void *retry_everything(void *cache) {
  for (int64_t id = 0; id < REQUESTS; id++) {
    if (QueueRequest(*(PodlinkResponseCache *)cache, id, 0, count_answer, (void *)id)) continue;
    count_release(&computed);
    PodlinkTensor tensor = scalar(&id);
    OnRequestFinished(*(PodlinkResponseCache *)cache, id, &tensor, false, NULL);
  }
  return NULL;
}

static void threads_compute_each_request_once(void) {
  PodlinkResponseCache cache = new_cache();
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, retry_everything, &cache);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  CHECK_EQ(computed, REQUESTS);
  CHECK_EQ(answered, THREADS * REQUESTS);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

static void a_forked_child_gets_its_error_through_the_callback(void) {
  PodlinkResponseCache cache = new_cache();
  pid_t child = fork();
  if (child == 0) {
    Answer answer = {0};
    CHECK(QueueRequest(cache, 1, 1, record, &answer));
    CHECK(answer.count == 1 && answer.code == PODLINK_FAILED_PRECONDITION);
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

static void recent_ids_refuse_a_repeat(void) {
  PodlinkRecentRequestIds recent;
  CHECK_FAILS(PodlinkRecentRequestIdsCreate(4, 0, &recent, ERROR), PODLINK_INVALID_ARGUMENT, "0");
  CHECK_OK(PodlinkRecentRequestIdsCreate(4, 2, &recent, ERROR));
  int64_t id = GetUniqueRequestId();
  CHECK_OK(TrackUnique(recent, id, NULL, ERROR));
  CHECK_OK(TrackUnique(recent, GetUniqueRequestId(), NULL, ERROR));
  CHECK_FAILS(TrackUnique(recent, id, "RecvTensor", ERROR), PODLINK_ABORTED, "RecvTensor");
  CHECK_OK(PodlinkRelease(recent, ERROR));
}

int main(void) {
  RUN(duplicates_get_the_first_response);
  RUN(failures_and_dead_tensors_are_replayed);
  RUN(a_lent_tensor_is_shared_until_its_last_user_is_done);
  RUN(removed_requests_are_aborted_and_stale_tokens_ignored);
  RUN(an_invalid_tensor_still_answers);
  RUN(a_callback_may_erase_what_it_is_shown);
  RUN(old_entries_expire);
  RUN(a_forked_child_gets_its_error_through_the_callback);
  RUN(threads_compute_each_request_once);
  RUN(recent_ids_refuse_a_repeat);
  return 0;
}
