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

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  int raw_code() const { return static_cast<int>(code_); }
  const std::string &message() const { return message_; }
  // The exception's class, such as "ValueError", if a host's own code failed. Otherwise empty.
  const std::string &type() const { return type_; }
  std::string ToString() const {
    return ok() ? "OK" : PodlinkCodeName(raw_code()) + (": " + message_);
  }
  void IgnoreError() const {}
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

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_, type_;
};

inline Status OkStatus() { return {}; }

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
PODLINK_DEFINE_CODE(Cancelled, CANCELLED)
PODLINK_DEFINE_CODE(Unknown, UNKNOWN)
PODLINK_DEFINE_CODE(InvalidArgument, INVALID_ARGUMENT)
PODLINK_DEFINE_CODE(DeadlineExceeded, DEADLINE_EXCEEDED)
PODLINK_DEFINE_CODE(NotFound, NOT_FOUND)
PODLINK_DEFINE_CODE(AlreadyExists, ALREADY_EXISTS)
PODLINK_DEFINE_CODE(PermissionDenied, PERMISSION_DENIED)
PODLINK_DEFINE_CODE(ResourceExhausted, RESOURCE_EXHAUSTED)
PODLINK_DEFINE_CODE(FailedPrecondition, FAILED_PRECONDITION)
PODLINK_DEFINE_CODE(Aborted, ABORTED)
PODLINK_DEFINE_CODE(OutOfRange, OUT_OF_RANGE)
PODLINK_DEFINE_CODE(Unimplemented, UNIMPLEMENTED)
PODLINK_DEFINE_CODE(Internal, INTERNAL)
PODLINK_DEFINE_CODE(Unavailable, UNAVAILABLE)
PODLINK_DEFINE_CODE(DataLoss, DATA_LOSS)
PODLINK_DEFINE_CODE(Unauthenticated, UNAUTHENTICATED)
#undef PODLINK_DEFINE_CODE

namespace error {
using Code = StatusCode;
inline constexpr StatusCode OK = StatusCode::kOk;
}  // namespace error

// A value, or the reason why there is none.
template <typename T>
class [[nodiscard]] StatusOr {
 public:
  StatusOr(Status failure)
      : status_(failure.ok() ? errors::Internal("a StatusOr was given OK and no value")
                             : std::move(failure)) {}
  StatusOr(T value) : value_(std::move(value)) {}
  template <typename U, typename = std::enable_if_t<std::is_convertible_v<U, T> &&
                                                    !std::is_same_v<std::decay_t<U>, T>>>
  StatusOr(U &&value) : value_(std::forward<U>(value)) {}

  bool ok() const { return status_.ok(); }
  const Status &status() const { return status_; }

  // Without a value, these throw std::bad_optional_access.
  T &value() & { return value_.value(); }
  const T &value() const & { return value_.value(); }
  T &&value() && { return std::move(value_).value(); }
  T &operator*() & { return value(); }
  const T &operator*() const & { return value(); }
  T &&operator*() && { return std::move(*this).value(); }
  T *operator->() { return &value(); }
  const T *operator->() const { return &value(); }

 private:
  Status status_;
  std::optional<T> value_;
};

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
