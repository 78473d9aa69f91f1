// Optional: converts absl::Status and absl::StatusOr to podlink's and back, implicitly. The code
// and the text cross; payloads do not. It needs Abseil, such as the one among TensorFlow's headers.
#ifndef PODLINK_ABSL_HPP
#define PODLINK_ABSL_HPP

#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#include "podlink/task_iterator.hpp"

namespace podlink {
namespace internal {

template <>
struct Bridge<StatusCode, absl::StatusCode> {
  static StatusCode In(absl::StatusCode code) { return static_cast<StatusCode>(code); }
};

template <>
struct Bridge<Status, absl::Status> {
  static Status In(const absl::Status &status) {
    return {status.code(), std::string_view(status.message().data(), status.message().size())};
  }
  static absl::Status Out(const Status &status) {
    return {static_cast<absl::StatusCode>(status.code()), status.message()};
  }
};

template <typename T>
struct Bridge<StatusOr<T>, absl::Status> {
  static Status In(const absl::Status &failure) { return failure; }
};

template <typename T, typename U>
struct Bridge<StatusOr<T>, absl::StatusOr<U>> {
  template <typename Theirs, typename = std::enable_if_t<
                                 std::is_convertible_v<decltype(*std::declval<Theirs>()), T>>>
  static StatusOr<T> In(Theirs &&result) {
    if (!result.ok()) return Status(result.status());
    return static_cast<T>(*std::forward<Theirs>(result));
  }
  template <typename Ours,
            typename = std::enable_if_t<std::is_convertible_v<decltype(*std::declval<Ours>()), U>>>
  static absl::StatusOr<U> Out(Ours &&result) {
    if (!result.ok()) return Bridge<Status, absl::Status>::Out(result.status());
    return static_cast<U>(*std::forward<Ours>(result));
  }
};

// As in TensorFlow, a part of an error's text goes through StrCat if it can, and is else streamed.
template <typename Part>
decltype(auto) ErrorPart(const Part &part) {
  if constexpr (std::is_convertible_v<const Part &, absl::AlphaNum>) {
    return absl::StrCat(part);
  } else {
    return part;
  }
}

}  // namespace internal

namespace experimental {}
namespace tpu {}

// Each side converts to the other, so without these a comparison would be ambiguous.
#define PODLINK_COMPARE(Ours, Theirs)                                                          \
  inline bool operator==(const Ours &a, const Theirs &b) { return a == static_cast<Ours>(b); } \
  inline bool operator==(const Theirs &a, const Ours &b) { return b == a; }                    \
  inline bool operator!=(const Ours &a, const Theirs &b) { return !(a == b); }                 \
  inline bool operator!=(const Theirs &a, const Ours &b) { return !(b == a); }
PODLINK_COMPARE(Status, absl::Status)
PODLINK_COMPARE(StatusCode, absl::StatusCode)

// For StatusIs(error::NOT_FOUND), which compares the code with a class of its own.
template <typename Code,
          typename = std::enable_if_t<std::is_class_v<Code> &&
                                      std::is_convertible_v<absl::StatusCode, Code> &&
                                      std::is_constructible_v<int, Code>>>
bool operator==(const Code &a, StatusCode b) {
  return static_cast<int>(a) == static_cast<int>(b);
}

// Abseil's matchers look for this, so IsOk and StatusIs take a podlink::StatusOr.
template <typename T>
absl::Status GetStatus(const StatusOr<T> &result) {
  return result.status();
}

// A TaskIterator whose methods return Abseil's types.
using AbslTaskIterator = TaskIteratorOf<Tensor, absl::Status, absl::StatusOr<std::vector<Tensor>>>;

// All of podlink, but Status is absl::Status, as it is in TensorFlow. Rename `tensorflow` to
// `podlink::abseil` in code that uses the two spellings alike.
namespace abseil {

using namespace ::podlink;
using absl::OkStatus;
using absl::Status;
using absl::StatusCode;
using absl::StatusOr;
using TaskIterator = AbslTaskIterator;

// Callers open these, which would otherwise hide podlink's.
namespace data {
using namespace ::podlink::abseil;
namespace experimental {
using namespace ::podlink::experimental;
}
namespace model {
using namespace ::podlink::model;
}
}  // namespace data
namespace tpu {
using namespace ::podlink::tpu;
}

#define PODLINK_DEFINE_CODE(Name, NAME)                                       \
  namespace error {                                                           \
  inline constexpr StatusCode NAME = StatusCode::k##Name;                     \
  }                                                                           \
  namespace errors {                                                          \
  template <typename... Parts>                                                \
  Status Name(const Parts &...parts) {                                        \
    return ::podlink::errors::Name(::podlink::internal::ErrorPart(parts)...); \
  }                                                                           \
  using absl::Is##Name;                                                       \
  }
PODLINK_EACH_FAILURE(PODLINK_DEFINE_CODE)
#undef PODLINK_DEFINE_CODE

namespace error {
using Code = StatusCode;
inline constexpr StatusCode OK = StatusCode::kOk;
}  // namespace error

namespace errors {
template <typename AnyStatus, typename... Parts>
void AppendToMessage(AnyStatus *status, const Parts &...parts) {
  ::podlink::errors::AppendToMessage(status, ::podlink::internal::ErrorPart(parts)...);
}
}  // namespace errors

}  // namespace abseil
}  // namespace podlink

// Newer releases have macros of their own, which TensorFlow's then expand to.
#if __has_include("absl/status/status_macros.h")
#include "absl/status/status_macros.h"

template <typename T>
struct absl::status_macro_internal::IsAllowedStatusOrMacroType<podlink::StatusOr<T>>
    : std::true_type {};

template <>
struct podlink::internal::Bridge<podlink::Status, absl::StatusBuilder> {
  static Status In(const absl::StatusBuilder &builder) { return absl::Status(builder); }
};

template <typename T>
struct podlink::internal::Bridge<podlink::StatusOr<T>, absl::StatusBuilder>
    : Bridge<Status, absl::StatusBuilder> {};
#endif

#endif
