// Status and StatusOr, spelled as in TensorFlow and Abseil but depending on neither.
#ifndef PODLINK_STATUS_HPP
#define PODLINK_STATUS_HPP

#include <optional>
#include <ostream>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "podlink/core.h"

namespace podlink {
namespace internal {

// How one of our types converts from another library's (In) and to it (Out). Only the optional
// headers define bridges, so our classes are the same in files with and without those.
template <typename Ours, typename Theirs>
struct Bridge;

template <typename Ours, typename Theirs>
using IfIn = decltype(Bridge<Ours, std::decay_t<Theirs>>::In(std::declval<Theirs>()));
template <typename Ours, typename Theirs>
using IfOut = decltype(Bridge<std::decay_t<Ours>, Theirs>::Out(std::declval<Ours>()));

}  // namespace internal

enum class StatusCode : PodlinkCode {
  kOk = PODLINK_OK,
  kCancelled = PODLINK_CANCELLED,
  kUnknown = PODLINK_UNKNOWN,
  kInvalidArgument = PODLINK_INVALID_ARGUMENT,
  kDeadlineExceeded = PODLINK_DEADLINE_EXCEEDED,
  kNotFound = PODLINK_NOT_FOUND,
  kAlreadyExists = PODLINK_ALREADY_EXISTS,
  kPermissionDenied = PODLINK_PERMISSION_DENIED,
  kResourceExhausted = PODLINK_RESOURCE_EXHAUSTED,
  kFailedPrecondition = PODLINK_FAILED_PRECONDITION,
  kAborted = PODLINK_ABORTED,
  kOutOfRange = PODLINK_OUT_OF_RANGE,
  kUnimplemented = PODLINK_UNIMPLEMENTED,
  kInternal = PODLINK_INTERNAL,
  kUnavailable = PODLINK_UNAVAILABLE,
  kDataLoss = PODLINK_DATA_LOSS,
  kUnauthenticated = PODLINK_UNAUTHENTICATED,
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string_view message, std::string_view type = {}) : code_(code) {
    if (!ok()) message_ = message, type_ = type;
  }
  explicit Status(const PodlinkError &error)
      : Status(static_cast<StatusCode>(error.code), error.message, error.type) {}

  // With podlink/absl.hpp, these convert absl::StatusCode and absl::Status.
  template <typename Code, typename = internal::IfIn<StatusCode, Code>>
  Status(Code code, std::string_view message)
      : Status(internal::Bridge<StatusCode, Code>::In(code), message) {}
  template <typename Theirs, typename = internal::IfIn<Status, Theirs>>
  Status(const Theirs &other) : Status(internal::Bridge<Status, Theirs>::In(other)) {}
  template <typename Theirs, typename = internal::IfOut<Status, Theirs>>
  operator Theirs() const {
    return internal::Bridge<Status, Theirs>::Out(*this);
  }

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  int raw_code() const { return static_cast<int>(code_); }
  const std::string &message() const { return message_; }
  const std::string &error_message() const { return message_; }
  // The exception's class, such as "ValueError", if a host's own code failed. Otherwise empty.
  const std::string &type() const { return type_; }
  std::string ToString() const {
    return ok() ? "OK" : PodlinkCodeName(raw_code()) + (": " + message_);
  }
  void IgnoreError() const {}
  // TensorFlow's macros call this. No location is kept.
  Status WithSourceLocation() const { return *this; }
  // Keeps the first failure.
  void Update(const Status &other) {
    if (ok()) *this = other;
  }

  // Describes the status for the C interface, in `error` unless that is null.
  PodlinkCode CopyTo(PodlinkError *error) const noexcept {
    PodlinkErrorSet(error, raw_code(), message_.c_str());
    if (error) error->type[type_.copy(error->type, sizeof error->type - 1)] = '\0';
    return raw_code();
  }

  friend bool operator==(const Status &a, const Status &b) {
    return a.code_ == b.code_ && a.message_ == b.message_;
  }
  friend bool operator!=(const Status &a, const Status &b) { return !(a == b); }
  friend std::ostream &operator<<(std::ostream &out, const Status &s) {
    return out << s.ToString();
  }
  // For absl::StrCat.
  template <typename Sink>
  friend void AbslStringify(Sink &sink, const Status &status) {
    sink.Append(status.ToString());
  }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_, type_;
};

inline Status OkStatus() { return {}; }

#define PODLINK_EACH_FAILURE(X)              \
  X(Cancelled, CANCELLED)                    \
  X(Unknown, UNKNOWN)                        \
  X(InvalidArgument, INVALID_ARGUMENT)       \
  X(DeadlineExceeded, DEADLINE_EXCEEDED)     \
  X(NotFound, NOT_FOUND)                     \
  X(AlreadyExists, ALREADY_EXISTS)           \
  X(PermissionDenied, PERMISSION_DENIED)     \
  X(ResourceExhausted, RESOURCE_EXHAUSTED)   \
  X(FailedPrecondition, FAILED_PRECONDITION) \
  X(Aborted, ABORTED)                        \
  X(OutOfRange, OUT_OF_RANGE)                \
  X(Unimplemented, UNIMPLEMENTED)            \
  X(Internal, INTERNAL)                      \
  X(Unavailable, UNAVAILABLE)                \
  X(DataLoss, DATA_LOSS)                     \
  X(Unauthenticated, UNAUTHENTICATED)

