/* Data sets: batches that can be read again, from any position, whichever workers come, go or
 * crash. A reader gets the same ones in the same order, each once.
 *
 * A worker makes batches as it is asked: by their index, or from the start of a split. It must make
 * the same batch for the same epoch and index as any other. docs/datasets.md has the rules. */
#ifndef PODLINK_DATASET_H
#define PODLINK_DATASET_H

#include "podlink/feed.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Releasing it closes it; see PodlinkServedDatasetClose. */
typedef PodlinkHandle PodlinkServedDataset;

/* Workers of one name must agree on all but `threads`. */
typedef struct PodlinkDatasetSpec {
  size_t struct_size;
  /* The batches of an epoch, or with `splits` the number of splits. */
  int64_t count;
  bool splits;
  /* The reader gives a key for each index or split; see PodlinkReaderPutKeys. */
  bool keyed;
  /* How many tasks the host runs at once. Readers keep that many busy. The default is 1. */
  int32_t threads;
  /* May be NULL. Any text that changes when the batches do. */
  const char *version;
} PodlinkDatasetSpec;

/* Serves a data set under `name`. The host's threads make its batches; see
 * PodlinkServedDatasetNextTask. Release *served.
 *
 * Errors: PODLINK_ALREADY_EXISTS if the node has a data set of that name. */
PODLINK_API PodlinkCode PodlinkNodeServeDataset(PodlinkNode node, const char *name,
                                                const PodlinkDatasetSpec *spec,
                                                PodlinkServedDataset *served, PodlinkError *error);

/* Has the readers of `name` at this node use the workers on `count` other ports of its host. It is
 * for a supervisor of several processes. Call it again to change them, or with NULL to stop. */
PODLINK_API PodlinkCode PodlinkNodeDelegateDataset(PodlinkNode node, const char *name,
                                                   const uint16_t *ports, size_t count,
                                                   PodlinkError *error);

/* PodlinkTaskFinish ends it. Releasing it instead fails it with PODLINK_ABORTED. */
typedef PodlinkHandle PodlinkTask;

/* Asks for up to `count` batches, in order.
 *
 * If `stream` is 0, they are `index`, `index + stride` and so on. If not, they are the next batches
 * of split `index`. The host then opens the split for a stream that it has not seen, and keeps it
 * open until it ends or fails, or until a task of that stream has a `count` of 0. */
typedef struct PodlinkTaskInfo {
  size_t struct_size;
  int64_t epoch;
  int64_t index;
  int64_t stride;
  int64_t count;
  uint64_t stream;
} PodlinkTaskInfo;

/* Waits for a task. `keys` may be NULL. For a keyed data set it gets the key of each index, or that
 * of the split. Release keys->owner.
 *
 * Threads: any number. Tasks of one stream never overlap.
 * Errors: PODLINK_CANCELLED once the data set is closed, which is the host's cue to close its
 *   splits and stop. */
PODLINK_API PodlinkCode PodlinkServedDatasetNextTask(PodlinkServedDataset served,
                                                     int64_t timeout_us,
                                                     PodlinkCancellation cancellation,
                                                     PodlinkTask *task, PodlinkTaskInfo *info,
                                                     PodlinkBatchList *keys, PodlinkError *error);

/* Copies `count` pieces of `piece_bytes` each, end to end, into a new tensor of bytes in the data
 * set's shared memory. Large samples that are stacked so reach readers on this host with no other
 * copy. Release tensor->owner, and do not write to the tensor once it has been put. */
PODLINK_API PodlinkCode PodlinkServedDatasetGather(PodlinkServedDataset served,
                                                   const void *const *pieces, size_t count,
                                                   size_t piece_bytes, PodlinkTensor *tensor,
                                                   PodlinkError *error);

/* Adds the task's next batches, whose tensors enter by the rules of tensor.h. It never waits.
 * Finish the task once *more is false: it has its count, or enough for one message, or has taken a
 * while. */
PODLINK_API PodlinkCode PodlinkTaskPut(PodlinkTask task, const PodlinkBatchList *batches,
                                       bool *more, PodlinkError *error);

/* Sends the task's batches, and releases it. `end` says that its split has no more. `failure` may
 * be NULL. It says why the next batch could not be made, and reaches the reader in that one's turn.
 */
PODLINK_API PodlinkCode PodlinkTaskFinish(PodlinkTask task, bool end, const PodlinkError *failure,
                                          PodlinkError *error);

/* Takes no more work, waits until what it has accepted is made and delivered, and closes the data
 * set. Readers go on with their other workers. After a time-out it is still draining. */
PODLINK_API PodlinkCode PodlinkServedDatasetDrain(PodlinkServedDataset served, int64_t timeout_us,
                                                  PodlinkCancellation cancellation,
                                                  PodlinkError *error);

/* Frees the name, and has readers take their work elsewhere. It may be repeated. */
PODLINK_API PodlinkCode PodlinkServedDatasetClose(PodlinkServedDataset served, PodlinkError *error);

/* Its counters, as a JSON object. Release json->owner. */
PODLINK_API PodlinkCode PodlinkServedDatasetStats(PodlinkServedDataset served, PodlinkBytes *json,
                                                  PodlinkError *error);

/* A reader's view of a data set. Releasing it ends its passes. Batches that were taken stay valid.
 */
typedef PodlinkHandle PodlinkDataset;

/* What becomes of the last batches of an epoch, if there are fewer than ranks. */
typedef int32_t PodlinkRemainder;
enum {
  /* They are left out. */
  PODLINK_REMAINDER_DROP = 0,
  /* The ranks that are short get the first batches once more. */
  PODLINK_REMAINDER_PAD = 1,
  /* Some ranks take one step more. */
  PODLINK_REMAINDER_UNEVEN = 2
};

