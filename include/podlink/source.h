/* Sources: the streams of elements that task runners and feeds hand out.
 *
 * The library either pulls from a table of the host's functions, or the host pushes. Either way
 * the source is read ahead into a bounded queue, and serves one runner or feed. */
#ifndef PODLINK_SOURCE_H
#define PODLINK_SOURCE_H

#include "podlink/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The cardinalities that are not counts. */
#define PODLINK_INFINITE_CARDINALITY INT64_C(-1)
#define PODLINK_UNKNOWN_CARDINALITY INT64_C(-2)

/* Release it with PodlinkRelease, at any time after giving it to a runner or feed, which keeps
 * what it needs. Releasing a source that none has taken destroys it. Releasing a push source that
 * has not ended ends it with PODLINK_ABORTED, so that readers neither hang nor miss the loss. */
typedef PodlinkHandle PodlinkSource;

/* The host's side of a source that the library pulls from, on threads of its own. */
typedef struct PodlinkIterator {
  size_t struct_size;
  void *context;
  /* Describes the next element, or sets *end_of_sequence, or fails. Both outputs start as zero.
   * Calls never overlap, but need not all come on one thread. What `element` points to must stay
   * valid until the next call of get_next or destroy; its tensors enter by the rules of tensor.h.
   */
  PodlinkCode (*get_next)(void *context, PodlinkBatch *element, bool *end_of_sequence,
                          PodlinkError *error);
  /* May be NULL. Asks a get_next that is blocked, or about to start, to return. It is called at
   * most once, on another thread. */
  void (*cancel)(void *context);
  /* May be NULL. Called exactly once, after the other two have returned for the last time. */
  void (*destroy)(void *context);
} PodlinkIterator;

/* Makes a source that pulls from `iterator`, which is copied, once a runner or feed has taken it.
 * `cardinality` is a count or one of the values above. If this fails, nothing is called. */
PODLINK_API PodlinkCode PodlinkSourceFromIterator(const PodlinkIterator *iterator,
                                                  int64_t cardinality, PodlinkSource *source,
                                                  PodlinkError *error);

/* Makes a source that the host fills with the three functions below. */
PODLINK_API PodlinkCode PodlinkSourceCreate(int64_t cardinality, PodlinkSource *source,
                                            PodlinkError *error);

/* Waits until the queue has room, then adds all the elements. If it fails it adds none.
 *
 * Errors: PODLINK_CANCELLED once the runner or feed has stopped, which is the producer's cue to
 *   stop too; PODLINK_FAILED_PRECONDITION once the stream is over. */
PODLINK_API PodlinkCode PodlinkSourcePut(PodlinkSource source, const PodlinkBatchList *elements,
                                         int64_t timeout_us, PodlinkCancellation cancellation,
                                         PodlinkError *error);

/* PodlinkSourcePut for a failure, which one call gets in place of an element. */
PODLINK_API PodlinkCode PodlinkSourcePutError(PodlinkSource source, const PodlinkError *failure,
                                              int64_t timeout_us, PodlinkCancellation cancellation,
                                              PodlinkError *error);

/* Ends the stream without waiting. Once the queue has been read, every call gets `failure`, or the
 * end of sequence if that is NULL. It does nothing to a stream that is over. */
PODLINK_API PodlinkCode PodlinkSourceEnd(PodlinkSource source, const PodlinkError *failure,
                                         PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
