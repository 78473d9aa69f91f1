#include "wrapper.h"

PodlinkCode PodlinkTensorAllocate(PodlinkDType dtype, const int64_t *shape, int32_t rank,
                                  PodlinkTensor *tensor, PodlinkError *error) {
  return CALL_GO(goPodlinkTensorAllocate(dtype, shape, rank, tensor, error));
}

PodlinkCode PodlinkTensorAllocateShared(PodlinkDType dtype, const int64_t *shape, int32_t rank,
                                        PodlinkTensor *tensor, PodlinkError *error) {
  return CALL_GO(goPodlinkTensorAllocateShared(dtype, shape, rank, tensor, error));
}

PodlinkCode PodlinkTensorFromStrings(const PodlinkString *strings, const int64_t *shape,
                                     int32_t rank, PodlinkTensor *tensor, PodlinkError *error) {
  return CALL_GO(goPodlinkTensorFromStrings(strings, shape, rank, tensor, error));
}

PodlinkCode PodlinkTensorStrings(const PodlinkTensor *tensor, PodlinkString *strings, size_t count,
                                 PodlinkError *error) {
  return CALL_GO(goPodlinkTensorStrings(tensor, strings, count, error));
}

PodlinkCode PodlinkTensorHold(const PodlinkTensor *tensor, PodlinkTensor *held,
                              PodlinkError *error) {
  return CALL_GO(goPodlinkTensorHold(tensor, held, error));
}

PodlinkCode PodlinkBatchListHold(const PodlinkBatchList *list, PodlinkBatchList *held,
                                 PodlinkError *error) {
  return CALL_GO(goPodlinkBatchListHold(list, held, error));
}

PodlinkCode PodlinkTensorsSplitOwner(const PodlinkTensor *tensors, size_t count,
                                     PodlinkHandle *owners, PodlinkError *error) {
  return CALL_GO(goPodlinkTensorsSplitOwner(tensors, count, owners, error));
}

PodlinkCode PodlinkTensorIsReadOnly(const PodlinkTensor *tensor, bool *read_only,
                                    PodlinkError *error) {
  return CALL_GO(goPodlinkTensorIsReadOnly(tensor, read_only, error));
}

PodlinkCode PodlinkBatchNames(const PodlinkBatch *batch, PodlinkTensorNames *names,
                              PodlinkError *error) {
  return CALL_GO(goPodlinkBatchNames(batch, names, error));
}

PodlinkCode PodlinkBatchFind(const PodlinkBatch *batch, const char *name, size_t *index,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkBatchFind(batch, name, index, error));
}

PodlinkCode PodlinkStructureFromNames(const char *const *names, size_t count,
                                      PodlinkBytes *structure, PodlinkError *error) {
  return CALL_GO(goPodlinkStructureFromNames((char **)names, count, structure, error));
}

PodlinkCode PodlinkTensorFromDLPack(struct DLManagedTensorVersioned *managed, PodlinkTensor *tensor,
                                    PodlinkError *error) {
  return CALL_GO(goPodlinkTensorFromDLPack(managed, tensor, error));
}

PodlinkCode PodlinkTensorToDLPack(const PodlinkTensor *tensor,
                                  struct DLManagedTensorVersioned **managed, PodlinkError *error) {
  return CALL_GO(goPodlinkTensorToDLPack(tensor, managed, error));
}

void podlink_delete_dlpack(struct DLManagedTensorVersioned *self) {
  if (self) PodlinkRelease(self->manager_context, NULL);
}