typedef struct PodlinkDatasetOptions {
  size_t struct_size;
  /* Rank r of W gets the indexes or the splits r, r + W and so on. The default W is 1. */
  int32_t rank;
  int32_t world_size;
  PodlinkRemainder remainder;
  /* How many splits are read in turn. The default is 8. */
  int32_t interleave;
  /* The length of every pass over splits. A rank that runs out reads its splits again. */
  int64_t steps;
  /* Bounds the batches made ahead of need, for each thread of a worker or each open split. By
   * default that follows their size and the host's speed. */
  int64_t prefetch;
  /* How long the first worker is waited for, and another once a batch seems to have killed them
   * all. The default is 60 s, and PODLINK_FOREVER works. */
  int64_t connect_timeout_us;
} PodlinkDatasetOptions;

/* Starts to look for the data set `name` at `count` addresses. It does not wait for them, and asks
 * for no batch before the first pass. `options` may be NULL. Release *dataset. */
PODLINK_API PodlinkCode PodlinkNodeOpenDataset(PodlinkNode node, const char *name,
                                               const char *const *addresses, size_t count,
                                               const PodlinkDatasetOptions *options,
                                               PodlinkDataset *dataset, PodlinkError *error);

/* Replaces the addresses, even in mid-pass. A host name stands for a worker at each of its
 * addresses, and is looked up again every second. */
PODLINK_API PodlinkCode PodlinkDatasetSetAddresses(PodlinkDataset dataset,
                                                   const char *const *addresses, size_t count,
                                                   PodlinkError *error);

/* Starts a pass, at the start of the epoch or once at a loaded position. Read it with the functions
 * of feed.h, and release *pass. A pass that reaches its end advances the epoch. So does this call
 * after one that has given all its steps.
 *
 * Errors of reading: a worker's own, after which another call tries that batch again;
 *   PODLINK_ABORTED for a batch that kills its workers; and those of PodlinkDatasetDescribe. */
PODLINK_API PodlinkCode PodlinkDatasetBegin(PodlinkDataset dataset, PodlinkReader *pass,
                                            PodlinkError *error);

/* Gives a pass over a keyed data set the keys of the indexes or splits from `first` on. Those that
 * it has, or that lie before its start, are ignored. `last` says that no more follow. *next is the
 * index of the key that it needs next, and *wanted how many it wants now. Call this before each
 * wait for a batch, at first with no keys. It waits as PodlinkDatasetDescribe does. */
PODLINK_API PodlinkCode PodlinkReaderPutKeys(PodlinkReader pass, int64_t first,
                                             const PodlinkBatchList *keys, bool last,
                                             int64_t timeout_us, PodlinkCancellation cancellation,
                                             int64_t *next, int64_t *wanted, PodlinkError *error);

/* Waits for a worker, and gives what it serves as a JSON object: "length", "splits", "version" and
 * "keyed". Release json->owner.
 *
 * Errors: PODLINK_UNAVAILABLE or PODLINK_NOT_FOUND after the connect time-out;
 *   PODLINK_FAILED_PRECONDITION for as long as workers disagree. */
PODLINK_API PodlinkCode PodlinkDatasetDescribe(PodlinkDataset dataset, int64_t timeout_us,
                                               PodlinkCancellation cancellation, PodlinkBytes *json,
                                               PodlinkError *error);

/* The rank's steps in a whole epoch, or -1 if only reading can tell. It waits as
 * PodlinkDatasetDescribe does, and so do the last three functions that follow. */
PODLINK_API PodlinkCode PodlinkDatasetLength(PodlinkDataset dataset, int64_t timeout_us,
                                             PodlinkCancellation cancellation, int64_t *steps,
                                             PodlinkError *error);

/* The epoch that is being read, or between passes the one that is next. */
PODLINK_API PodlinkCode PodlinkDatasetEpoch(PodlinkDataset dataset, int64_t *epoch,
                                            PodlinkError *error);

/* Chooses the epoch of the next pass. If it is that already, a loaded position is kept. */
PODLINK_API PodlinkCode PodlinkDatasetSetEpoch(PodlinkDataset dataset, int64_t epoch,
                                               PodlinkError *error);

/* Its counters, as a JSON object. PodlinkReaderStats of a pass gives the same. Release json->owner.
 */
PODLINK_API PodlinkCode PodlinkDatasetStats(PodlinkDataset dataset, PodlinkBytes *json,
                                            PodlinkError *error);

/* Has the next pass over a data set with a length start at a step of this rank. */
PODLINK_API PodlinkCode PodlinkDatasetSeek(PodlinkDataset dataset, int64_t epoch, int64_t step,
                                           int64_t timeout_us, PodlinkCancellation cancellation,
                                           PodlinkError *error);

/* The position after the batches that the latest pass has given, as JSON to keep in a checkpoint.
 * Release json->owner. */
PODLINK_API PodlinkCode PodlinkDatasetState(PodlinkDataset dataset, int64_t timeout_us,
                                            PodlinkCancellation cancellation, PodlinkBytes *json,
                                            PodlinkError *error);

/* Has the next pass start at a state, or at a JSON list of all ranks' states.
 *
 * Errors: PODLINK_FAILED_PRECONDITION for the state of another data set. Nothing has then changed.
 */
PODLINK_API PodlinkCode PodlinkDatasetLoadState(PodlinkDataset dataset, const char *json,
                                                size_t json_bytes, int64_t timeout_us,
                                                PodlinkCancellation cancellation,
                                                PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
