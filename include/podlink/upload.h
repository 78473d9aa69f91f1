/* Uploads: copies of batches to a device, through pinned memory and on a stream of podlink's own.
 *
 * The host allocates the device's memory. To upload a feed's batches ahead of need, see
 * PodlinkReaderPeekAhead. */
#ifndef PODLINK_UPLOAD_H
#define PODLINK_UPLOAD_H

#include "podlink/device.h"
#include "podlink/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Releasing an upload ends it, and nothing writes to its destinations afterwards. That waits for
 * the copies that the device has begun, but not for the host's stream. */
typedef PodlinkHandle PodlinkUpload;

/* Starts to copy each tensor of `batch` to the address with the same index in `destinations`, once
 * the work that is on `stream` has finished. It does not wait. The addresses lie on one device of
 * the kind `device`, such as PODLINK_DEVICE_CUDA; an empty tensor's is ignored. Release *upload.
 *
 * Ownership: the tensors enter by the rules of tensor.h, so a received batch is not copied, and its
 *   owner may be released at once. Do not write to it until the upload has ended. The destinations
 *   are borrowed until then, or until the release. */
PODLINK_API PodlinkCode PodlinkUploadStart(const PodlinkBatch *batch, int32_t device,
                                           void *const *destinations, PodlinkStream stream,
                                           PodlinkUpload *upload, PodlinkError *error);

/* Waits until every byte is on the device, where any stream may read it. After a time-out or
 * cancellation the upload goes on, so a `timeout_us` of 0 polls. */
PODLINK_API PodlinkCode PodlinkUploadWait(PodlinkUpload upload, int64_t timeout_us,
                                          PodlinkCancellation cancellation, PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
