#include "podlink/dataset.h"

#include <pthread.h>
#include <stdatomic.h>

#include "check.h"

#define END (-1)
#define SPLIT_BATCHES 2
#define MAX_STREAMS 1000

static PodlinkNode worker, trainer;
static PodlinkBytes address;

/* Counts the tensors that the library has borrowed and not given back. */
static atomic_int loans;

static void give_back(void *number) {
  free(number);
  loans--;
}

/* A batch of one lent number, in a list of its own. */
typedef struct Number {
  PodlinkTensor tensor;
  PodlinkBatch batch;
  PodlinkBatchList list;
} Number;

static const PodlinkBatchList *lend(Number *number, int64_t value) {
  int64_t *data = malloc(sizeof value);
  *data = value;
  loans++;
  number->tensor = (PodlinkTensor){.data = data,
                                   .data_bytes = sizeof value,
                                   .dtype = {PODLINK_INT, 64},
                                   .release = give_back,
                                   .release_context = data};
  number->batch = (PodlinkBatch){.tensors = &number->tensor, .count = 1};
  number->list = (PodlinkBatchList){.batches = &number->batch, .count = 1};
  return &number->list;
}

static int64_t number_of(const PodlinkBatch *batch) {
  CHECK_EQ(batch->count, 1);
  return *(const int64_t *)batch->tensors->data;
}

static bool put(PodlinkTask task, int64_t value) {
  Number number;
  bool more;
  CHECK_OK(PodlinkTaskPut(task, lend(&number, value), &more, ERROR));
  return more;
}

/* A batch is 100 times its epoch, plus its key or its index. In a split it is 10 times the split,
 * plus its position. */
static void *make_batches(void *served) {
  int64_t positions[MAX_STREAMS] = {0};
  PodlinkTaskInfo info = PODLINK_INIT(PodlinkTaskInfo);
  PodlinkTask task;
  PodlinkBatchList keys;
  PodlinkCode code;
  while (!(code = PodlinkServedDatasetNextTask(*(PodlinkServedDataset *)served, TIMEOUT_US, 0,
                                               &task, &info, &keys, NULL))) {
    CHECK(info.stream < MAX_STREAMS);
    bool more = info.count > 0, end = false;
    for (int64_t i = 0; more && !info.stream; i++) {
      int64_t value = keys.count ? number_of(&keys.batches[i]) : info.index + i * info.stride;
      more = put(task, 100 * info.epoch + value);
    }
    while (more && !(end = positions[info.stream] == SPLIT_BATCHES))
      more = put(task, 10 * info.index + positions[info.stream]++);
    CHECK_OK(PodlinkRelease(keys.owner, ERROR));
    CHECK_OK(PodlinkTaskFinish(task, end, NULL, ERROR));
  }
  CHECK_EQ(code, PODLINK_CANCELLED);
  return NULL;
}

static PodlinkServedDataset served;
static pthread_t maker;

static void serve(PodlinkDatasetSpec spec) {
  spec.struct_size = sizeof spec;
  CHECK_OK(PodlinkNodeServeDataset(worker, "d", &spec, &served, ERROR));
}

static void start(PodlinkDatasetSpec spec) {
  serve(spec);
  CHECK_EQ(pthread_create(&maker, NULL, make_batches, &served), 0);
}

static void stop(void) {
  CHECK_OK(PodlinkServedDatasetDrain(served, TIMEOUT_US, 0, ERROR));
  CHECK_EQ(pthread_join(maker, NULL), 0);
  CHECK_OK(PodlinkRelease(served, ERROR));
}

static PodlinkDataset open_with(PodlinkDatasetOptions options) {
  PodlinkDataset dataset;
  options.struct_size = sizeof options;
  CHECK_OK(PodlinkNodeOpenDataset(trainer, "d", &address.data, 1, &options, &dataset, ERROR));
  return dataset;
}

static PodlinkReader begin(PodlinkDataset dataset) {
  PodlinkReader pass;
  CHECK_OK(PodlinkDatasetBegin(dataset, &pass, ERROR));
  return pass;
}

static int64_t next_number(PodlinkReader pass) {
  PodlinkBatch batch;
  bool end;
  CHECK_OK(PodlinkReaderNext(pass, TIMEOUT_US, 0, &batch, &end, ERROR));
  if (end) return END;
  int64_t number = number_of(&batch);
  CHECK_OK(PodlinkRelease(batch.owner, ERROR));
  return number;
}

