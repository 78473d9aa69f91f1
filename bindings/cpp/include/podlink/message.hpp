// Gives plain classes the accessors that protobuf would.
#ifndef PODLINK_MESSAGE_HPP
#define PODLINK_MESSAGE_HPP

#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

// Apart from podlink::internal, whose functions would compete in any call that passes a message.
namespace podlink::internal::proto {

template <typename Derived>
class Message {
 public:
  void Clear() { self() = Derived(); }
  void CopyFrom(const Derived &other) { self() = other; }
  void Swap(Derived *other) { std::swap(self(), *other); }

 private:
  Derived &self() { return static_cast<Derived &>(*this); }
};

// A vector with the members of protobuf's lists too. As in any vector, adding moves the items.
template <typename T>
class Repeated : public std::vector<T> {
 public:
  Repeated() {}  // with no other constructor, a list in braces is assigned as to a vector
  using std::vector<T>::operator=;

  T *Add() { return &this->emplace_back(); }
  void Add(T value) { this->push_back(std::move(value)); }
  template <typename Iterator>
  void Add(Iterator first, Iterator last) {
    this->insert(this->end(), first, last);
  }
  const T &Get(int i) const { return this->at(static_cast<size_t>(i)); }
  T *Mutable(int i) { return &this->at(static_cast<size_t>(i)); }
  void Reserve(int count) { this->reserve(static_cast<size_t>(count)); }
  void Clear() { this->clear(); }
  void CopyFrom(const std::vector<T> &other) { *this = other; }
  void Swap(std::vector<T> *other) { this->swap(*other); }
};

template <typename Text>
using IfTextView = std::enable_if_t<std::is_same_v<Text, std::string_view>>;

}  // namespace podlink::internal::proto

#define PODLINK_FIELD(Type, name)                                                   \
 public:                                                                            \
  const Type &name() const { return name##_; }                                      \
  Type *mutable_##name() { return has_##name##_ = true, &name##_; }                 \
  void set_##name(Type value) { *mutable_##name() = std::move(value); }             \
  template <typename Text, typename = ::podlink::internal::proto::IfTextView<Text>> \
  void set_##name(Text text) {                                                      \
    *mutable_##name() = text;                                                       \
  }                                                                                 \
  bool has_##name() const { return has_##name##_; }                                 \
  void clear_##name() { name##_ = {}, has_##name##_ = false; }                      \
                                                                                    \
 private:                                                                           \
  Type name##_{};                                                                   \
  bool has_##name##_ = false

#define PODLINK_REPEATED(Type, name)                                                \
 public:                                                                            \
  const std::vector<Type> &name() const { return name##_; }                         \
  const Type &name(int i) const { return name##_.at(static_cast<size_t>(i)); }      \
  int name##_size() const { return static_cast<int>(name##_.size()); }              \
  ::podlink::internal::proto::Repeated<Type> *mutable_##name() { return &name##_; } \
  Type *mutable_##name(int i) { return &name##_.at(static_cast<size_t>(i)); }       \
  void set_##name(int i, Type value) { *mutable_##name(i) = std::move(value); }     \
  Type *add_##name() { return &name##_.emplace_back(); }                            \
  void add_##name(Type value) { name##_.push_back(std::move(value)); }              \
  template <typename Text, typename = ::podlink::internal::proto::IfTextView<Text>> \
  void add_##name(Text text) {                                                      \
    name##_.emplace_back(text);                                                     \
  }                                                                                 \
  void clear_##name() { name##_.clear(); }                                          \
                                                                                    \
 private:                                                                           \
  ::podlink::internal::proto::Repeated<Type> name##_

#endif
