// What every C++ class over the C interface is built from: an owned handle, a way to bound a
// blocking call, and the crossings into the library and back.
#ifndef PODLINK_HANDLE_HPP
#define PODLINK_HANDLE_HPP

#include <algorithm>
#include <chrono>
#include <exception>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

#include "podlink/status.hpp"

namespace podlink {

// Owns a handle of any kind. In a forked child its destructor does nothing.
class Handle {
 public:
  Handle() = default;
  explicit Handle(PodlinkHandle value) : value_(value) {}
  Handle(Handle &&other) noexcept : value_(other.release()) {}
  Handle &operator=(Handle &&other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Handle() { reset(); }

  PodlinkHandle get() const { return value_; }
  [[nodiscard]] PodlinkHandle release() { return std::exchange(value_, 0); }
  // The old handle can still be read while it is released, by callbacks that this triggers.
  void reset(PodlinkHandle value = 0) noexcept {
    if (value_ != 0) PodlinkRelease(value_, nullptr);
    value_ = value;
  }
  // Where a C function is to put a new handle.
  PodlinkHandle *out() {
    reset();
    return &value_;
  }

 private:
  PodlinkHandle value_ = 0;
};

namespace internal {

// Calls a C function whose last argument is a PodlinkError, which is left out here.
template <typename Function, typename... Arguments>
Status Call(Function function, Arguments... arguments) {
  PodlinkError error;
  return function(arguments..., &error) == PODLINK_OK ? Status() : Status(error);
}

// Call for a function that gives out PodlinkBytes.
template <typename Function, typename... Arguments>
StatusOr<std::string> FetchString(Function function, Arguments... arguments) {
  PodlinkBytes bytes{};
  PODLINK_RETURN_IF_ERROR(Call(function, arguments..., &bytes));
  Handle owner(bytes.owner);
  return std::string(bytes.data, bytes.size);
}

// Checks text that is to pass as `const char *`, where a NUL would cut it short in silence.
inline Status CheckText(const std::string &text, const char *name) {
  if (text.find('\0') == std::string::npos) return {};
  return errors::InvalidArgument(name, " contains a NUL character");
}

// For a misuse where no status can be returned. Without exceptions it ends the program.
[[noreturn]] inline void Raise(const Status &misuse) {
#ifdef __cpp_exceptions
  throw std::invalid_argument(misuse.message());
#else
  std::fprintf(stderr, "podlink: %s\n", misuse.message().c_str());
  std::abort();
#endif
}

template <typename T>
T ValueOrRaise(StatusOr<T> result) {
  if (!result.ok()) Raise(result.status());
  return *std::move(result);
}

// The body of a callback that reports a status. An exception becomes UNKNOWN with its text.
template <typename Body>
PodlinkCode Report(PodlinkError *error, Body &&body) noexcept {
#ifdef __cpp_exceptions
  try {
    return body().CopyTo(error);
  } catch (const std::exception &exception) {
    return PodlinkErrorSet(error, PODLINK_UNKNOWN, exception.what());
  } catch (...) {
    return PodlinkErrorSet(error, PODLINK_UNKNOWN, "a callback threw a C++ exception");
  }
#else
  return body().CopyTo(error);
#endif
}

// Carries an exception across the library, from a callback that runs on the caller's thread and
// has no status to report. Make one before the call, and Rethrow after it.
class ExceptionRelay {
 public:
  ExceptionRelay() : outer_(std::exchange(Current(), this)) {}
  ExceptionRelay(const ExceptionRelay &) = delete;
  ExceptionRelay &operator=(const ExceptionRelay &) = delete;
  ~ExceptionRelay() { Current() = outer_; }

  // The body of the callback. Only the first exception is kept.
  template <typename Body>
  static void Run(Body &&body) noexcept {
#ifdef __cpp_exceptions
    try {
      body();
    } catch (...) {
      if (Current() && !Current()->first_) Current()->first_ = std::current_exception();
    }
#else
    body();
#endif
  }

  void Rethrow() const {
    if (first_) std::rethrow_exception(first_);
  }

 private:
  static ExceptionRelay *&Current() {
    thread_local ExceptionRelay *current = nullptr;
    return current;
  }

  ExceptionRelay *outer_;
  std::exception_ptr first_;
};

}  // namespace internal

// Ends the blocking calls that were given it, now or later. Destroying it cancels too.
class Cancellation {
 public:
  // This fails only in a forked child, where no call blocks.
  Cancellation() { PodlinkCancellationCreate(handle_.out(), nullptr); }
  void Cancel() const { PodlinkCancel(handle_.get(), nullptr); }
  PodlinkCancellation handle() const { return handle_.get(); }

 private:
  Handle handle_;
};

// Bounds a blocking call: Within{100ms}, Within{cancellation} or both. By default nothing does.
class Within {
 public:
  Within() = default;
  Within(const Cancellation &cancellation) : cancellation_(cancellation.handle()) {}
  // With a time-out of 0 or less, the call does only what needs no waiting.
  template <typename Rep, typename Period>
  Within(std::chrono::duration<Rep, Period> timeout) {
    double micros = std::chrono::duration<double, std::micro>(timeout).count();
    if (micros < 0x1p62) timeout_us_ = static_cast<int64_t>(std::ceil(std::max(micros, 0.0)));
  }
  template <typename Rep, typename Period>
  Within(std::chrono::duration<Rep, Period> timeout, const Cancellation &cancellation)
      : Within(timeout) {
    cancellation_ = cancellation.handle();
  }

  int64_t timeout_us() const { return timeout_us_; }
  PodlinkCancellation cancellation() const { return cancellation_; }

 private:
  int64_t timeout_us_ = PODLINK_FOREVER;
  PodlinkCancellation cancellation_ = 0;
};

}  // namespace podlink

#endif
