// A tensor in the library's memory, with the common members of tensorflow::Tensor.
#ifndef PODLINK_TENSOR_HPP
#define PODLINK_TENSOR_HPP

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <ostream>
#include <string_view>
#include <type_traits>
#include <vector>

#include "podlink/tensor_items.hpp"
#include "podlink/tensor_shape.hpp"
#include "podlink/tensor_strings.hpp"
#include "podlink/tensor_text.hpp"

namespace podlink {

class Tensor;
// The master's messages hold tensors as they are.
using TensorProto = Tensor;

// Copies share the memory, which lives until the last of them and the library are done with it.
// Strings are the exception: the library takes and gives copies of them.
//
// A misuse that TensorFlow would abort on throws std::invalid_argument. Without exceptions it
// prints that message and aborts.
class Tensor {
 public:
  // No tensor at all.
  Tensor() = default;
  // Arbitrary numbers, or empty strings. Where Allocate would fail, it is not IsInitialized().
  Tensor(DataType type, const TensorShape &shape) {
    if (StatusOr<Tensor> made = Allocate(type, shape); made.ok()) *this = *std::move(made);
  }
  // An empty vector. It is a template so that Tensor({}) means no tensor.
  template <typename Type, std::enable_if_t<std::is_same_v<Type, DataType>, int> = 0>
  explicit Tensor(Type type) : Tensor(type, {0}) {}
  template <typename T, typename = std::enable_if_t<DataTypeOf<T>() != DT_INVALID>>
  explicit Tensor(T value) : Tensor(DataTypeOf<T>(), {}) {
    if (IsInitialized()) scalar<T>()() = std::move(value);
  }
  // Any other text, such as a literal or TensorFlow's tstring.
  template <typename Text, std::enable_if_t<std::is_convertible_v<const Text &, std::string_view> &&
                                                !std::is_same_v<Text, tstring>,
                                            int> = 0>
  explicit Tensor(const Text &text) : Tensor(tstring(std::string_view(text))) {}
  // A view from the library, whose memory and shape `owner` keeps alive.
  Tensor(const PodlinkTensor &view, std::shared_ptr<const Handle> owner)
      : view_(view), owner_(std::move(owner)) {
    if (dtype() == DT_STRING) *this = OrFailed(Of(internal::Strings::Unpack(view)));
  }

  // With podlink/tensorflow.hpp or podlink/torch.hpp, these convert that framework's tensors. One
  // that podlink cannot take has a status(). The other way, a failure is a misuse; see Convert.
  template <typename Theirs, internal::IfIn<Tensor, Theirs> * = nullptr>
  Tensor(const Theirs &other) : Tensor(OrFailed(internal::Bridge<Tensor, Theirs>::In(other))) {}
  template <typename Theirs, typename = internal::IfOut<Tensor, Theirs>>
  operator Theirs() const {
    return internal::ValueOrRaise(internal::Bridge<Tensor, Theirs>::Out(*this));
  }

  Tensor(const Tensor &) = default;
  Tensor &operator=(const Tensor &) = default;
  Tensor(Tensor &&other) noexcept
      : view_(std::exchange(other.view_, {})),
        owner_(std::move(other.owner_)),
        failure_(std::exchange(other.failure_, nullptr)),
        is_converted_copy_(std::exchange(other.is_converted_copy_, false)) {}
  Tensor &operator=(Tensor &&other) noexcept {
    view_ = std::exchange(other.view_, {});
    failure_ = std::exchange(other.failure_, nullptr);
    is_converted_copy_ = std::exchange(other.is_converted_copy_, false);
    owner_ = std::exchange(other.owner_, nullptr);
    return *this;
  }

