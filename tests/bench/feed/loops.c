/* The timed loops of the feed suite that are written in C. Python only sets them up. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "podlink/feed.h"

#define WORDS_IN_A_LINE 8

/* The rows of a pool, in the order given, over and over. */
typedef struct Rows {
  uint64_t *pool;
  const int64_t *order;
  int64_t count, words, position;
  PodlinkTensor tensor;
} Rows;

static uint64_t *row(const Rows *rows, int64_t position) {
  return rows->pool + rows->order[position % rows->count] * rows->words;
}

static PodlinkCode next_row(void *context, PodlinkBatch *element, bool *end, PodlinkError *error) {
  (void)end, (void)error;
  Rows *rows = context;
  rows->tensor.data = row(rows, rows->position++);
  *element = (PodlinkBatch){.tensors = &rows->tensor, .count = 1};
  return PODLINK_OK;
}

PodlinkCode serve_rows(PodlinkNode node, const char *name, uint64_t *pool, const int64_t *order,
                       int64_t count, int64_t words) {
  Rows *rows = malloc(sizeof *rows);
  *rows = (Rows){pool, order, count, words, 0, {.data_bytes = 8 * words, .rank = 1}};
  rows->tensor.shape = &rows->words;
  rows->tensor.dtype = (PodlinkDType){PODLINK_INT, 64};
  PodlinkIterator iterator = {sizeof iterator, rows, next_row, NULL, free};
  PodlinkSource source;
  PodlinkFeed feed;
  PodlinkCode code =
      PodlinkSourceFromIterator(&iterator, PODLINK_INFINITE_CARDINALITY, &source, NULL);
  return code ? code : PodlinkNodeServe(node, name, source, NULL, &feed, NULL);
}

/* Takes `count` batches, and adds up one word from each of their cache lines. */
PodlinkCode read_rows(PodlinkReader reader, int64_t count, uint64_t *total) {
  uint64_t sum = 0;
  for (PodlinkBatch batch; count > 0; count--) {
    bool end;
    PodlinkCode code = PodlinkReaderNext(reader, PODLINK_FOREVER, 0, &batch, &end, NULL);
    if (code || end) return code ? code : PODLINK_OUT_OF_RANGE;
    const uint64_t *words = batch.tensors->data;
    for (size_t i = 0; i < batch.tensors->data_bytes / 8; i += WORDS_IN_A_LINE) sum += words[i];
    PodlinkRelease(batch.owner, NULL);
  }
  *total = sum;
  return PODLINK_OK;
}

typedef struct Share {
  Rows rows;
  uint64_t *destination;
  int64_t step, end;
} Share;

static void *copy_share(void *context) {
  const Share *share = context;
  const Rows *rows = &share->rows;
  for (int64_t i = rows->position; i < share->end; i += share->step)
    memcpy(share->destination + i % rows->count * rows->words, row(rows, i), 8 * rows->words);
  return NULL;
}

/* The limit: copies `copies` rows into a second pool. */
void copy_rows(uint64_t *destination, uint64_t *pool, const int64_t *order, int64_t count,
               int64_t words, int64_t copies, int threads) {
  pthread_t running[threads];
  Share shares[threads];
  for (int i = 0; i < threads; i++) {
    shares[i] = (Share){{pool, order, count, words, i, {0}}, destination, threads, copies};
    pthread_create(&running[i], NULL, copy_share, &shares[i]);
  }
  for (int i = 0; i < threads; i++) pthread_join(running[i], NULL);
}