/* Checks the first batches of a new pass. */
#define CHECK_PASS(dataset, ...)                                \
  do {                                                          \
    const int64_t wanted[] = {__VA_ARGS__};                     \
    PodlinkReader pass_ = begin(dataset);                       \
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++) \
      CHECK_EQ(next_number(pass_), wanted[i]);                  \
    CHECK_OK(PodlinkRelease(pass_, ERROR));                     \
  } while (0)

static void check_json(PodlinkBytes json, const char *part) {
  CHECK_CONTAINS(json.data, part);
  CHECK_OK(PodlinkRelease(json.owner, ERROR));
}

static void passes_follow_the_epoch(void) {
  start((PodlinkDatasetSpec){.count = 3, .version = "v1"});
  PodlinkDataset dataset = open_with((PodlinkDatasetOptions){0});
  int64_t value;
  PodlinkBytes json;
  CHECK_OK(PodlinkDatasetLength(dataset, TIMEOUT_US, 0, &value, ERROR));
  CHECK_EQ(value, 3);
  CHECK_OK(PodlinkDatasetDescribe(dataset, TIMEOUT_US, 0, &json, ERROR));
  check_json(json, "\"version\":\"v1\"");

  CHECK_PASS(dataset, 0);
  CHECK_PASS(dataset, 0, 1, 2, END);
  CHECK_OK(PodlinkDatasetEpoch(dataset, &value, ERROR));
  CHECK_EQ(value, 1);
  CHECK_OK(PodlinkDatasetSetEpoch(dataset, 5, ERROR));
  CHECK_PASS(dataset, 500);
  CHECK_OK(PodlinkDatasetSeek(dataset, 7, 2, TIMEOUT_US, 0, ERROR));
  CHECK_PASS(dataset, 702, END);

  CHECK_OK(PodlinkDatasetStats(dataset, &json, ERROR));
  check_json(json, "\"taken\":6");
  CHECK_OK(PodlinkServedDatasetStats(served, &json, ERROR));
  check_json(json, "\"failed\":0");
  CHECK_OK(PodlinkRelease(dataset, ERROR));
  stop();
}

static void a_state_resumes_on_another_world_size(void) {
  start((PodlinkDatasetSpec){.count = 5});
  PodlinkDataset before = open_with((PodlinkDatasetOptions){.rank = 1, .world_size = 2});
  PodlinkDataset after = open_with(
      (PodlinkDatasetOptions){.rank = 3, .world_size = 4, .remainder = PODLINK_REMAINDER_PAD});
  PodlinkBytes state;
  CHECK_PASS(before, 1);
  CHECK_OK(PodlinkDatasetState(before, TIMEOUT_US, 0, &state, ERROR));
  CHECK_FAILS(PodlinkDatasetLoadState(after, state.data, state.size - 1, TIMEOUT_US, 0, ERROR),
              PODLINK_INVALID_ARGUMENT, "state");
  CHECK_OK(PodlinkDatasetLoadState(after, state.data, state.size, TIMEOUT_US, 0, ERROR));
  CHECK_PASS(after, 0, END);
  CHECK_PASS(after, 103, 102, END);
  CHECK_OK(PodlinkRelease(state.owner, ERROR));
  CHECK_OK(PodlinkRelease(before, ERROR));
  CHECK_OK(PodlinkRelease(after, ERROR));
  stop();
}

static void splits_take_turns(void) {
  start((PodlinkDatasetSpec){.count = 3, .splits = true});
  PodlinkDataset dataset = open_with((PodlinkDatasetOptions){.interleave = 2});
  int64_t steps;
  CHECK_OK(PodlinkDatasetLength(dataset, TIMEOUT_US, 0, &steps, ERROR));
  CHECK_EQ(steps, -1);
  CHECK_PASS(dataset, 0, 10, 1, 11, 20, 21, END);
  CHECK_OK(PodlinkRelease(dataset, ERROR));
  stop();
}

static void keys_reach_the_worker(void) {
  start((PodlinkDatasetSpec){.keyed = true});
  PodlinkDataset dataset = open_with((PodlinkDatasetOptions){0});
  PodlinkReader pass = begin(dataset);
  Number key;
  int64_t next, wanted;
  CHECK_OK(
      PodlinkReaderPutKeys(pass, 0, lend(&key, 7), false, TIMEOUT_US, 0, &next, &wanted, ERROR));
  CHECK(next == 1 && wanted > 0);
  CHECK_FAILS(
      PodlinkReaderPutKeys(pass, 2, lend(&key, 9), false, TIMEOUT_US, 0, &next, &wanted, ERROR),
      PODLINK_INVALID_ARGUMENT, "the next one is 1");
  CHECK_FAILS(PodlinkReaderPutKeys(0, 1, lend(&key, 9), true, TIMEOUT_US, 0, &next, &wanted, ERROR),
              PODLINK_INVALID_ARGUMENT, "reader");
  CHECK_OK(
      PodlinkReaderPutKeys(pass, 1, lend(&key, 4), true, TIMEOUT_US, 0, &next, &wanted, ERROR));
  CHECK_EQ(next_number(pass), 7);
  CHECK_EQ(next_number(pass), 4);
  CHECK_EQ(next_number(pass), END);
  CHECK_OK(PodlinkRelease(pass, ERROR));
  CHECK_OK(PodlinkRelease(dataset, ERROR));
  stop();
}

