#include "podlink/feed.h"

#include <pthread.h>
#include <stdatomic.h>

#include "check.h"

#define LARGE_ITEMS 20000

static const PodlinkDType INT64 = {PODLINK_INT, 64};

static PodlinkNode worker, trainer;
static PodlinkBytes address;

/* Gives `count` large arrays, each full of its number, from one buffer. Then it ends or fails. */
typedef struct Counter {
  int64_t count, next;
  bool fails;
  int64_t shape, items[LARGE_ITEMS];
  PodlinkTensor tensor;
} Counter;

static PodlinkCode get_next(void *context, PodlinkBatch *element, bool *end, PodlinkError *error) {
  Counter *counter = context;
  if (counter->next == counter->count) {
    *end = true;
    return counter->fails ? PodlinkErrorSet(error, PODLINK_OUT_OF_RANGE, "bad record") : PODLINK_OK;
  }
  for (int i = 0; i < LARGE_ITEMS; i++) counter->items[i] = counter->next;
  counter->next++;
  counter->tensor = (PodlinkTensor){.data = counter->items,
                                    .data_bytes = sizeof counter->items,
                                    .shape = &counter->shape,
                                    .rank = 1,
                                    .dtype = INT64};
  *element = (PodlinkBatch){.tensors = &counter->tensor, .count = 1};
  return PODLINK_OK;
}

static PodlinkFeed serve(int64_t count, bool fails, const PodlinkServeOptions *options) {
  Counter *counter = calloc(1, sizeof *counter);
  counter->count = count, counter->fails = fails, counter->shape = LARGE_ITEMS;
  PodlinkIterator iterator = {sizeof iterator, counter, get_next, NULL, free};
  PodlinkSource source;
  PodlinkFeed feed;
  CHECK_OK(PodlinkSourceFromIterator(&iterator, count, &source, ERROR));
  CHECK_OK(PodlinkNodeServe(worker, "f", source, options, &feed, ERROR));
  CHECK_OK(PodlinkRelease(source, ERROR));
  return feed;
}

static PodlinkReader read_with(PodlinkReadOptions options) {
  PodlinkReader reader;
  options.struct_size = sizeof options;
  options.connect_timeout_us = TIMEOUT_US;
  CHECK_OK(PodlinkNodeRead(trainer, "f", &address.data, 1, &options, &reader, ERROR));
  return reader;
}

static PodlinkReader read_first_come(void) { return read_with((PodlinkReadOptions){0}); }

static int64_t number_of(const PodlinkBatch *batch) {
  CHECK(batch->count == 1 && batch->tensors->rank == 1);
  const int64_t *items = batch->tensors->data;
  CHECK_EQ(items[0], items[batch->tensors->shape[0] - 1]);
  return items[0];
}

/* Returns the next batch's number, or -1 at the end. It scribbles on the batch. */
static int64_t next_number(PodlinkReader reader) {
  PodlinkBatch batch;
  bool end;
  CHECK_OK(PodlinkReaderNext(reader, TIMEOUT_US, 0, &batch, &end, ERROR));
  if (end) return -1;
  int64_t number = number_of(&batch);
  memset(batch.tensors->data, 0x55, 8);
  CHECK_OK(PodlinkRelease(batch.owner, ERROR));
  return number;
}

static void release(PodlinkHandle first, PodlinkHandle second) {
  CHECK_OK(PodlinkRelease(first, ERROR));
  CHECK_OK(PodlinkRelease(second, ERROR));
}

static atomic_int seen[200];

static void *tally(void *reader) {
  for (int64_t n; (n = next_number(*(PodlinkReader *)reader)) >= 0;) seen[n]++;
  return NULL;
}

static void each_batch_reaches_one_reader(void) {
  PodlinkFeed feed = serve(200, false, NULL);
  PodlinkReader readers[2] = {read_first_come(), read_first_come()};
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, tally, &readers[i % 2]);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  for (int i = 0; i < 200; i++) CHECK_EQ(atomic_exchange(&seen[i], 0), 1);
  CHECK_OK(PodlinkFeedWait(feed, 2, TIMEOUT_US, 0, ERROR));
  CHECK_OK(PodlinkFeedClose(feed, ERROR));
  PodlinkBytes json;
  CHECK_OK(PodlinkFeedStats(feed, &json, ERROR));
  CHECK_CONTAINS(json.data, "\"taken\":200");
  release(readers[0], readers[1]);
  release(json.owner, feed);
}

static void only_what_is_taken_counts(void) {
  PodlinkFeed feed = serve(5, false, NULL);
  PodlinkReader reader = read_first_come();
  PodlinkBatchList taken, shown;
  int64_t losses;
  CHECK_FAILS(PodlinkReaderTake(reader, ERROR), PODLINK_ABORTED, "peek again");
  CHECK_OK(PodlinkReaderPeek(reader, TIMEOUT_US, 0, &taken, &losses, ERROR));
  CHECK_OK(PodlinkReaderTake(reader, ERROR));
  CHECK_OK(PodlinkReaderPeek(reader, TIMEOUT_US, 0, &shown, &losses, ERROR));
  CHECK_EQ(number_of(shown.batches), 1);
  CHECK_FAILS(PodlinkFeedWait(feed, 1, 0, 0, ERROR), PODLINK_DEADLINE_EXCEEDED, "1 readers");
  release(shown.owner, reader);

  reader = read_first_come();
  CHECK_EQ(next_number(reader), 1);
  release(reader, feed);
  CHECK_EQ(number_of(taken.batches), 0);
  CHECK_OK(PodlinkRelease(taken.owner, ERROR));
}

