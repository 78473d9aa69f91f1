// A tensor in the library's memory, with the common members of tensorflow::Tensor.
#ifndef PODLINK_TENSOR_HPP
#define PODLINK_TENSOR_HPP

#include <algorithm>
#include <complex>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <type_traits>
#include <vector>

#include "podlink/handle.hpp"
#include "podlink/tensor.h"

namespace podlink {

// A PodlinkDType as one number, so every type has a value whether or not it has a name.
enum DataType : uint16_t {
  DT_INVALID = 0,
  DT_BOOL = PODLINK_BOOL << 8 | 8,
  DT_INT8 = PODLINK_INT << 8 | 8,
  DT_INT16 = PODLINK_INT << 8 | 16,
  DT_INT32 = PODLINK_INT << 8 | 32,
  DT_INT64 = PODLINK_INT << 8 | 64,
  DT_UINT8 = PODLINK_UINT << 8 | 8,
  DT_UINT16 = PODLINK_UINT << 8 | 16,
  DT_UINT32 = PODLINK_UINT << 8 | 32,
  DT_UINT64 = PODLINK_UINT << 8 | 64,
  DT_HALF = PODLINK_FLOAT << 8 | 16,
  DT_FLOAT = PODLINK_FLOAT << 8 | 32,
  DT_DOUBLE = PODLINK_FLOAT << 8 | 64,
  DT_BFLOAT16 = PODLINK_BFLOAT << 8 | 16,
  DT_COMPLEX64 = PODLINK_COMPLEX << 8 | 64,
  DT_COMPLEX128 = PODLINK_COMPLEX << 8 | 128,
  DT_FLOAT8_E4M3FN = PODLINK_FLOAT8_E4M3FN << 8 | 8,
  DT_FLOAT8_E5M2 = PODLINK_FLOAT8_E5M2 << 8 | 8,
};

constexpr DataType ToDataType(PodlinkDType dtype) {
  return static_cast<DataType>(dtype.kind << 8 | dtype.bits);
}

constexpr PodlinkDType ToDType(DataType type) {
  return {static_cast<uint8_t>(type >> 8), static_cast<uint8_t>(type)};
}

// The DataType of a C++ type, or DT_INVALID.
template <typename T>
constexpr DataType DataTypeOf() {
  if constexpr (std::is_same_v<T, bool>) return DT_BOOL;
  if constexpr (std::is_same_v<T, float>) return DT_FLOAT;
  if constexpr (std::is_same_v<T, double>) return DT_DOUBLE;
  if constexpr (std::is_same_v<T, std::complex<float>>) return DT_COMPLEX64;
  if constexpr (std::is_same_v<T, std::complex<double>>) return DT_COMPLEX128;
  if constexpr (std::is_integral_v<T>)
    return ToDataType({std::is_signed_v<T> ? PODLINK_INT : PODLINK_UINT, 8 * sizeof(T)});
  return DT_INVALID;
}

class TensorShape {
 public:
  TensorShape() = default;
  TensorShape(std::initializer_list<int64_t> sizes) : sizes_(sizes) {}
  explicit TensorShape(std::vector<int64_t> sizes) : sizes_(std::move(sizes)) {}

  int dims() const { return static_cast<int>(sizes_.size()); }
  int64_t dim_size(int axis) const { return sizes_.at(static_cast<size_t>(axis)); }
  const std::vector<int64_t> &dim_sizes() const { return sizes_; }
  int64_t num_elements() const {
    uint64_t count = 1;
    for (int64_t size : sizes_) count *= static_cast<uint64_t>(size);
    return static_cast<int64_t>(count);
  }

  friend bool operator==(const TensorShape &a, const TensorShape &b) {
    return a.sizes_ == b.sizes_;
  }
  friend bool operator!=(const TensorShape &a, const TensorShape &b) { return !(a == b); }

 private:
  std::vector<int64_t> sizes_;
};

// A tensor's items in a row. It owns nothing.
template <typename T>
class Items {
 public:
  Items(T *data, size_t size) : data_(data), size_(size) {}
  T *data() const { return data_; }
  size_t size() const { return size_; }
  T *begin() const { return data_; }
  T *end() const { return data_ + size_; }
  T &operator()(size_t i = 0) const { return data_[i]; }
  T &operator[](size_t i) const { return data_[i]; }

 private:
  T *data_;
  size_t size_;
};

// Copies share the memory, which lives until the last of them and the library are done with it.
class Tensor {
 public:
  // No tensor at all.
  Tensor() = default;
  // Arbitrary contents. Where Allocate would fail, the tensor is not IsInitialized().
  Tensor(DataType type, const TensorShape &shape) {
    if (StatusOr<Tensor> made = Allocate(type, shape); made.ok()) *this = *std::move(made);
  }
  template <typename T, typename = std::enable_if_t<DataTypeOf<T>() != DT_INVALID>>
  explicit Tensor(T value) : Tensor(DataTypeOf<T>(), {}) {
    if (IsInitialized()) scalar<T>()() = value;
  }
  // A view from the library, whose memory and shape `owner` keeps alive.
  Tensor(const PodlinkTensor &view, std::shared_ptr<const Handle> owner)
      : view_(view), owner_(std::move(owner)) {}

