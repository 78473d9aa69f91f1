// Optional: converts tensorflow::Tensor to podlink's and back, implicitly or with Convert, and
// includes podlink/absl.hpp. It needs TensorFlow's headers and libtensorflow_framework.
//
// The two tensors share their memory, which lives as long as either. These are copied instead:
// strings, and on the way to TensorFlow what is read-only or not aligned as Eigen needs.
#ifndef PODLINK_TENSORFLOW_HPP
#define PODLINK_TENSORFLOW_HPP

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/tensor.h"

#include "podlink/absl.hpp"
#include "podlink/convert.hpp"
#include "podlink/refcount.hpp"

namespace podlink {
namespace internal {

template <>
struct Bridge<DataType, tensorflow::DataType> {
  static StatusOr<DataType> In(tensorflow::DataType type) {
    for (auto [ours, theirs] : kShared)
      if (theirs == type) return ours;
    return errors::InvalidArgument("podlink has no type for TensorFlow's ",
                                   tensorflow::DataTypeString(type));
  }
  static StatusOr<tensorflow::DataType> Out(DataType type) {
    for (auto [ours, theirs] : kShared)
      if (ours == type) return theirs;
    return errors::InvalidArgument("TensorFlow has no type for ", DataTypeString(type));
  }

  static constexpr std::pair<DataType, tensorflow::DataType> kShared[] = {
      {DT_INVALID, tensorflow::DT_INVALID},
      {DT_BOOL, tensorflow::DT_BOOL},
      {DT_STRING, tensorflow::DT_STRING},
      {DT_INT8, tensorflow::DT_INT8},
      {DT_INT16, tensorflow::DT_INT16},
      {DT_INT32, tensorflow::DT_INT32},
      {DT_INT64, tensorflow::DT_INT64},
      {DT_UINT8, tensorflow::DT_UINT8},
      {DT_UINT16, tensorflow::DT_UINT16},
      {DT_UINT32, tensorflow::DT_UINT32},
      {DT_UINT64, tensorflow::DT_UINT64},
      {DT_HALF, tensorflow::DT_HALF},
      {DT_BFLOAT16, tensorflow::DT_BFLOAT16},
      {DT_FLOAT, tensorflow::DT_FLOAT},
      {DT_DOUBLE, tensorflow::DT_DOUBLE},
      {DT_COMPLEX64, tensorflow::DT_COMPLEX64},
      {DT_COMPLEX128, tensorflow::DT_COMPLEX128},
      {DT_FLOAT8_E4M3FN, tensorflow::DT_FLOAT8_E4M3FN},
      {DT_FLOAT8_E4M3FNUZ, tensorflow::DT_FLOAT8_E4M3FNUZ},
      {DT_FLOAT8_E4M3B11FNUZ, tensorflow::DT_FLOAT8_E4M3B11FNUZ},
      {DT_FLOAT8_E5M2, tensorflow::DT_FLOAT8_E5M2},
      {DT_FLOAT8_E5M2FNUZ, tensorflow::DT_FLOAT8_E5M2FNUZ},
  };
};

template <>
struct Bridge<TensorShape, tensorflow::TensorShape> {
  static TensorShape In(const tensorflow::TensorShape &shape) {
    return TensorShape(shape.dim_sizes());
  }
  static StatusOr<tensorflow::TensorShape> Out(const TensorShape &shape) {
    tensorflow::TensorShape theirs;
    PODLINK_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(shape.dim_sizes(), &theirs));
    return theirs;
  }
};

// Keeps a podlink tensor alive for TensorFlow.
class TensorFlowBuffer final : public tensorflow::TensorBuffer {
 public:
  explicit TensorFlowBuffer(const Tensor &tensor) : TensorBuffer(tensor.data()), tensor_(tensor) {}

  size_t size() const override { return tensor_.TotalBytes(); }
  TensorBuffer *root_buffer() override { return this; }
  void FillAllocationDescription(tensorflow::AllocationDescription *description) const override {
    description->set_requested_bytes(static_cast<int64_t>(size()));
    description->set_allocator_name("podlink");
  }
  // Others may share the memory, so a kernel must not reuse it for its output.
  bool OwnsMemory() const override { return false; }

