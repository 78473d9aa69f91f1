#include "wrapper.h"

PodlinkCode PodlinkSourceFromIterator(const PodlinkIterator *iterator, int64_t cardinality,
                                      PodlinkSource *source, PodlinkError *error) {
  return CALL_GO(goPodlinkSourceFromIterator(iterator, cardinality, source, error));
}

PodlinkCode PodlinkSourceCreate(int64_t cardinality, PodlinkSource *source, PodlinkError *error) {
  return CALL_GO(goPodlinkSourceCreate(cardinality, source, error));
}

PodlinkCode PodlinkSourcePut(PodlinkSource source, const PodlinkBatchList *elements,
                             int64_t timeout_us, PodlinkCancellation cancellation,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkSourcePut(source, elements, timeout_us, cancellation, error));
}

PodlinkCode PodlinkSourcePutError(PodlinkSource source, const PodlinkError *failure,
                                  int64_t timeout_us, PodlinkCancellation cancellation,
                                  PodlinkError *error) {
  return CALL_GO(goPodlinkSourcePutError(source, failure, timeout_us, cancellation, error));
}

PodlinkCode PodlinkSourceEnd(PodlinkSource source, const PodlinkError *failure,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkSourceEnd(source, failure, error));
}
