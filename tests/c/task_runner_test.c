#include "podlink/task_runner.h"

#include <pthread.h>
#include <stdatomic.h>

#include "check.h"

static const PodlinkDType INT64 = {PODLINK_INT, 64};

/* Counts from 0. It ends, fails, misbehaves or blocks at the numbers given, unless they are 0. */
typedef struct Counter {
  int64_t end_at, fail_at, invalid_at, block_at;
  bool ignores_cancel;
  int64_t next, value;
  PodlinkTensor tensor;
  atomic_int pulling, blocked, unblocked, cancels, destroys;
} Counter;

static PodlinkCode produce(Counter *counter, PodlinkBatch *element, bool *end,
                           PodlinkError *error) {
  int64_t n = counter->value = counter->next++;
  if (counter->end_at && n >= counter->end_at) {
    *end = true;
    return PODLINK_OK;
  }
  if (n && n == counter->fail_at) return PodlinkErrorSet(error, PODLINK_OUT_OF_RANGE, "bad record");
  if (n && n == counter->block_at) {
    counter->blocked = 1;
    CHECK_EVENTUALLY(counter->unblocked);
  }
  counter->tensor = (PodlinkTensor){.data = &counter->value, .data_bytes = 8, .dtype = INT64};
  if (n && n == counter->invalid_at) counter->tensor.data_bytes = 3;
  *element = (PodlinkBatch){.tensors = &counter->tensor, .count = 1};
  return PODLINK_OK;
}

static PodlinkCode get_next(void *context, PodlinkBatch *element, bool *end, PodlinkError *error) {
  Counter *counter = context;
  CHECK(counter->pulling++ == 0 && !counter->destroys && !*end && !element->count);
  PodlinkCode code = produce(counter, element, end, error);
  counter->pulling--;
  return code;
}

static void cancel(void *context) {
  Counter *counter = context;
  CHECK(counter->cancels++ == 0 && !counter->destroys);
  if (!counter->ignores_cancel) counter->unblocked = 1;
}

static void destroy(void *context) {
  Counter *counter = context;
  CHECK(!counter->pulling && counter->destroys++ == 0);
}

static PodlinkSource source_of(Counter *counter, int64_t cardinality) {
  PodlinkIterator iterator = {sizeof iterator, counter, get_next, cancel, destroy};
  PodlinkSource source;
  CHECK_OK(PodlinkSourceFromIterator(&iterator, cardinality, &source, ERROR));
  return source;
}

static PodlinkTaskRunner start(Counter *counter, int64_t consumers, int64_t cache_bytes) {
  PodlinkWorkerConfig config = PODLINK_INIT(PodlinkWorkerConfig);
  config.cross_trainer_cache_size_bytes = cache_bytes;
  PodlinkTaskDef task = PODLINK_INIT(PodlinkTaskDef);
  task.num_consumers = consumers;
  task.use_cross_trainer_cache = cache_bytes > 0;
  PodlinkSource source = source_of(counter, PODLINK_UNKNOWN_CARDINALITY);
  PodlinkTaskRunner runner;
  CHECK_OK(TaskRunnerCreate(&config, &task, source, &runner, ERROR));
  CHECK_OK(PodlinkRelease(source, ERROR));
  return runner;
}

static void finish(PodlinkTaskRunner runner, Counter *counter) {
  CHECK_OK(PodlinkRelease(runner, ERROR));
  CHECK_EVENTUALLY(counter->destroys);
}

enum { END = -1, SKIP = -2 };

static int64_t next(PodlinkTaskRunner runner, const PodlinkGetElementRequest *request) {
  PodlinkGetElementResult result;
  memset(&result, 0xff, sizeof result); /* every field must be set */
  result.struct_size = sizeof result;
  CHECK_OK(TaskRunnerGetNext(runner, request, &result, ERROR));
  if (result.end_of_sequence || result.skip) {
    CHECK(result.end_of_sequence != result.skip);
    CHECK(!result.components.count && !result.components.owner);
    CHECK(!result.skip || result.element_index == 0);
    return result.skip ? SKIP : END;
  }
  CHECK_EQ(result.components.count, 1);
  int64_t value = *(int64_t *)result.components.tensors[0].data;
  CHECK_OK(PodlinkRelease(result.components.owner, ERROR));
  return value;
}

#define CHECK_NEXT_FAILS(runner, request, code, part)                                            \
  CHECK_FAILS(TaskRunnerGetNext(runner, request, &PODLINK_INIT(PodlinkGetElementResult), ERROR), \
              code, part)

