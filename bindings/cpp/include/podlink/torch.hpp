// Optional: converts at::Tensor to podlink's and back, implicitly or with Convert. It needs
// PyTorch's headers, the C++ standard that they ask for, libc10 and libtorch_cpu.
//
// The two tensors share their memory, which lives as long as either. As after numpy(), PyTorch's
// storage can then not be resized. These are copied instead: from PyTorch what is not contiguous or
// has a conjugate or negative bit, to PyTorch what is read-only, and both ways what is not aligned.
#ifndef PODLINK_TORCH_HPP
#define PODLINK_TORCH_HPP

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstdint>
#include <utility>

#include "podlink/convert.hpp"
#include "podlink/task_iterator.hpp"

namespace podlink {
namespace internal {

template <>
struct Bridge<DataType, at::ScalarType> {
  static StatusOr<DataType> In(at::ScalarType type) {
    for (auto [ours, theirs] : kShared)
      if (theirs == type) return ours;
    return errors::InvalidArgument("podlink has no type for PyTorch's ", type);
  }
  static StatusOr<at::ScalarType> Out(DataType type) {
    for (auto [ours, theirs] : kShared)
      if (ours == type) return theirs;
    return errors::InvalidArgument("PyTorch has no type for ", DataTypeString(type));
  }

  static constexpr std::pair<DataType, at::ScalarType> kShared[] = {
      {DT_BOOL, at::kBool},
      {DT_INT8, at::kChar},
      {DT_INT16, at::kShort},
      {DT_INT32, at::kInt},
      {DT_INT64, at::kLong},
      {DT_UINT8, at::kByte},
      {DT_UINT16, at::kUInt16},
      {DT_UINT32, at::kUInt32},
      {DT_UINT64, at::kUInt64},
      {DT_HALF, at::kHalf},
      {DT_BFLOAT16, at::kBFloat16},
      {DT_FLOAT, at::kFloat},
      {DT_DOUBLE, at::kDouble},
      {ToDataType({PODLINK_COMPLEX, 32}), at::kComplexHalf},
      {DT_COMPLEX64, at::kComplexFloat},
      {DT_COMPLEX128, at::kComplexDouble},
      {DT_FLOAT8_E4M3FN, at::kFloat8_e4m3fn},
      {DT_FLOAT8_E4M3FNUZ, at::kFloat8_e4m3fnuz},
      {DT_FLOAT8_E5M2, at::kFloat8_e5m2},
      {DT_FLOAT8_E5M2FNUZ, at::kFloat8_e5m2fnuz},
      {DT_FLOAT8_E8M0FNU, at::kFloat8_e8m0fnu},
  };
};

template <>
struct Bridge<Tensor, at::Tensor> {
  static StatusOr<Tensor> In(const at::Tensor &tensor) {
    if (!tensor.defined()) return Tensor();
    if (!tensor.is_cpu())
      return errors::InvalidArgument("PyTorch's tensor is on the device ", tensor.device(),
                                     "; copy it to host memory first");
    if (tensor.layout() != at::kStrided || tensor.is_nested())
      return errors::InvalidArgument("PyTorch's tensor is not dense; pass its dense form");
    PODLINK_ASSIGN_OR_RETURN(DataType type, Convert<DataType>(tensor.scalar_type()));
    try {
      return Lend(tensor, type);
    } catch (const c10::Error &error) {  // such as from a tensor that stands for another
      return errors::InvalidArgument("read PyTorch's tensor: ", error.what_without_backtrace());
    }
  }

  static StatusOr<at::Tensor> Out(Tensor tensor) {
    PODLINK_RETURN_IF_ERROR(tensor.status());
    if (!tensor.IsInitialized()) return at::Tensor();
    PODLINK_ASSIGN_OR_RETURN(auto type, Convert<at::ScalarType>(tensor.dtype()));
    const TensorShape shape = tensor.shape();
    if (tensor.NumElements() == 0) return at::empty(shape.dim_sizes(), type);
    if (tensor.IsReadOnly() || !IsAligned(tensor)) tensor = tensor.Clone();
    PODLINK_RETURN_IF_ERROR(tensor.status());
    return at::from_blob(tensor.data(), shape.dim_sizes(), [tensor](void *) {}, type);
  }

 private:
  static bool IsAligned(const Tensor &tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data()) % DataTypeSize(tensor.dtype()) == 0;
  }

  static StatusOr<Tensor> Lend(const at::Tensor &tensor, DataType type) {
    const TensorShape shape(tensor.sizes());
    if (tensor.numel() == 0) return Tensor::Allocate(type, shape);
    at::Tensor dense = tensor.detach();
    if (dense._is_zerotensor()) dense = dense.clone();
    PODLINK_RETURN_IF_ERROR(CheckStorage(dense));
    dense = dense.resolve_conj().resolve_neg().contiguous();
    void *data = dense.data_ptr();
    dense.storage().unsafeGetStorageImpl()->set_resizable(false);  // that would move the memory
    auto release = [](void *context) { delete static_cast<c10::Storage *>(context); };
    PODLINK_ASSIGN_OR_RETURN(
        Tensor lent, Tensor::Hold({data, dense.nbytes(), shape.dim_sizes().data(), shape.dims(),
                                   ToDType(type), 0, release, new c10::Storage(dense.storage())}));
    if (!IsAligned(lent)) lent = lent.Clone();
    PODLINK_RETURN_IF_ERROR(lent.status());
    lent.is_converted_copy_ = tensor._is_zerotensor() || lent.data() != tensor.const_data_ptr();
    return lent;
  }

  // A storage can be shrunk or freed under its tensors.
  static Status CheckStorage(const at::Tensor &tensor) {
    int64_t last = tensor.storage_offset();
    for (int64_t axis = 0; axis < tensor.dim(); axis++)
      last += (tensor.size(axis) - 1) * tensor.stride(axis);
    size_t needed = static_cast<size_t>(last + 1) * tensor.itemsize();
    size_t has = tensor.storage().data() ? tensor.storage().nbytes() : 0;
    if (needed <= has) return {};
    return errors::InvalidArgument("PyTorch's tensor needs ", needed,
                                   " bytes, but its storage has ", has);
  }
};

}  // namespace internal

// A TaskIterator whose elements are PyTorch's tensors.
using TorchTaskIterator = TaskIteratorOf<at::Tensor>;

}  // namespace podlink

#endif
