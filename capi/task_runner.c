#include "wrapper.h"

PodlinkCode TaskRunnerCreate(const PodlinkWorkerConfig *config, const PodlinkTaskDef *task,
                             PodlinkSource source, PodlinkTaskRunner *runner, PodlinkError *error) {
  return CALL_GO(goTaskRunnerCreate(config, task, source, runner, error));
}

PodlinkCode TaskRunnerGetNext(PodlinkTaskRunner runner, const PodlinkGetElementRequest *request,
                              PodlinkGetElementResult *result, PodlinkError *error) {
  return CALL_GO(goTaskRunnerGetNext(runner, request, PODLINK_FOREVER, 0, result, error));
}

PodlinkCode PodlinkTaskRunnerGetNextWithin(PodlinkTaskRunner runner,
                                           const PodlinkGetElementRequest *request,
                                           int64_t timeout_us, PodlinkCancellation cancellation,
                                           PodlinkGetElementResult *result, PodlinkError *error) {
  return CALL_GO(goTaskRunnerGetNext(runner, request, timeout_us, cancellation, result, error));
}

PodlinkCode TaskRunnerCancel(PodlinkTaskRunner runner, PodlinkError *error) {
  return CALL_GO(goTaskRunnerCancel(runner, error));
}

PodlinkCode PodlinkTaskRunnerStats(PodlinkTaskRunner runner, PodlinkBytes *json,
                                   PodlinkError *error) {
  return CALL_GO(goPodlinkTaskRunnerStats(runner, json, error));
}