static bool stats_contain(PodlinkTaskRunner runner, const char *part) {
  PodlinkBytes json;
  CHECK_OK(PodlinkTaskRunnerStats(runner, &json, ERROR));
  bool found = strstr(json.data, part);
  CHECK_OK(PodlinkRelease(json.owner, ERROR));
  return found;
}

static void outcomes_arrive_in_order_and_outlive_the_runner(void) {
  Counter counter = {.fail_at = 1, .invalid_at = 2, .end_at = 4};
  PodlinkTaskRunner runner = start(&counter, 0, 0);
  CHECK_EQ(next(runner, NULL), 0);
  CHECK_NEXT_FAILS(runner, NULL, PODLINK_OUT_OF_RANGE, "bad record");
  CHECK_NEXT_FAILS(runner, NULL, PODLINK_INVALID_ARGUMENT, "data_bytes is 3");
  PodlinkGetElementResult kept = PODLINK_INIT(PodlinkGetElementResult);
  CHECK_OK(TaskRunnerGetNext(runner, NULL, &kept, ERROR));
  CHECK(next(runner, NULL) == END && next(runner, NULL) == END);
  finish(runner, &counter);
  CHECK(kept.element_index == 1 && *(int64_t *)kept.components.tensors[0].data == 3);
  CHECK_OK(PodlinkRelease(kept.components.owner, ERROR));
  CHECK_NEXT_FAILS(runner, NULL, PODLINK_INVALID_ARGUMENT, "closed");
}

static void trainers_read_a_window(void) {
  Counter counter = {0};
  PodlinkTaskRunner runner = start(&counter, 0, 150);
  PodlinkGetElementRequest request = PODLINK_INIT(PodlinkGetElementRequest);
  CHECK_NEXT_FAILS(runner, &request, PODLINK_INVALID_ARGUMENT, "trainer id");
  request.trainer_id = "fast";
  for (int i = 0; i < 10; i++) CHECK_EQ(next(runner, &request), i);
  request.trainer_id = "slow";
  CHECK_EQ(next(runner, &request), 7);
  finish(runner, &counter);
}

enum { READERS = 4, ROUNDS = 500 };
static PodlinkTaskRunner shared_runner;
static atomic_int seen[READERS * ROUNDS];

static void *read_rounds(void *consumer) {
  PodlinkGetElementRequest request = PODLINK_INIT(PodlinkGetElementRequest);
  for (request.consumer_index = (intptr_t)consumer; request.round_index < ROUNDS;
       request.round_index++) {
    CHECK_EQ(next(shared_runner, &request), request.round_index * READERS + (intptr_t)consumer);
  }
  return NULL;
}

static void *read_to_the_end(void *unused) {
  for (int64_t value; (value = next(shared_runner, NULL)) != END;) seen[value]++;
  return unused;
}

static void read_together(int64_t consumers, void *(*read)(void *)) {
  Counter counter = {.end_at = READERS * ROUNDS};
  shared_runner = start(&counter, consumers, 0);
  pthread_t threads[READERS];
  for (intptr_t i = 0; i < READERS; i++) pthread_create(&threads[i], NULL, read, (void *)i);
  for (int i = 0; i < READERS; i++) pthread_join(threads[i], NULL);
  finish(shared_runner, &counter);
}

static void consumers_read_in_rounds(void) { read_together(READERS, read_rounds); }

static void threads_get_each_element_once(void) {
  read_together(0, read_to_the_end);
  for (int i = 0; i < READERS * ROUNDS; i++) CHECK_EQ(seen[i], 1);
}

static void *wait_until_cancelled(void *cancellation) {
  CHECK_FAILS(PodlinkTaskRunnerGetNextWithin(shared_runner, NULL, PODLINK_FOREVER,
                                             *(PodlinkCancellation *)cancellation,
                                             &PODLINK_INIT(PodlinkGetElementResult), ERROR),
              PODLINK_CANCELLED, "cancelled");
  return NULL;
}

static void withdrawn_calls_consume_nothing(void) {
  Counter counter = {.block_at = 1};
  shared_runner = start(&counter, 0, 0);
  CHECK_EQ(next(shared_runner, NULL), 0);
  PodlinkGetElementRequest may_skip = PODLINK_INIT(PodlinkGetElementRequest);
  may_skip.allow_skip = true;
  CHECK_EQ(next(shared_runner, &may_skip), SKIP);
  CHECK_FAILS(PodlinkTaskRunnerGetNextWithin(shared_runner, NULL, 1000, 0,
                                             &PODLINK_INIT(PodlinkGetElementResult), ERROR),
              PODLINK_DEADLINE_EXCEEDED, "deadline");
  PodlinkCancellation cancellation;
  CHECK_OK(PodlinkCancellationCreate(&cancellation, ERROR));
  pthread_t waiter;
  pthread_create(&waiter, NULL, wait_until_cancelled, &cancellation);
  CHECK_EVENTUALLY(stats_contain(shared_runner, "\"waiting\":1"));
  CHECK_OK(PodlinkRelease(cancellation, ERROR));
  pthread_join(waiter, NULL);
  counter.unblocked = 1;
  CHECK_EQ(next(shared_runner, NULL), 1);
  finish(shared_runner, &counter);
}

