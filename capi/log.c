#include "wrapper.h"

PodlinkCode PodlinkLogCreate(PodlinkLogLevel least, PodlinkLogFn callback, void *user_data,
                             PodlinkLog *log, PodlinkError *error) {
  return CALL_GO(goPodlinkLogCreate(least, callback, (uintptr_t)user_data, log, error));
}

PodlinkCode PodlinkLogFetch(PodlinkLog log, int64_t timeout_us, PodlinkCancellation cancellation,
                            PodlinkLogLevel *level, PodlinkBytes *text, PodlinkError *error) {
  return CALL_GO(goPodlinkLogFetch(log, timeout_us, cancellation, level, text, error));
}
