/* Feeds: a worker serves a source by name, and trainers read it from any number of workers.
 *
 *   First come, first served   Each batch reaches one reader.
 *   Coordinated                At each step all consumers hold one round of one worker.
 *   Cross-trainer              Every trainer reads the same batches, which are made once.
 *
 * docs/feeds.md states what each mode promises when a process dies. */
#ifndef PODLINK_FEED_H
#define PODLINK_FEED_H

#include "podlink/node.h"
#include "podlink/source.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Releasing a feed closes it; see PodlinkFeedClose. */
typedef PodlinkHandle PodlinkFeed;

/* With neither `consumers` nor `cache_bytes`, a feed is first come, first served. */
typedef struct PodlinkServeOptions {
  size_t struct_size;
  /* Makes a coordinated feed for this many consumers. */
  int64_t consumers;
  /* Makes a cross-trainer feed that keeps this much of its newest batches. */
  int64_t cache_bytes;
  /* The source is read ahead until either is reached. The defaults are 1,024 and 16 MiB. */
  int64_t prefetch_elements;
  int64_t prefetch_bytes;
} PodlinkServeOptions;

/* Serves `source` under `name`. The source may be finite, and its first error ends the feed; so
 * does an end before its cardinality, as PODLINK_DATA_LOSS. Large tensors that it gives as copies
 * from now on reach readers on this host with no further copy. `options` may be NULL. Release
 * *feed.
 *
 * Ownership: the feed takes the source's stream over. So may a call that fails.
 * Errors: PODLINK_ALREADY_EXISTS if the name's earlier feed is neither closed nor read to its end.
 */
PODLINK_API PodlinkCode PodlinkNodeServe(PodlinkNode node, const char *name, PodlinkSource source,
                                         const PodlinkServeOptions *options, PodlinkFeed *feed,
                                         PodlinkError *error);

/* Waits until the source is over, its batches have been taken, and every reader has been told, of
 * which there must have been at least `readers`. The worker may then exit.
 *
 * Errors: the source's, if it failed; PODLINK_CANCELLED if the feed is closed first. */
PODLINK_API PodlinkCode PodlinkFeedWait(PodlinkFeed feed, int32_t readers, int64_t timeout_us,
                                        PodlinkCancellation cancellation, PodlinkError *error);

/* Stops the source and frees the name. Readers keep what has reached them, and count the worker as
 * lost unless the feed had ended. It waits up to a second to tell them, and may be repeated. */
PODLINK_API PodlinkCode PodlinkFeedClose(PodlinkFeed feed, PodlinkError *error);

/* The feed's counters, as a JSON object. Release json->owner. */
PODLINK_API PodlinkCode PodlinkFeedStats(PodlinkFeed feed, PodlinkBytes *json, PodlinkError *error);

/* Releasing a reader gives back the batches that it has not taken, and waits up to a second for
 * the workers to hear of it. Calls blocked on it fail. Batches that were taken stay valid.
 *
 * A pass over a data set is a reader too; see PodlinkDatasetBegin. */
typedef PodlinkHandle PodlinkReader;

/* With neither `has_consumer` nor `trainer`, a reader is first come, first served. */
typedef struct PodlinkReadOptions {
  size_t struct_size;
  /* The reader's index at a coordinated feed, if `has_consumer` is set. */
  int32_t consumer;
  bool has_consumer;
  /* Makes the end clean even if workers were lost or never answered, provided one finished. */
  bool allow_lost_workers;
  /* The reader's id at a cross-trainer feed. */
  const char *trainer;
  /* How long a worker is waited for, at first and after it is lost. The default is 3 s, and
   * PODLINK_FOREVER works. */
  int64_t connect_timeout_us;
} PodlinkReadOptions;