static void a_stuck_pull_holds_up_neither_cancel_nor_release(void) {
  Counter counter = {.block_at = 1, .ignores_cancel = true};
  PodlinkTaskRunner runner = start(&counter, 0, 0);
  CHECK_EVENTUALLY(counter.blocked);
  CHECK_OK(TaskRunnerCancel(runner, ERROR));
  CHECK_EVENTUALLY(counter.cancels);
  CHECK_NEXT_FAILS(runner, NULL, PODLINK_CANCELLED, "cancelled");
  CHECK_OK(PodlinkRelease(runner, ERROR));
  CHECK_EQ(counter.destroys, 0);
  counter.unblocked = 1;
  CHECK_EVENTUALLY(counter.destroys);
}

static void an_unused_source_is_destroyed_once(void) {
  Counter unused = {0}, finite = {0};
  CHECK_OK(PodlinkRelease(source_of(&unused, 1), ERROR));
  PodlinkTaskDef task = PODLINK_INIT(PodlinkTaskDef);
  task.num_consumers = 2;
  PodlinkSource source = source_of(&finite, 5);
  PodlinkTaskRunner runner;
  CHECK_FAILS(TaskRunnerCreate(NULL, &task, source, &runner, ERROR), PODLINK_FAILED_PRECONDITION,
              "5 elements");
  CHECK_FAILS(PodlinkSourceEnd(source, NULL, ERROR), PODLINK_INVALID_ARGUMENT, "iterator");
  CHECK_OK(PodlinkRelease(source, ERROR));
  CHECK(unused.destroys == 1 && finite.destroys == 1 && finite.next == 0);
}

static void count_release(void *count) { ++*(int *)count; }

static void pushed_elements_are_bounded_and_never_lost_in_silence(void) {
  PodlinkWorkerConfig config = PODLINK_INIT(PodlinkWorkerConfig);
  config.prefetch_elements = 1;
  PodlinkSource source;
  PodlinkTaskRunner runner;
  CHECK_OK(PodlinkSourceCreate(PODLINK_UNKNOWN_CARDINALITY, &source, ERROR));
  CHECK_OK(TaskRunnerCreate(&config, NULL, source, &runner, ERROR));
  int64_t value = 9;
  int releases = 0;
  PodlinkTensor tensor = {&value, 8, NULL, 0, INT64, 0, count_release, &releases};
  PodlinkBatchList list = {.batches = &(PodlinkBatch){.tensors = &tensor, .count = 1}, .count = 1};
  CHECK_OK(PodlinkSourcePut(source, &list, 0, 0, ERROR));
  CHECK_FAILS(PodlinkSourcePut(source, &list, 1000, 0, ERROR), PODLINK_DEADLINE_EXCEEDED, "room");
  CHECK_FAILS(PodlinkSourcePut(0, &list, 0, 0, ERROR), PODLINK_INVALID_ARGUMENT, "handle");
  CHECK_EQ(releases, 2);
  CHECK_EQ(next(runner, NULL), 9);
  CHECK_EQ(releases, 3);

  PodlinkError failure;
  PodlinkErrorSet(&failure, PODLINK_DATA_LOSS, "torn");
  CHECK_OK(PodlinkSourcePutError(source, &failure, 0, 0, ERROR));
  CHECK_OK(PodlinkRelease(source, ERROR));
  CHECK_NEXT_FAILS(runner, NULL, PODLINK_DATA_LOSS, "torn");
  CHECK_NEXT_FAILS(runner, NULL, PODLINK_ABORTED, "without ending");
  CHECK_OK(PodlinkRelease(runner, ERROR));
}

int main(void) {
  RUN(outcomes_arrive_in_order_and_outlive_the_runner);
  RUN(trainers_read_a_window);
  RUN(consumers_read_in_rounds);
  RUN(threads_get_each_element_once);
  RUN(withdrawn_calls_consume_nothing);
  RUN(a_stuck_pull_holds_up_neither_cancel_nor_release);
  RUN(an_unused_source_is_destroyed_once);
  RUN(pushed_elements_are_bounded_and_never_lost_in_silence);
  return 0;
}