  Tensor(const Tensor &) = default;
  Tensor &operator=(const Tensor &) = default;
  Tensor(Tensor &&other) noexcept
      : view_(std::exchange(other.view_, {})), owner_(std::move(other.owner_)) {}
  Tensor &operator=(Tensor &&other) noexcept {
    view_ = std::exchange(other.view_, {});
    owner_ = std::exchange(other.owner_, nullptr);
    return *this;
  }

  static StatusOr<Tensor> Allocate(DataType type, const TensorShape &shape) {
    return Receive(PodlinkTensorAllocate, ToDType(type), shape.dim_sizes().data(), shape.dims());
  }
  // Shares, borrows or copies any memory, by the rules of podlink/tensor.h.
  static StatusOr<Tensor> Hold(const PodlinkTensor &view) {
    return Receive(PodlinkTensorHold, &view);
  }
  static StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned *managed) {
    return Receive(PodlinkTensorFromDLPack, managed);
  }
  StatusOr<DLManagedTensorVersioned *> ToDLPack() const {
    DLManagedTensorVersioned *managed = nullptr;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkTensorToDLPack, &view_, &managed));
    return managed;
  }

  bool IsInitialized() const { return owner_ != nullptr; }
  // True for one from DLPack with the read-only flag. Read it, but do not write to it.
  bool IsReadOnly() const {
    bool read_only = false;
    PodlinkTensorIsReadOnly(&view_, &read_only, nullptr);
    return read_only;
  }
  DataType dtype() const { return ToDataType(view_.dtype); }
  TensorShape shape() const {
    return TensorShape(std::vector<int64_t>(view_.shape, view_.shape + view_.rank));
  }
  int dims() const { return view_.rank; }
  int64_t dim_size(int axis) const { return shape().dim_size(axis); }
  int64_t NumElements() const {
    return IsInitialized() ? static_cast<int64_t>(TotalBytes() / (view_.dtype.bits / 8U)) : 0;
  }
  size_t TotalBytes() const { return view_.data_bytes; }
  void *data() const { return view_.data; }
  std::string_view tensor_data() const { return {static_cast<const char *>(data()), TotalBytes()}; }
  bool SharesBufferWith(const Tensor &other) const { return data() && data() == other.data(); }
  // For the C interface. It is valid as long as the tensor is.
  const PodlinkTensor &view() const { return view_; }

  // These are empty unless T is the tensor's type.
  template <typename T>
  Items<T> flat() {
    return items<T>();
  }
  template <typename T>
  Items<const T> flat() const {
    return items<const T>();
  }
  template <typename T>
  Items<T> vec() {
    return flat<T>();
  }
  template <typename T>
  Items<const T> vec() const {
    return flat<T>();
  }
  template <typename T>
  Items<T> scalar() {
    return flat<T>();
  }
  template <typename T>
  Items<const T> scalar() const {
    return flat<T>();
  }

 private:
  template <typename Function, typename... Arguments>
  static StatusOr<Tensor> Receive(Function function, Arguments... arguments) {
    PodlinkTensor view{};
    PODLINK_RETURN_IF_ERROR(internal::Call(function, arguments..., &view));
    return Tensor(view, std::make_shared<const Handle>(Handle(view.owner)));
  }

  template <typename T>
  Items<T> items() const {
    if (DataTypeOf<std::remove_const_t<T>>() != dtype()) return {nullptr, 0};
    return {static_cast<T *>(data()), TotalBytes() / sizeof(T)};
  }

  PodlinkTensor view_{};
  std::shared_ptr<const Handle> owner_;
};

namespace internal {

// Gives tensors with a common owner one each, so that keeping one does not keep the others.
inline void SplitOwner(std::vector<Tensor> &tensors) {
  constexpr size_t kTogetherBytes = 4 << 10;  // not worth an owner each
  size_t bytes = 0;
  for (const Tensor &tensor : tensors) bytes += tensor.TotalBytes();
  if (tensors.size() < 2 || bytes <= kTogetherBytes) return;
  for (Tensor &tensor : tensors) {
    if (StatusOr<Tensor> held = Tensor::Hold(tensor.view()); held.ok()) tensor = *std::move(held);
  }
}

// The tensors of a batch from the library, whose owner this takes over.
inline std::vector<Tensor> TakeBatch(const PodlinkBatch &batch) {
  auto owner = std::make_shared<const Handle>(Handle(batch.owner));
  std::vector<Tensor> tensors;
  tensors.reserve(batch.count);
  for (size_t i = 0; i < batch.count; i++) tensors.emplace_back(batch.tensors[i], owner);
  SplitOwner(tensors);
  return tensors;
}

// Describes tensors as a batch, which is valid as long as the arguments are.
inline PodlinkBatch DescribeBatch(const std::vector<Tensor> &tensors,
                                  std::vector<PodlinkTensor> &room,
                                  std::string_view structure = {}) {
  room.clear();
  for (const Tensor &tensor : tensors) room.push_back(tensor.view());
  PodlinkBatch batch{};
  batch.tensors = room.data();
  batch.count = room.size();
  batch.structure = structure.data();
  batch.structure_bytes = structure.size();
  return batch;
}

}  // namespace internal
}  // namespace podlink

#endif
