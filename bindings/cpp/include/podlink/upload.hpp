// Copying batches to a device. podlink/upload.h has the rules.
#ifndef PODLINK_UPLOAD_HPP
#define PODLINK_UPLOAD_HPP

#include <string>
#include <vector>

#include "podlink/device.hpp"
#include "podlink/tensor.hpp"
#include "podlink/upload.h"

namespace podlink {

// A copy of tensors to a device. Once it is destroyed, nothing writes to its destinations.
class Upload {
 public:
  // Starts once the work that is on `stream` has finished, and does not wait. It keeps the tensors
  // until the copy has ended. `device` is a kind, such as PODLINK_DEVICE_CUDA.
  static StatusOr<Upload> Start(const std::vector<Tensor> &tensors, int32_t device,
                                const std::vector<void *> &destinations, Stream stream = {}) {
    if (tensors.size() != destinations.size()) {
      return Status(StatusCode::kInvalidArgument,
                    "upload a batch: it has " + std::to_string(tensors.size()) +
                        " tensors, but there are " + std::to_string(destinations.size()) +
                        " destinations");
    }
    std::vector<PodlinkTensor> room;
    PODLINK_ASSIGN_OR_RETURN(PodlinkBatch batch, internal::DescribeBatch(tensors, room));
    Upload upload;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkUploadStart, &batch, device, destinations.data(),
                                           stream.handle(), upload.handle_.out()));
    return upload;
  }

  // Waits until every byte is on the device. After a time-out or cancellation the upload goes on.
  Status Wait(Within within = {}) const {
    return internal::Call(PodlinkUploadWait, handle(), within.timeout_us(), within.cancellation());
  }

  PodlinkUpload handle() const { return handle_.get(); }

 private:
  Upload() = default;

  Handle handle_;
};

}  // namespace podlink

#endif