// For each code: errors::NotFound("cache ", 7), errors::IsNotFound(status) and error::NOT_FOUND.
#define PODLINK_DEFINE_CODE(Name, NAME)                                                       \
  namespace error {                                                                           \
  inline constexpr StatusCode NAME = StatusCode::k##Name;                                     \
  }                                                                                           \
  namespace errors {                                                                          \
  template <typename... Parts>                                                                \
  Status Name(const Parts &...parts) {                                                        \
    std::ostringstream message;                                                               \
    (message << ... << parts);                                                                \
    return {StatusCode::k##Name, message.str()};                                              \
  }                                                                                           \
  inline bool Is##Name(const Status &status) { return status.code() == StatusCode::k##Name; } \
  }
PODLINK_EACH_FAILURE(PODLINK_DEFINE_CODE)
#undef PODLINK_DEFINE_CODE

namespace error {
using Code = StatusCode;
inline constexpr StatusCode OK = StatusCode::kOk;
}  // namespace error

namespace errors {
// Adds a line to a failure's text.
template <typename AnyStatus, typename... Parts>
void AppendToMessage(AnyStatus *status, const Parts &...parts) {
  Status old = *status;
  *status = Status(old.code(), Unknown(old.message(), "\n\t", parts...).message(), old.type());
}
}  // namespace errors

// A value, or the reason why there is none.
template <typename T>
class [[nodiscard]] StatusOr {
 public:
  using value_type = T;

  explicit StatusOr() : status_(StatusCode::kUnknown, "the StatusOr has not been set") {}
  StatusOr(Status failure)
      : status_(failure.ok() ? errors::Internal("a StatusOr was given OK and no value")
                             : std::move(failure)) {}
  StatusOr(T value) : value_(std::move(value)) {}
  template <typename U, typename = std::enable_if_t<std::is_convertible_v<U, T> &&
                                                    !std::is_same_v<std::decay_t<U>, T>>>
  StatusOr(U &&value) : value_(std::forward<U>(value)) {}
  template <typename U, typename = std::enable_if_t<std::conjunction_v<
                            std::negation<std::is_same<U, T>>, std::is_convertible<U, T>,
                            std::negation<std::is_convertible<StatusOr<U>, T>>>>>
  StatusOr(StatusOr<U> other) : status_(other.status()) {
    if (ok()) value_.emplace(*std::move(other));
  }

  // With podlink/absl.hpp, these convert absl::Status and absl::StatusOr.
  template <typename Theirs, internal::IfIn<StatusOr, Theirs> * = nullptr>
  StatusOr(Theirs &&other)
      : StatusOr(
            internal::Bridge<StatusOr, std::decay_t<Theirs>>::In(std::forward<Theirs>(other))) {}
  template <typename Theirs, typename = internal::IfOut<const StatusOr &, Theirs>>
  operator Theirs() const & {
    return internal::Bridge<StatusOr, Theirs>::Out(*this);
  }
  template <typename Theirs, typename = internal::IfOut<StatusOr, Theirs>>
  operator Theirs() && {
    return internal::Bridge<StatusOr, Theirs>::Out(std::move(*this));
  }

  bool ok() const { return status_.ok(); }
  const Status &status() const { return status_; }
  void IgnoreError() const {}

  // Without a value, these throw std::bad_optional_access.
  T &value() & { return value_.value(); }
  const T &value() const & { return value_.value(); }
  T &&value() && { return std::move(value_).value(); }
  T &operator*() & { return value(); }
  const T &operator*() const & { return value(); }
  T &&operator*() && { return std::move(*this).value(); }
  T *operator->() { return &value(); }
  const T *operator->() const { return &value(); }

  template <typename U>
  T value_or(U &&other) const & {
    return value_.value_or(std::forward<U>(other));
  }
  template <typename U>
  T value_or(U &&other) && {
    return std::move(value_).value_or(std::forward<U>(other));
  }
  template <typename... Arguments>
  T &emplace(Arguments &&...arguments) {
    value_.emplace(std::forward<Arguments>(arguments)...);
    status_ = {};
    return *value_;
  }

 private:
  Status status_;
  std::optional<T> value_;
};

template <typename T>
auto operator==(const StatusOr<T> &a, const StatusOr<T> &b) -> decltype(bool(*a == *b)) {
  return a.ok() && b.ok() ? *a == *b : a.status() == b.status();
}
template <typename T>
auto operator!=(const StatusOr<T> &a, const StatusOr<T> &b) -> decltype(bool(*a == *b)) {
  return !(a == b);
}

}  // namespace podlink

#define PODLINK_RETURN_IF_ERROR(expression)                                      \
  do {                                                                           \
    if (::podlink::Status podlink_status_ = (expression); !podlink_status_.ok()) \
      return podlink_status_;                                                    \
  } while (false)

// PODLINK_ASSIGN_OR_RETURN(auto node, Node::Create()); It is several statements, one to a line.
#define PODLINK_ASSIGN_OR_RETURN(target, ...)                                \
  auto PODLINK_JOIN(podlink_result_, __LINE__) = (__VA_ARGS__);              \
  PODLINK_RETURN_IF_ERROR(PODLINK_JOIN(podlink_result_, __LINE__).status()); \
  target = *std::move(PODLINK_JOIN(podlink_result_, __LINE__))
#define PODLINK_JOIN(a, b) PODLINK_JOIN_EXPANDED(a, b)
#define PODLINK_JOIN_EXPANDED(a, b) a##b

#endif