  static StatusOr<Tensor> Allocate(DataType type, const TensorShape &shape) {
    if (type == DT_STRING) return Of(internal::Strings::Allocate(shape));
    return Receive(PodlinkTensorAllocate, ToDType(type), shape.dim_sizes().data(), shape.dims());
  }
  static Status BuildTensor(DataType type, const TensorShape &shape, Tensor *out) {
    PODLINK_ASSIGN_OR_RETURN(*out, Allocate(type, shape));
    return {};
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
    PODLINK_ASSIGN_OR_RETURN(const PodlinkTensor *view, Describe());
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkTensorToDLPack, view, &managed));
    return managed;
  }

  bool IsInitialized() const { return owner_ && !failure_; }
  // Why a conversion or a copy left it uninitialized. Calls that are given the tensor report that.
  Status status() const { return failure_ ? *failure_ : Status(); }
  // True for one from DLPack with the read-only flag. Read it, but do not write to it.
  bool IsReadOnly() const {
    bool read_only = false;
    PodlinkTensorIsReadOnly(&view_, &read_only, nullptr);
    return read_only;
  }
  // True if it comes from a framework's tensor whose numbers it could not share.
  bool IsConvertedCopy() const { return is_converted_copy_; }
  // To 64 bytes, as Eigen wants. podlink's own accessors do not need that.
  bool IsAligned() const { return strings() || reinterpret_cast<uintptr_t>(view_.data) % 64 == 0; }

  DataType dtype() const { return ToDataType(view_.dtype); }
  TensorShape shape() const {
    return TensorShape(std::vector<int64_t>(view_.shape, view_.shape + view_.rank));
  }
  int dims() const { return view_.rank; }
  int64_t dim_size(int axis) const { return shape().dim_size(axis); }
  int64_t NumElements() const {
    return IsInitialized() ? static_cast<int64_t>(view_.data_bytes / ItemBytes()) : 0;
  }
  bool IsSameSize(const Tensor &other) const { return shape() == other.shape(); }
  // A string counts as its length and 8.
  size_t TotalBytes() const { return strings() ? strings()->PackedBytes() : view_.data_bytes; }
  size_t AllocatedBytes() const { return TotalBytes(); }
  // Whether the two have any item in common.
  bool SharesBufferWith(const Tensor &other) const {
    auto start = reinterpret_cast<uintptr_t>(view_.data);
    auto other_start = reinterpret_cast<uintptr_t>(other.view_.data);
    return std::max(start, other_start) <
           std::min(start + view_.data_bytes, other_start + other.view_.data_bytes);
  }

  void *data() const {
    if (strings())
      internal::Raise(
          errors::InvalidArgument("a string tensor has no data(); use flat<tstring>()"));
    return view_.data;
  }
  std::string_view tensor_data() const {
    const PodlinkTensor &bytes = view();
    return {static_cast<const char *>(bytes.data), bytes.data_bytes};
  }
  // For the C interface. It is valid as long as the tensor is, or until one of its strings changes.
  const PodlinkTensor &view() const {
    return strings() ? *internal::ValueOrRaise(strings()->Pack()) : view_;
  }
  // view() that reports a failure to pack strings, and the tensor's own status().
  StatusOr<const PodlinkTensor *> Describe() const {
    if (failure_) return *failure_;
    if (strings()) return strings()->Pack();
    return &view_;
  }

  // These three share the memory. Slice and SubSlice cut along the first axis.
  Tensor Slice(int64_t start, int64_t limit) const {
    TensorShape rows = CheckRows(start, limit);
    rows.set_dim(0, limit - start);
    return Part(start * RowItems(), rows);
  }
  Tensor SubSlice(int64_t index) const {
    TensorShape row = CheckRows(index, std::min(index, INT64_MAX - 1) + 1);
    row.RemoveDim(0);
    return Part(index * RowItems(), row);
  }
  // Returns false, and changes nothing, unless `shape` has as many items as `other`.
  [[nodiscard]] bool CopyFrom(const Tensor &other, const TensorShape &shape) {
    if (!other.Fits(shape)) return false;
    *this = other.Part(0, shape);
    return true;
  }

  // These copy the items, as encoding and decoding would.
  void AsProtoField(TensorProto *proto) const { *proto = Clone(); }
  void AsProtoTensorContent(TensorProto *proto) const { *proto = Clone(); }
  [[nodiscard]] bool FromProto(const TensorProto &proto) {
    Tensor copy = proto.Clone();
    if (!copy.IsInitialized()) return false;
    *this = std::move(copy);
    return true;
  }
  // A copy with memory of its own.
  Tensor Clone() const {
    if (!IsInitialized()) return *this;
    Tensor copy = OrFailed(Allocate(dtype(), shape()));
    if (copy.strings()) {
      std::copy_n(strings()->items(), strings()->count(), copy.strings()->items());
    } else if (copy.view_.data) {
      std::memcpy(copy.view_.data, view_.data, view_.data_bytes);
    }
    return copy;
  }

  // All the items, or with a `max_entries` that is not negative the first ones.
  std::string SummarizeValue(int64_t max_entries) const {
    if (!IsInitialized()) return failure_ ? failure_->ToString() : "";
    int64_t shown = max_entries < 0 ? NumElements() : std::min(max_entries, NumElements());
    return internal::Summary(dtype(), view_.data, shape(), shown);
  }
  std::string DebugString(int num_values = 3) const {
    return "Tensor<type: " + DataTypeString(dtype()) + " shape: " + shape().DebugString() +
           " values: " + SummarizeValue(num_values) + ">";
  }
  // A template, so that a program's own operator wins.
  template <typename Char>
  friend std::basic_ostream<Char> &operator<<(std::basic_ostream<Char> &out, const Tensor &tensor) {
    return out << tensor.DebugString();
  }

  // Whatever the rank, these give all the items. They are empty unless T is the tensor's type, and
  // to reach for an item then is a misuse.
  template <typename T>
  Items<T> flat() {
    return Flat<T>();
  }
  template <typename T>
  Items<const T> flat() const {
    return Flat<const T>();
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

  // With these, another type, rank or number of items is a misuse.
  template <typename T>
  Items<T> unaligned_flat() {
    return Folded<T, 1>(0);
  }
  template <typename T>
  Items<const T> unaligned_flat() const {
    return Folded<const T, 1>(0);
  }
  template <typename T>
  Items<T, 2> matrix() {
    return tensor<T, 2>();
  }
  template <typename T>
  Items<const T, 2> matrix() const {
    return tensor<T, 2>();
  }
  template <typename T, size_t Rank>
  Items<T, Rank> tensor() {
    return Shaped<T, Rank>(shape());
  }
  template <typename T, size_t Rank>
  Items<const T, Rank> tensor() const {
    return Shaped<const T, Rank>(shape());
  }
  template <typename T, size_t Rank>
  Items<T, Rank> shaped(const std::vector<int64_t> &sizes) {
    return Shaped<T, Rank>(TensorShape(sizes));
  }
  template <typename T, size_t Rank>
  Items<const T, Rank> shaped(const std::vector<int64_t> &sizes) const {
    return Shaped<const T, Rank>(TensorShape(sizes));
  }
  // Keeps the last axes, and joins the others.
  template <typename T, size_t Rank = 2>
  Items<T, Rank> flat_inner_dims() {
    return Folded<T, Rank>(dims() - int{Rank});
  }
  template <typename T, size_t Rank = 2>
  Items<const T, Rank> flat_inner_dims() const {
    return Folded<const T, Rank>(dims() - int{Rank});
  }
  // Keeps the first axes, and joins the others.
  template <typename T, size_t Rank = 2>
  Items<T, Rank> flat_outer_dims() {
    return Folded<T, Rank>(0);
  }
  template <typename T, size_t Rank = 2>
  Items<const T, Rank> flat_outer_dims() const {
    return Folded<const T, Rank>(0);
  }

 private:
  template <typename, typename>
  friend struct internal::Bridge;

  template <typename Function, typename... Arguments>
  static StatusOr<Tensor> Receive(Function function, Arguments... arguments) {
    PodlinkTensor view{};
    PODLINK_RETURN_IF_ERROR(internal::Call(function, arguments..., &view));
    Tensor tensor(view, std::make_shared<const Handle>(Handle(view.owner)));
    if (tensor.failure_) return *tensor.failure_;
    return tensor;
  }

  static StatusOr<Tensor> Of(StatusOr<std::shared_ptr<internal::Strings>> made) {
    PODLINK_ASSIGN_OR_RETURN(auto strings, std::move(made));
    Tensor tensor;
    tensor.view_.data = strings->items();
    tensor.view_.data_bytes = strings->count() * sizeof(tstring);
    tensor.view_.shape = strings->shape().dim_sizes().data();
    tensor.view_.rank = strings->shape().dims();
    tensor.view_.dtype = ToDType(DT_STRING);
    tensor.owner_ = std::move(strings);
    return tensor;
  }

  static Tensor OrFailed(StatusOr<Tensor> made) {
    if (made.ok()) return *std::move(made);
    Tensor failed;
    failed.owner_ = std::make_shared<const Status>(made.status());
    failed.failure_ = static_cast<const Status *>(failed.owner_.get());
    return failed;
  }

  const internal::Strings *strings() const {
    return dtype() == DT_STRING ? static_cast<const internal::Strings *>(owner_.get()) : nullptr;
  }
  size_t ItemBytes() const { return strings() ? sizeof(tstring) : view_.dtype.bits / 8U; }
  int64_t RowItems() const { return NumElements() / std::max<int64_t>(view_.shape[0], 1); }

  bool Fits(const TensorShape &shape) const {
    int64_t count = 1;
    for (int64_t size : shape.dim_sizes())
      if (size < 0 || __builtin_mul_overflow(count, size, &count)) return false;
    return IsInitialized() && count == NumElements();
  }

  TensorShape CheckRows(int64_t start, int64_t limit) const {
    if (failure_) internal::Raise(*failure_);
    if (dims() == 0 || start < 0 || start > limit || limit > view_.shape[0])
      internal::Raise(errors::InvalidArgument("a tensor of shape ", shape(), " has no rows from ",
                                              start, " up to ", limit));
    return shape();
  }

  Tensor Part(int64_t first_item, const TensorShape &shape) const {
    auto first = static_cast<size_t>(first_item);
    if (strings()) return OrFailed(Of(strings()->Part(first, shape)));
    PodlinkTensor part = view_;
    part.data = static_cast<char *>(view_.data) + first * ItemBytes();
    part.data_bytes = static_cast<size_t>(shape.num_elements()) * ItemBytes();
    part.shape = shape.dim_sizes().data();
    part.rank = shape.dims();
    Tensor held = OrFailed(Hold(part));
    held.is_converted_copy_ = is_converted_copy_;
    return held;
  }

  template <typename T>
  Items<T> Flat() const {
    if (DataTypeOf<std::remove_const_t<T>>() == dtype() && dtype() != DT_INVALID)
      return {static_cast<T *>(view_.data), view_.data_bytes / sizeof(T)};
    if (failure_) internal::Raise(*failure_);
    // This is another library's string, not a test of the type. A loop over no items would hide it.
    if (strings() && DataTypeOf<std::remove_const_t<T>>() == DT_INVALID)
      internal::Raise(errors::InvalidArgument("a string tensor's items are podlink::tstring"));
    return Items<T>(dtype());
  }

  template <typename T, size_t Rank>
  Items<T, Rank> Shaped(const TensorShape &wanted) const {
    Items<T> all = Flat<T>();
    all.CheckType();
    if (wanted.dims() != int{Rank} || !Fits(wanted))
      internal::Raise(errors::InvalidArgument("view a tensor of shape ", shape(), " as ", wanted,
                                              " with ", Rank, " axes: the two do not agree"));
    typename Items<T, Rank>::Dimensions sizes{};
    std::copy_n(wanted.dim_sizes().begin(), Rank, sizes.begin());
    return {all.begin(), all.size(), sizes};
  }

  // Axis `first` becomes axis 0. Those that fall outside the result join its outermost ones.
  template <typename T, size_t Rank>
  Items<T, Rank> Folded(int first) const {
    static_assert(Rank > 0);
    std::vector<int64_t> sizes(Rank, 1);
    for (int axis = 0; axis < dims(); axis++)
      sizes[static_cast<size_t>(std::clamp(axis - first, 0, int{Rank} - 1))] *= view_.shape[axis];
    return Shaped<T, Rank>(TensorShape(std::move(sizes)));
  }

  PodlinkTensor view_{};               // for strings, its data is their array
  std::shared_ptr<const void> owner_;  // a Handle, the Strings, or *failure_
  const Status *failure_ = nullptr;
  bool is_converted_copy_ = false;
};

