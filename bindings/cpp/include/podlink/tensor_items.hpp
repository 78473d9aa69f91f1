// What a tensor's typed accessors give, in place of Eigen's maps.
#ifndef PODLINK_TENSOR_ITEMS_HPP
#define PODLINK_TENSOR_ITEMS_HPP

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <functional>
#include <initializer_list>
#include <type_traits>

#include "podlink/data_type.hpp"
#include "podlink/handle.hpp"

namespace podlink {
namespace internal {

inline Status WrongType(DataType asked, DataType held) {
  if (held == DT_INVALID) return errors::InvalidArgument("the tensor is not initialized");
  return errors::InvalidArgument(
      "the tensor's items are ", DataTypeString(held), ", but the accessor asks for ",
      asked == DT_INVALID ? "a type that no tensor has" : DataTypeString(asked));
}

[[noreturn, gnu::cold, gnu::noinline]] inline void RaiseNoItems(DataType asked, DataType held) {
  Raise(asked == held && held != DT_INVALID ? errors::InvalidArgument("the tensor has no items")
                                            : WrongType(asked, held));
}

// A null pointer may be a test of the type, or about to be used, so all we can do is say why.
[[gnu::cold, gnu::noinline]] inline void WarnOfNullData(DataType asked, DataType held) {
  static std::atomic<bool> warned{false};
  if (held != DT_INVALID && !warned.exchange(true))
    std::fprintf(stderr, "podlink: data() is null: %s\n", WrongType(asked, held).message().c_str());
}

template <typename T, size_t Rank>
struct NestedList {
  using type = std::initializer_list<typename NestedList<T, Rank - 1>::type>;
};
template <typename T>
struct NestedList<T, 0> {
  using type = T;
};

}  // namespace internal

// A tensor's items in row-major order. It owns nothing, and does not check indexes.
template <typename T, size_t Rank = 1>
class Items {
  using Value = std::remove_const_t<T>;

 public:
  using Dimensions = std::array<int64_t, Rank>;

  Items(T *data, size_t size) : data_(data), size_(size), sizes_{static_cast<int64_t>(size)} {
    static_assert(Rank == 1, "give a size for each axis");
  }
  Items(T *data, size_t size, const Dimensions &sizes) : data_(data), size_(size), sizes_(sizes) {}
  Items(const Items &) = default;
  Items &operator=(const Items &) & = default;

  // As with Eigen, `a.flat<T>() = b.flat<T>()` copies the items.
  void operator=(const Items<Value, Rank> &from) && { Assign(from); }
  void operator=(const Items<const Value, Rank> &from) && { Assign(from); }

  T *data() const {
    if (held_ != kType) internal::WarnOfNullData(kType, held_);
    return data_;
  }
  size_t size() const { return size_; }
  static constexpr int rank() { return Rank; }
  int64_t dimension(size_t axis) const { return sizes_.at(axis); }
  const Dimensions &dimensions() const { return sizes_; }
  T *begin() const { return data_; }
  T *end() const { return data_ + size_; }

  T &operator[](size_t i) const {
    if (!data_) internal::RaiseNoItems(kType, held_);
    return data_[i];
  }
  T &operator()(size_t i = 0) const { return (*this)[i]; }
  template <typename... Indexes, typename = std::enable_if_t<(sizeof...(Indexes) > 1)>>
  T &operator()(Indexes... indexes) const {
    static_assert(sizeof...(Indexes) == Rank, "give an index for each axis");
    size_t at = 0, axis = 0;
    ((at = at * static_cast<size_t>(sizes_[axis++]) + static_cast<size_t>(indexes)), ...);
    return (*this)[at];
  }

  const Items &setConstant(const Value &value) const {
    CheckType();
    std::fill(begin(), end(), value);
    return *this;
  }
  const Items &setZero() const { return setConstant(Value()); }
  // A list for each axis, such as {{1, 2}, {3, 4}}. Short ones leave the rest as it is.
  const Items &setValues(const typename internal::NestedList<Value, Rank>::type &values) const {
    CheckType();
    SetFrom<0>(0, values);
    return *this;
  }

 private:
  friend class Tensor;
  template <typename, size_t>
  friend class Items;
  static constexpr DataType kType = DataTypeOf<Value>();

  // None, since the tensor holds another type.
  explicit Items(DataType held) : held_(held) {}

  void CheckType() const {
    if (held_ != kType || held_ == DT_INVALID) internal::RaiseNoItems(kType, held_);
  }

  template <typename U>
  void Assign(const Items<U, Rank> &from) const {
    CheckType();
    from.CheckType();
    if (sizes_ != from.sizes_)
      internal::Raise(errors::InvalidArgument("assign ", from.size(), " items to ", size(),
                                              ": their shapes differ"));
    if (std::less<const T *>()(begin(), from.begin())) {  // slices may overlap
      std::copy(from.begin(), from.end(), begin());
    } else if (begin() != from.begin()) {
      std::copy_backward(from.begin(), from.end(), end());
    }
  }

  template <size_t Axis, typename List>
  void SetFrom(size_t at, const List &values) const {
    if constexpr (Axis == Rank) {
      data_[at] = values;
    } else {
      auto room = static_cast<size_t>(sizes_[Axis]);
      if (values.size() > room)
        internal::Raise(errors::InvalidArgument("set ", values.size(), " values along axis ", Axis,
                                                ", whose size is ", room));
      at *= room;
      for (const auto &inner : values) SetFrom<Axis + 1>(at++, inner);
    }
  }

  T *data_ = nullptr;
  size_t size_ = 0;
  Dimensions sizes_{};
  DataType held_ = kType;
};

template <typename T, int Rank = 1>
struct TTypes {
  using Tensor = Items<T, Rank>;
  using ConstTensor = Items<const T, Rank>;
  using Matrix = Items<T, 2>;
  using ConstMatrix = Items<const T, 2>;
  using Flat = Items<T>;
  using ConstFlat = Items<const T>;
  using UnalignedFlat = Flat;
  using UnalignedConstFlat = ConstFlat;
  using Vec = Flat;
  using ConstVec = ConstFlat;
  using Scalar = Flat;
  using ConstScalar = ConstFlat;
};

}  // namespace podlink

#endif