 private:
  Tensor tensor_;
};

// Whether a buffer holds a device's handle in place of data. TensorFlow 2.19 has no way to say so.
template <typename Buffer>
auto IsOpaque(const Buffer *buffer) -> decltype(buffer->AllocatesOpaqueHandle()) {
  return buffer->AllocatesOpaqueHandle();
}
inline bool IsOpaque(const void *) { return false; }

template <>
struct Bridge<Tensor, tensorflow::Tensor> {
  static StatusOr<Tensor> In(const tensorflow::Tensor &tensor) {
    PODLINK_ASSIGN_OR_RETURN(DataType type, Convert<DataType>(tensor.dtype()));
    TensorShape shape = tensor.shape();
    if (tensor.NumElements() == 0) return Tensor::Allocate(type, shape);
    if (!tensor.IsInitialized())
      return errors::InvalidArgument("TensorFlow's tensor of shape ", shape, " has no memory");
    auto kept = std::make_unique<tensorflow::Tensor>(tensor);
    // A slice does not know where it lies.
    const auto *root = tensorflow::DMAHelper::buffer(kept.get())->root_buffer();
    if (root->GetMemoryType() == tensorflow::AllocatorMemoryType::kDevice || IsOpaque(root))
      return errors::InvalidArgument(
          "TensorFlow's tensor is on a device; copy it to host memory first");
    if (type == DT_STRING) {
      PODLINK_ASSIGN_OR_RETURN(Tensor copy, Tensor::Allocate(type, shape));
      const tensorflow::tstring *next = tensor.flat<tensorflow::tstring>().data();
      for (tstring &item : copy.flat<tstring>()) item.assign(next->data(), next->size()), next++;
      return copy;
    }
    auto release = [](void *context) { delete static_cast<tensorflow::Tensor *>(context); };
    return Tensor::Hold({tensor.data(), tensor.TotalBytes(), shape.dim_sizes().data(), shape.dims(),
                         ToDType(type), 0, release, kept.release()});
  }

  static StatusOr<tensorflow::Tensor> Out(Tensor tensor) {
    if (tensor.IsReadOnly() || !tensor.IsAligned()) tensor = tensor.Clone();
    PODLINK_RETURN_IF_ERROR(tensor.status());
    if (!tensor.IsInitialized()) return tensorflow::Tensor();
    PODLINK_ASSIGN_OR_RETURN(auto type, Convert<tensorflow::DataType>(tensor.dtype()));
    PODLINK_ASSIGN_OR_RETURN(auto shape, Convert<tensorflow::TensorShape>(tensor.shape()));
    if (type != tensorflow::DT_STRING && tensor.NumElements() > 0) {
      core::RefCountPtr<TensorFlowBuffer> buffer(new TensorFlowBuffer(tensor));
      return tensorflow::Tensor(type, shape, buffer.get());
    }
    tensorflow::Tensor copy(type, shape);
    if (!copy.IsInitialized())
      return errors::ResourceExhausted("no memory for strings of shape ", tensor.shape());
    if (type == tensorflow::DT_STRING) {
      tensorflow::tstring *next = copy.flat<tensorflow::tstring>().data();
      for (const tstring &item : tensor.flat<tstring>()) *next++ = item;
    }
    return copy;
  }
};

}  // namespace internal

// The two libraries number their types differently, which the built-in comparison would ignore.
inline bool operator==(DataType a, tensorflow::DataType b) {
  StatusOr<DataType> ours = Convert<DataType>(b);
  return ours.ok() && *ours == a;
}
inline bool operator==(tensorflow::DataType a, DataType b) { return b == a; }
inline bool operator!=(DataType a, tensorflow::DataType b) { return !(a == b); }
inline bool operator!=(tensorflow::DataType a, DataType b) { return !(b == a); }

PODLINK_COMPARE(TensorShape, tensorflow::TensorShape)
PODLINK_COMPARE(StatusCode, tensorflow::error::Code)

// A TaskIterator whose methods have TensorFlow's own types.
using TensorFlowTaskIterator = TaskIteratorOf<tensorflow::Tensor, absl::Status,
                                              absl::StatusOr<std::vector<tensorflow::Tensor>>>;

}  // namespace podlink

#endif
