/* Task runners, as in tf.data service: three ways to share one source among consumers.
 *
 *   first come, first served   Each outcome of the source goes to exactly one call.
 *   caching                    Each trainer reads a sliding window of the stream at its own pace.
 *   round-robin                N consumers read in lockstep, one element each in every round.
 *
 * docs/task-runners.md gives the rules of each. */
#ifndef PODLINK_TASK_RUNNER_H
#define PODLINK_TASK_RUNNER_H

#include "podlink/source.h"

#ifdef __cplusplus
extern "C" {
#endif

/* PodlinkRelease cancels the runner and destroys its source. It waits up to 250 ms for a get_next
 * in progress; if that takes longer, destroy is called later, when it has returned. So free an
 * iterator's context in destroy and nowhere else. Results stay valid. */
typedef PodlinkHandle PodlinkTaskRunner;

typedef struct PodlinkWorkerConfig {
  size_t struct_size;
  int64_t cross_trainer_cache_size_bytes; /* 10 GiB unless positive */
  /* The source is read ahead until either is reached, but always far enough for one round. */
  int64_t prefetch_elements; /* 1,024 by default */
  int64_t prefetch_bytes;    /* 16 MiB by default */
} PodlinkWorkerConfig;

typedef struct PodlinkTaskDef {
  size_t struct_size;
  int64_t num_consumers;
  bool has_num_consumers;       /* selects round-robin, as does a num_consumers other than 0 */
  bool use_cross_trainer_cache; /* otherwise selects caching */
} PodlinkTaskDef;

typedef struct PodlinkGetElementRequest {
  size_t struct_size;
  int64_t consumer_index;      /* round-robin */
  int64_t round_index;         /* round-robin */
  bool skipped_previous_round; /* round-robin */
  bool allow_skip;             /* round-robin and first come, first served */
  const char *trainer_id;      /* caching */
} PodlinkGetElementRequest;

/* An element, an end of sequence or a skip. An element may have no components, so go by the flags.
 * Release components.owner, which is 0 for the other two. */
typedef struct PodlinkGetElementResult {
  size_t struct_size;
  /* Read-only if it comes from a caching or round-robin runner, which share the memory. */
  PodlinkBatch components;
  int64_t element_index;
  bool end_of_sequence;
  bool skip;
} PodlinkGetElementResult;

/* Makes the runner that `task` selects, and starts reading `source`. NULL for `config` or `task`
 * selects the defaults. The source is used up even if the runner is refused; release its handle.
 *
 * Errors: PODLINK_FAILED_PRECONDITION for round-robin on a source whose cardinality is a count;
 *   PODLINK_INVALID_ARGUMENT for fewer than one consumer. */
PODLINK_API PodlinkCode TaskRunnerCreate(const PodlinkWorkerConfig *config,
                                         const PodlinkTaskDef *task, PodlinkSource source,
                                         PodlinkTaskRunner *runner, PodlinkError *error);

/* Waits for the answer to a request, and sets every field of `result`. A NULL request is one with
 * all defaults. An error of the source arrives with its code, type and text. */
PODLINK_API PodlinkCode TaskRunnerGetNext(PodlinkTaskRunner runner,
                                          const PodlinkGetElementRequest *request,
                                          PodlinkGetElementResult *result, PodlinkError *error);

/* TaskRunnerGetNext that can be withdrawn. A call that times out or is cancelled consumes nothing
 * and no longer counts towards its round. */
PODLINK_API PodlinkCode PodlinkTaskRunnerGetNextWithin(
    PodlinkTaskRunner runner, const PodlinkGetElementRequest *request, int64_t timeout_us,
    PodlinkCancellation cancellation, PodlinkGetElementResult *result, PodlinkError *error);

/* Gives PODLINK_CANCELLED to waiting and later calls, and tells the source to stop. It does not
 * wait, and may be repeated. */
PODLINK_API PodlinkCode TaskRunnerCancel(PodlinkTaskRunner runner, PodlinkError *error);

/* Gives the runner's counters as a JSON object. Release json->owner. */
PODLINK_API PodlinkCode PodlinkTaskRunnerStats(PodlinkTaskRunner runner, PodlinkBytes *json,
                                               PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
