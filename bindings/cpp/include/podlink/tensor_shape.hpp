// A tensor's sizes, with the common members of tensorflow::TensorShape.
#ifndef PODLINK_TENSOR_SHAPE_HPP
#define PODLINK_TENSOR_SHAPE_HPP

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "podlink/handle.hpp"

namespace podlink {

class TensorShape {
 public:
  TensorShape() = default;
  TensorShape(std::initializer_list<int64_t> sizes) : sizes_(sizes) {}
  explicit TensorShape(std::vector<int64_t> sizes) : sizes_(std::move(sizes)) {}
  // Any other list, such as an absl::Span.
  template <typename List,
            typename = std::enable_if_t<std::is_integral_v<typename List::value_type>>,
            typename = typename List::const_iterator>
  explicit TensorShape(const List &sizes) : sizes_(sizes.begin(), sizes.end()) {}

  // With podlink/tensorflow.hpp, these convert tensorflow::TensorShape.
  template <typename Theirs, typename = internal::IfIn<TensorShape, Theirs>>
  TensorShape(const Theirs &other)
      : TensorShape(internal::Bridge<TensorShape, Theirs>::In(other)) {}
  template <typename Theirs, typename = internal::IfOut<TensorShape, Theirs>>
  operator Theirs() const {
    return internal::ValueOrRaise(internal::Bridge<TensorShape, Theirs>::Out(*this));
  }

  int dims() const { return static_cast<int>(sizes_.size()); }
  int64_t dim_size(int axis) const { return sizes_.at(static_cast<size_t>(axis)); }
  const std::vector<int64_t> &dim_sizes() const & { return sizes_; }
  // By value, so that a loop over tensor.shape().dim_sizes() is safe.
  std::vector<int64_t> dim_sizes() && { return std::move(sizes_); }
  int64_t num_elements() const {
    uint64_t count = 1;
    for (int64_t size : sizes_) count *= static_cast<uint64_t>(size);
    return static_cast<int64_t>(count);
  }
  bool IsSameSize(const TensorShape &other) const { return *this == other; }

  void set_dim(int axis, int64_t size) { *At(axis, dims()) = size; }
  void AddDim(int64_t size) { sizes_.push_back(size); }
  void InsertDim(int axis, int64_t size) { sizes_.insert(At(axis, dims() + 1), size); }
  void RemoveDim(int axis) { sizes_.erase(At(axis, dims())); }
  void AppendShape(TensorShape other) {
    sizes_.insert(sizes_.end(), other.sizes_.begin(), other.sizes_.end());
  }
  void Clear() { sizes_.clear(); }

  // Such as "[2,3]".
  std::string DebugString() const {
    std::string text;
    for (int64_t size : sizes_) text += (text.empty() ? "" : ",") + std::to_string(size);
    return "[" + text + "]";
  }

  friend bool operator==(const TensorShape &a, const TensorShape &b) {
    return a.sizes_ == b.sizes_;
  }
  friend bool operator!=(const TensorShape &a, const TensorShape &b) { return !(a == b); }
  // A template, so that a program's own operator wins.
  template <typename Char>
  friend std::basic_ostream<Char> &operator<<(std::basic_ostream<Char> &out,
                                              const TensorShape &shape) {
    return out << shape.DebugString();
  }

 private:
  std::vector<int64_t>::iterator At(int axis, int limit) {
    if (axis < 0 || axis >= limit)
      internal::Raise(errors::InvalidArgument("the shape ", *this, " has no axis ", axis));
    return sizes_.begin() + axis;
  }

  std::vector<int64_t> sizes_;
};

struct TensorShapeUtils {
  static bool IsScalar(const TensorShape &shape) { return shape.dims() == 0; }
  static bool IsVector(const TensorShape &shape) { return shape.dims() == 1; }
  static bool IsMatrix(const TensorShape &shape) { return shape.dims() == 2; }
  static bool IsVectorOrHigher(const TensorShape &shape) { return shape.dims() >= 1; }
  static bool IsMatrixOrHigher(const TensorShape &shape) { return shape.dims() >= 2; }
};

}  // namespace podlink

#endif