static void consumers_share_rounds(void) {
  PodlinkServeOptions options = PODLINK_INIT(PodlinkServeOptions);
  options.consumers = 2;
  PodlinkFeed feed = serve(7, false, &options);
  PodlinkReader readers[2];
  for (int i = 0; i < 2; i++)
    readers[i] = read_with((PodlinkReadOptions){.consumer = i, .has_consumer = true});
  for (int n = 0; n < 8; n++) CHECK_EQ(next_number(readers[n % 2]), n < 6 ? n : -1);
  release(readers[0], readers[1]);

  PodlinkReader wrong = read_first_come();
  PodlinkBatch batch;
  bool end;
  CHECK_FAILS(PodlinkReaderNext(wrong, TIMEOUT_US, 0, &batch, &end, ERROR),
              PODLINK_FAILED_PRECONDITION, "with a consumer index");
  release(wrong, feed);
}

static void trainers_get_the_batches_and_the_error(void) {
  PodlinkServeOptions options = PODLINK_INIT(PodlinkServeOptions);
  options.cache_bytes = 1 << 20;
  PodlinkFeed feed = serve(3, true, &options);
  for (int i = 0; i < 2; i++) {
    PodlinkReader reader = read_with((PodlinkReadOptions){.trainer = i ? "a" : "b"});
    for (int n = 0; n < 3; n++) CHECK_EQ(next_number(reader), n);
    PodlinkBatch batch;
    bool end;
    CHECK_FAILS(PodlinkReaderNext(reader, TIMEOUT_US, 0, &batch, &end, ERROR), PODLINK_OUT_OF_RANGE,
                "bad record");
    PodlinkBytes json;
    CHECK_OK(PodlinkReaderStats(reader, &json, ERROR));
    CHECK_CONTAINS(json.data, "\"taken\":3,\"missed\":0");
    release(json.owner, reader);
  }
  CHECK_FAILS(PodlinkFeedWait(feed, 2, TIMEOUT_US, 0, ERROR), PODLINK_OUT_OF_RANGE, "bad record");
  CHECK_OK(PodlinkRelease(feed, ERROR));
}

static atomic_int loans;

/* It calls the feed, which would hang if one of its locks were held. */
static void end_loan(void *feed) {
  PodlinkBytes json;
  if (PodlinkFeedStats(*(PodlinkFeed *)feed, &json, NULL) == PODLINK_OK)
    PodlinkRelease(json.owner, NULL);
  loans--;
}

static void lent_memory_comes_back_once(void) {
  static int64_t items[LARGE_ITEMS], shape = LARGE_ITEMS;
  static PodlinkFeed feed;
  PodlinkSource source;
  CHECK_OK(PodlinkSourceCreate(PODLINK_UNKNOWN_CARDINALITY, &source, ERROR));
  CHECK_OK(PodlinkNodeServe(worker, "f", source, NULL, &feed, ERROR));
  PodlinkTensor tensor = {items, sizeof items, &shape, 1, INT64, 0, end_loan, &feed};
  PodlinkBatch element = {.tensors = &tensor, .count = 1}, batch;
  PodlinkBatchList list = {.batches = &element, .count = 1};
  for (loans = 0; loans < 20; loans++) CHECK_OK(PodlinkSourcePut(source, &list, 0, 0, ERROR));

  PodlinkReader reader = read_first_come();
  bool end;
  for (int i = 0; i < 3; i++) {
    CHECK_OK(PodlinkReaderNext(reader, TIMEOUT_US, 0, &batch, &end, ERROR));
    CHECK_OK(PodlinkRelease(batch.owner, ERROR));
  }
  CHECK_EVENTUALLY(loans == 17);
  release(feed, source);
  CHECK_OK(PodlinkRelease(reader, ERROR));
  CHECK_EVENTUALLY(loans == 0);
}

int main(void) {
  const char *fabrics[] = {"auto", "shm", "tcp"};
  for (int i = 0; i < 3; i++) {
    PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
    options.listen = "127.0.0.1:0";
    options.fabric = fabrics[i];
    CHECK_OK(PodlinkNodeCreate(&options, &worker, ERROR));
    CHECK_OK(PodlinkNodeCreate(&options, &trainer, ERROR));
    CHECK_OK(PodlinkNodeAddress(worker, &address, ERROR));
    RUN(each_batch_reaches_one_reader);
    RUN(only_what_is_taken_counts);
    RUN(consumers_share_rounds);
    RUN(trainers_get_the_batches_and_the_error);
    RUN(lent_memory_comes_back_once);
    release(trainer, worker);
    CHECK_OK(PodlinkRelease(address.owner, ERROR));
  }
  return 0;
}
