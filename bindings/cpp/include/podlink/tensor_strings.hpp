// The items of a string tensor. C++ writes to each in place, but the library takes them packed.
#ifndef PODLINK_TENSOR_STRINGS_HPP
#define PODLINK_TENSOR_STRINGS_HPP

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <string_view>
#include <vector>

#include "podlink/data_type.hpp"
#include "podlink/tensor_shape.hpp"

namespace podlink::internal {

class Strings {
 public:
  Strings(std::shared_ptr<tstring[]> items, TensorShape shape)
      : items_(std::move(items)), shape_(std::move(shape)) {}

  // Each item starts empty.
  static StatusOr<std::shared_ptr<Strings>> Allocate(const TensorShape &shape) {
    size_t bytes = sizeof(tstring);
    bool fits = shape.dims() <= PODLINK_MAX_RANK;
    for (int64_t size : shape.dim_sizes())
      fits = fits && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
    if (!fits || bytes > PTRDIFF_MAX / 2)
      return errors::InvalidArgument("a string tensor cannot have the shape ", shape);
    std::shared_ptr<tstring[]> items(new (std::nothrow) tstring[bytes / sizeof(tstring)]);
    if (!items) return errors::ResourceExhausted("no memory for strings of shape ", shape);
    return std::make_shared<Strings>(std::move(items), shape);
  }

  // Copies the items out of a tensor in the library's form.
  static StatusOr<std::shared_ptr<Strings>> Unpack(const PodlinkTensor &packed) {
    TensorShape shape(std::vector<int64_t>(packed.shape, packed.shape + packed.rank));
    PODLINK_ASSIGN_OR_RETURN(auto strings, Allocate(shape));
    PODLINK_ASSIGN_OR_RETURN(auto views, strings->ViewsOf(packed));
    for (size_t i = 0; i < views.size(); i++) strings->items()[i] = TextOf(views[i]);
    return strings;
  }

  // Shares the items from `first` on.
  std::shared_ptr<Strings> Part(size_t first, const TensorShape &shape) const {
    return std::make_shared<Strings>(std::shared_ptr<tstring[]>(items_, items() + first), shape);
  }

  tstring *items() const { return items_.get(); }
  size_t count() const { return static_cast<size_t>(shape_.num_elements()); }
  const TensorShape &shape() const { return shape_; }

  size_t PackedBytes() const {
    size_t bytes = count() * sizeof(uint64_t);
    for (size_t i = 0; i < count(); i++) bytes += items()[i].size();
    return bytes;
  }

  // The result is valid until an item changes. Nothing tells us of that, so this compares. Threads
  // that only read therefore never replace one another's result.
  StatusOr<const PodlinkTensor *> Pack() const {
    std::lock_guard lock(mutex_);
    if (IsPacked()) return &packed_;
    std::vector<PodlinkString> views;
    for (size_t i = 0; i < count(); i++) views.push_back({items()[i].data(), items()[i].size()});
    PodlinkTensor fresh{};
    PODLINK_RETURN_IF_ERROR(Call(PodlinkTensorFromStrings, views.data(), shape_.dim_sizes().data(),
                                 shape_.dims(), &fresh));
    packed_ = fresh;
    packed_owner_.reset(fresh.owner);
    return &packed_;
  }

 private:
  static std::string_view TextOf(const PodlinkString &view) { return {view.data, view.size}; }

  StatusOr<std::vector<PodlinkString>> ViewsOf(const PodlinkTensor &packed) const {
    std::vector<PodlinkString> views(count());
    PODLINK_RETURN_IF_ERROR(Call(PodlinkTensorStrings, &packed, views.data(), views.size()));
    return views;
  }

  bool IsPacked() const {
    if (!packed_owner_.get()) return false;
    auto views = ViewsOf(packed_);
    auto same = [](const PodlinkString &view, const tstring &item) { return TextOf(view) == item; };
    return views.ok() && std::equal(views->begin(), views->end(), items(), same);
  }

  std::shared_ptr<tstring[]> items_;
  TensorShape shape_;
  mutable std::mutex mutex_;
  mutable PodlinkTensor packed_{};
  mutable Handle packed_owner_;
};

}  // namespace podlink::internal

#endif