/* Starts to read the feed `name` from the workers at `count` addresses. It does not wait for them,
 * so PodlinkReaderNext reports their faults. `options` may be NULL. Release *reader.
 *
 * A host name stands for every node that answers at one of its addresses. If this node has had the
 * end of a worker's feed before, the reader waits up to 3 s for a new feed of that name. Failing
 * that it gets nothing from there, logs a warning, and sets "reread" in its statistics. */
PODLINK_API PodlinkCode PodlinkNodeRead(PodlinkNode node, const char *name,
                                        const char *const *addresses, size_t count,
                                        const PodlinkReadOptions *options, PodlinkReader *reader,
                                        PodlinkError *error);

/* Takes the next batch, or sets *end once every worker has finished. A time-out or cancellation
 * takes nothing.
 *
 * Ownership: release batch->owner. Until then the batch may be written to, and outlives the reader
 *   and the worker.
 * Errors: a source's own; PODLINK_NOT_FOUND for an unknown feed; PODLINK_FAILED_PRECONDITION for
 *   another mode; PODLINK_UNAVAILABLE for a worker that does not answer; PODLINK_ABORTED if another
 *   consumer is gone, or if the source itself timed out or was cancelled. Except at a coordinated
 *   feed, calling again goes on with the other workers, and the error comes once more in place of
 *   the end. A worker that is lost in mid-feed fails only the end, with PODLINK_UNAVAILABLE. */
PODLINK_API PodlinkCode PodlinkReaderNext(PodlinkReader reader, int64_t timeout_us,
                                          PodlinkCancellation cancellation, PodlinkBatch *batch,
                                          bool *end, PodlinkError *error);

/* PodlinkReaderNext for a language whose calls into C are slow. It shows one batch or many, or none
 * at the end, and takes none of them: call PodlinkReaderTake before passing each on. *losses is how
 * often a worker has been lost so far. Release batches->owner.
 *
 * Threads: from this call to its last take, no other thread may read from `reader`. */
PODLINK_API PodlinkCode PodlinkReaderPeek(PodlinkReader reader, int64_t timeout_us,
                                          PodlinkCancellation cancellation,
                                          PodlinkBatchList *batches, int64_t *losses,
                                          PodlinkError *error);

/* Takes the next batch of the latest PodlinkReaderPeek. It never waits.
 *
 * Errors: PODLINK_ABORTED if none is left, or if the rest went to a reader that needed them. Do not
 *   use them; peek again. */
PODLINK_API PodlinkCode PodlinkReaderTake(PodlinkReader reader, PodlinkError *error);

/* PodlinkReaderPeek for a host that prepares batches ahead of need, as with PodlinkUploadStart. It
 * waits for one batch, and stores the ids of those that are next in line, in order. It shows more
 * than two only within 256 MiB, and none at the end. They can still go to another reader: a known
 * id that is missing from `ids` is gone for good.
 *
 * `known` and `ids` have `count` items, from 1 to 16, and those that are not used are 0. *fresh
 * gets the batches of `ids` that are not in `known`, in order. Release fresh->owner. */
PODLINK_API PodlinkCode PodlinkReaderPeekAhead(PodlinkReader reader, int64_t timeout_us,
                                               PodlinkCancellation cancellation,
                                               const uint64_t *known, uint64_t *ids, size_t count,
                                               PodlinkBatchList *fresh, int64_t *losses,
                                               PodlinkError *error);

/* Takes the batch with an id from PodlinkReaderPeekAhead. It never waits.
 *
 * Threads: any. Of those that try for one batch, only one succeeds.
 * Errors: PODLINK_ABORTED if it is not the first in line. Do not use it; peek again. */
PODLINK_API PodlinkCode PodlinkReaderTakeId(PodlinkReader reader, uint64_t id, PodlinkError *error);

/* The reader's counters as a JSON object, "missed" and "losses" among them. Release json->owner. */
PODLINK_API PodlinkCode PodlinkReaderStats(PodlinkReader reader, PodlinkBytes *json,
                                           PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