/* Has the pass ask for its one batch, and returns that task. The next epoch's are left to wait. */
static PodlinkTask provoke(PodlinkReader pass) {
  PodlinkBatch batch;
  bool end;
  PodlinkTaskInfo info = PODLINK_INIT(PodlinkTaskInfo);
  for (PodlinkTask task;;) {
    CHECK_FAILS(PodlinkReaderNext(pass, 1000, 0, &batch, &end, ERROR), PODLINK_DEADLINE_EXCEEDED,
                "");
    if (PodlinkServedDatasetNextTask(served, 1000, 0, &task, &info, NULL, NULL)) continue;
    if (info.epoch == 0) return task;
    CHECK_OK(PodlinkRelease(task, ERROR));
  }
}

static void a_failed_task_reaches_the_reader(void) {
  serve((PodlinkDatasetSpec){.count = 1});
  PodlinkDataset dataset = open_with((PodlinkDatasetOptions){0});
  PodlinkReader pass = begin(dataset);
  PodlinkBatch batch;
  bool end, more;
  PodlinkError failure;
  PodlinkErrorSet(&failure, PODLINK_DATA_LOSS, "bad record");
  CHECK_OK(PodlinkTaskFinish(provoke(pass), false, &failure, ERROR));
  CHECK_FAILS(PodlinkReaderNext(pass, TIMEOUT_US, 0, &batch, &end, ERROR), PODLINK_DATA_LOSS,
              "bad record");
  CHECK_OK(PodlinkRelease(provoke(pass), ERROR));
  CHECK_FAILS(PodlinkReaderNext(pass, TIMEOUT_US, 0, &batch, &end, ERROR), PODLINK_ABORTED,
              "without finishing");
  CHECK_OK(PodlinkTaskFinish(provoke(pass), false, NULL, ERROR));
  CHECK_FAILS(PodlinkReaderNext(pass, TIMEOUT_US, 0, &batch, &end, ERROR), PODLINK_ABORTED,
              "without making a batch");

  Number extra;
  PodlinkTask task = provoke(pass);
  CHECK(!put(task, 42));
  CHECK_FAILS(PodlinkTaskPut(task, lend(&extra, 0), &more, ERROR), PODLINK_INVALID_ARGUMENT,
              "1 of");
  CHECK_OK(PodlinkTaskFinish(task, false, NULL, ERROR));
  CHECK_FAILS(PodlinkTaskPut(task, lend(&extra, 0), &more, ERROR), PODLINK_INVALID_ARGUMENT,
              "task");
  CHECK_EQ(next_number(pass), 42);

  CHECK_OK(PodlinkRelease(dataset, ERROR));
  CHECK_OK(PodlinkRelease(pass, ERROR));
  CHECK_OK(PodlinkRelease(served, ERROR));
}

static void lent_memory_comes_back(void) { CHECK_EVENTUALLY(loans == 0); }

int main(void) {
  const char *fabrics[] = {"auto", "shm", "tcp"};
  for (int i = 0; i < 3; i++) {
    PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
    options.listen = "127.0.0.1:0";
    options.fabric = fabrics[i];
    CHECK_OK(PodlinkNodeCreate(&options, &worker, ERROR));
    CHECK_OK(PodlinkNodeCreate(&options, &trainer, ERROR));
    CHECK_OK(PodlinkNodeAddress(worker, &address, ERROR));
    RUN(passes_follow_the_epoch);
    RUN(a_state_resumes_on_another_world_size);
    RUN(splits_take_turns);
    RUN(keys_reach_the_worker);
    RUN(a_failed_task_reaches_the_reader);
    RUN(lent_memory_comes_back);
    CHECK_OK(PodlinkRelease(trainer, ERROR));
    CHECK_OK(PodlinkRelease(worker, ERROR));
    CHECK_OK(PodlinkRelease(address.owner, ERROR));
  }
  return 0;
}
