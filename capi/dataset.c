#include "wrapper.h"

PodlinkCode PodlinkNodeServeDataset(PodlinkNode node, const char *name,
                                    const PodlinkDatasetSpec *spec, PodlinkServedDataset *served,
                                    PodlinkError *error) {
  return CALL_GO(goPodlinkNodeServeDataset(node, name, spec, served, error));
}

PodlinkCode PodlinkNodeDelegateDataset(PodlinkNode node, const char *name, const uint16_t *ports,
                                       size_t count, PodlinkError *error) {
  return CALL_GO(goPodlinkNodeDelegateDataset(node, name, ports, count, error));
}

PodlinkCode PodlinkServedDatasetNextTask(PodlinkServedDataset served, int64_t timeout_us,
                                         PodlinkCancellation cancellation, PodlinkTask *task,
                                         PodlinkTaskInfo *info, PodlinkBatchList *keys,
                                         PodlinkError *error) {
  return CALL_GO(
      goPodlinkServedDatasetNextTask(served, timeout_us, cancellation, task, info, keys, error));
}

PodlinkCode PodlinkServedDatasetGather(PodlinkServedDataset served, const void *const *pieces,
                                       size_t count, size_t piece_bytes, PodlinkTensor *tensor,
                                       PodlinkError *error) {
  return CALL_GO(
      goPodlinkServedDatasetGather(served, (void **)pieces, count, piece_bytes, tensor, error));
}

PodlinkCode PodlinkTaskPut(PodlinkTask task, const PodlinkBatchList *batches, bool *more,
                           PodlinkError *error) {
  return CALL_GO(goPodlinkTaskPut(task, batches, more, error));
}

PodlinkCode PodlinkTaskFinish(PodlinkTask task, bool end, const PodlinkError *failure,
                              PodlinkError *error) {
  return CALL_GO(goPodlinkTaskFinish(task, end, failure, error));
}

PodlinkCode PodlinkServedDatasetDrain(PodlinkServedDataset served, int64_t timeout_us,
                                      PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkServedDatasetDrain(served, timeout_us, cancellation, error));
}

PodlinkCode PodlinkServedDatasetClose(PodlinkServedDataset served, PodlinkError *error) {
  return CALL_GO(goPodlinkServedDatasetClose(served, error));
}

PodlinkCode PodlinkServedDatasetStats(PodlinkServedDataset served, PodlinkBytes *json,
                                      PodlinkError *error) {
  return CALL_GO(goPodlinkServedDatasetStats(served, json, error));
}

PodlinkCode PodlinkNodeOpenDataset(PodlinkNode node, const char *name, const char *const *addresses,
                                   size_t count, const PodlinkDatasetOptions *options,
                                   PodlinkDataset *dataset, PodlinkError *error) {
  return CALL_GO(
      goPodlinkNodeOpenDataset(node, name, (char **)addresses, count, options, dataset, error));
}

PodlinkCode PodlinkDatasetSetAddresses(PodlinkDataset dataset, const char *const *addresses,
                                       size_t count, PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetSetAddresses(dataset, (char **)addresses, count, error));
}

PodlinkCode PodlinkDatasetBegin(PodlinkDataset dataset, PodlinkReader *pass, PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetBegin(dataset, pass, error));
}

PodlinkCode PodlinkReaderPutKeys(PodlinkReader pass, int64_t first, const PodlinkBatchList *keys,
                                 bool last, int64_t timeout_us, PodlinkCancellation cancellation,
                                 int64_t *next, int64_t *wanted, PodlinkError *error) {
  return CALL_GO(goPodlinkReaderPutKeys(pass, first, keys, last, timeout_us, cancellation, next,
                                        wanted, error));
}

PodlinkCode PodlinkDatasetDescribe(PodlinkDataset dataset, int64_t timeout_us,
                                   PodlinkCancellation cancellation, PodlinkBytes *json,
                                   PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetDescribe(dataset, timeout_us, cancellation, json, error));
}

PodlinkCode PodlinkDatasetLength(PodlinkDataset dataset, int64_t timeout_us,
                                 PodlinkCancellation cancellation, int64_t *steps,
                                 PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetLength(dataset, timeout_us, cancellation, steps, error));
}

PodlinkCode PodlinkDatasetEpoch(PodlinkDataset dataset, int64_t *epoch, PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetEpoch(dataset, epoch, error));
}

PodlinkCode PodlinkDatasetSetEpoch(PodlinkDataset dataset, int64_t epoch, PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetSetEpoch(dataset, epoch, error));
}

PodlinkCode PodlinkDatasetStats(PodlinkDataset dataset, PodlinkBytes *json, PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetStats(dataset, json, error));
}

PodlinkCode PodlinkDatasetSeek(PodlinkDataset dataset, int64_t epoch, int64_t step,
                               int64_t timeout_us, PodlinkCancellation cancellation,
                               PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetSeek(dataset, epoch, step, timeout_us, cancellation, error));
}

PodlinkCode PodlinkDatasetState(PodlinkDataset dataset, int64_t timeout_us,
                                PodlinkCancellation cancellation, PodlinkBytes *json,
                                PodlinkError *error) {
  return CALL_GO(goPodlinkDatasetState(dataset, timeout_us, cancellation, json, error));
}

PodlinkCode PodlinkDatasetLoadState(PodlinkDataset dataset, const char *json, size_t json_bytes,
                                    int64_t timeout_us, PodlinkCancellation cancellation,
                                    PodlinkError *error) {
  return CALL_GO(
      goPodlinkDatasetLoadState(dataset, json, json_bytes, timeout_us, cancellation, error));
}
