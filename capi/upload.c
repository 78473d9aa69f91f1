#include "wrapper.h"

PodlinkCode PodlinkUploadStart(const PodlinkBatch *batch, int32_t device, void *const *destinations,
                               PodlinkStream stream, PodlinkUpload *upload, PodlinkError *error) {
  return CALL_GO(
      goPodlinkUploadStart(batch, device, (uintptr_t *)destinations, stream, upload, error));
}

PodlinkCode PodlinkUploadWait(PodlinkUpload upload, int64_t timeout_us,
                              PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkUploadWait(upload, timeout_us, cancellation, error));
}
