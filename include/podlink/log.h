/* The log. A node is silent unless its options name one. */
#ifndef PODLINK_LOG_H
#define PODLINK_LOG_H

#include "podlink/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The values are those of Python's logging. */
typedef int32_t PodlinkLogLevel;
enum {
  PODLINK_LOG_DEBUG = 10,
  PODLINK_LOG_INFO = 20,
  PODLINK_LOG_WARNING = 30,
  PODLINK_LOG_ERROR = 40
};

/* Records wait in a queue, so a slow reader never holds up a node. When this many are waiting, new
 * ones are dropped, and a later record says how many. */
#define PODLINK_LOG_QUEUE_RECORDS 1024

/* Receives one record, as one line of printable text that is valid until it returns. */
typedef void (*PodlinkLogFn)(PodlinkLogLevel level, const char *text, void *user_data);

/* A queue of records that any number of nodes may share. Releasing it passes what is queued to the
 * callback and waits for that, unless the callback itself releases it. Nodes may outlive it. */
typedef PodlinkHandle PodlinkLog;

/* Makes a log of the records from level `least` up. `callback` runs on a thread of the library, one
 * record at a time, so release the log before the process exits. If it is NULL, the records wait
 * for PodlinkLogFetch. */
PODLINK_API PodlinkCode PodlinkLogCreate(PodlinkLogLevel least, PodlinkLogFn callback,
                                         void *user_data, PodlinkLog *log, PodlinkError *error);

/* Takes the oldest record of a log that has no callback. It waits only if there is none, and gives
 * PODLINK_CANCELLED if the log is released meanwhile. Release text->owner. */
PODLINK_API PodlinkCode PodlinkLogFetch(PodlinkLog log, int64_t timeout_us,
                                        PodlinkCancellation cancellation, PodlinkLogLevel *level,
                                        PodlinkBytes *text, PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