namespace tensor {

inline Tensor DeepCopy(const Tensor &other) { return other.Clone(); }

// Copies into `output`, which has the same type and number of items.
inline void DeepCopy(const Tensor &input, Tensor *output) {
  if (input.dtype() != output->dtype() || input.NumElements() != output->NumElements())
    internal::Raise(errors::InvalidArgument("copy ", input.DebugString(0), " into ",
                                            output->DebugString(0), ": the two do not agree"));
  if (input.dtype() == DT_STRING) {
    output->flat<tstring>() = input.flat<tstring>();
  } else if (input.NumElements() > 0) {
    std::memmove(output->data(), input.data(), input.TotalBytes());
  }
}

}  // namespace tensor

namespace internal {

// Gives tensors with a common owner one each, so that keeping one does not keep the others.
inline void SplitOwner(std::vector<Tensor> &tensors) {
  constexpr size_t kTogetherBytes = 4 << 10;  // not worth an owner each
  if (tensors.size() < 2) return;
  size_t bytes = 0;
  for (const Tensor &tensor : tensors) bytes += tensor.TotalBytes();
  if (bytes <= kTogetherBytes) return;
  for (Tensor &tensor : tensors) {
    if (tensor.dtype() == DT_STRING) continue;  // a copy already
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
inline StatusOr<PodlinkBatch> DescribeBatch(const std::vector<Tensor> &tensors,
                                            std::vector<PodlinkTensor> &room,
                                            std::string_view structure = {}) {
  room.clear();
  for (const Tensor &tensor : tensors) {
    if (tensor.IsInitialized() && tensor.dtype() != DT_STRING) {  // spares a Status for each
      room.push_back(tensor.view());
      continue;
    }
    PODLINK_ASSIGN_OR_RETURN(const PodlinkTensor *view, tensor.Describe());
    room.push_back(*view);
  }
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
