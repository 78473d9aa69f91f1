/* The rules and types that every part of podlink shares.
 *
 * Threads. Any thread may call any function at any time, unless the function says otherwise. A
 * thread's first call is slow, so prefer long-lived threads. No lock is held during a callback,
 * which may therefore call the library. A callback must return: no exception, no longjmp.
 *
 * Errors. A function returns PODLINK_OK or the code of its failure, which it also describes in the
 * caller's PodlinkError. That argument comes last and may be NULL. After a failure the outputs
 * hold nothing that needs releasing.
 *
 * Arguments. Pointers are borrowed until the call returns, unless the function says otherwise.
 * `const char *` is UTF-8 that ends in NUL.
 *
 * Structs that start with `struct_size` may grow at the end in later versions. Start from
 * PODLINK_INIT, for results too. Zero in any other field selects its default. A caller without
 * these headers may declare only the first fields of one that the library reads, with zeros for
 * padding. Its size must not end inside a field, or part a pointer from its length.
 *
 * Signals. The library's threads block the host's signals, and a call leaves the caller's mask
 * alone. A handler may be set at any time, and needs SA_ONSTACK only on arm64. One that interrupts
 * a call must not call the library, or longjmp. Set those for SIGSEGV, SIGBUS and SIGFPE before
 * loading.
 *
 * fork. In a child forked after the library was loaded, every call fails at once with
 * PODLINK_FAILED_PRECONDITION and leaves the parent's objects alone. Follow fork with exec. */
#ifndef PODLINK_CORE_H
#define PODLINK_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PODLINK_VERSION "0.1.0"

/* Marks an exported function. The build reads the list of exports from these marks. */
#define PODLINK_API __attribute__((visibility("default")))

#ifdef __cplusplus
/* clang-format off */
#define PODLINK_INIT(Type) ([] { Type value{}; value.struct_size = sizeof value; return value; }())
/* clang-format on */
extern "C" {
#else
/* A value of `Type` with struct_size set and all else zero. */
#define PODLINK_INIT(Type) ((Type){.struct_size = sizeof(Type)})
#endif

/* The canonical status codes of gRPC. */
typedef int32_t PodlinkCode;
enum {
  PODLINK_OK = 0,
  PODLINK_CANCELLED = 1,
  PODLINK_UNKNOWN = 2,
  PODLINK_INVALID_ARGUMENT = 3,
  PODLINK_DEADLINE_EXCEEDED = 4,
  PODLINK_NOT_FOUND = 5,
  PODLINK_ALREADY_EXISTS = 6,
  PODLINK_PERMISSION_DENIED = 7,
  PODLINK_RESOURCE_EXHAUSTED = 8,
  PODLINK_FAILED_PRECONDITION = 9,
  PODLINK_ABORTED = 10,
  PODLINK_OUT_OF_RANGE = 11,
  PODLINK_UNIMPLEMENTED = 12,
  PODLINK_INTERNAL = 13,
  PODLINK_UNAVAILABLE = 14,
  PODLINK_DATA_LOSS = 15,
  PODLINK_UNAUTHENTICATED = 16
};

/* A status with its text. It needs no initialising and no releasing, and a call that succeeds
 * leaves it untouched. Text that does not fit is cut and ends in "...". */
typedef struct PodlinkError {
  PodlinkCode code;
  /* The exception's class, such as "ValueError", if a host's own code failed. Otherwise empty. */
  char type[124];
  char message[3968];
} PodlinkError;

/* Names an object in the library; 0 names none. A handle that was released, or is of another kind
 * than the function needs, gives PODLINK_INVALID_ARGUMENT. */
typedef uint64_t PodlinkHandle;

/* Bytes or text from the library, valid until `owner` is released. Text is followed by a NUL that
 * `size` does not count. */
typedef struct PodlinkBytes {
  const char *data;
  size_t size;
  PodlinkHandle owner;
} PodlinkBytes;

/* A call that blocks takes `int64_t timeout_us` and a PodlinkCancellation. A negative time-out
 * never passes. With 0 the call does only what needs no waiting. The cancellation may be 0. */
#define PODLINK_FOREVER INT64_C(-1)

/* Ends the blocking calls that were given it. Releasing it cancels too. */
typedef PodlinkHandle PodlinkCancellation;

/* The version of the loaded library, in the form of PODLINK_VERSION. Works in a forked child. */
PODLINK_API const char *PodlinkVersion(void);

/* The name of a code, such as "NOT_FOUND", in static storage. Works in a forked child. */
PODLINK_API const char *PodlinkCodeName(PodlinkCode code);

/* Fills `error`, which may be NULL, and returns `code`: for callbacks that report a failure.
 * `message` may be NULL. Works in a forked child. */
PODLINK_API PodlinkCode PodlinkErrorSet(PodlinkError *error, PodlinkCode code, const char *message);

/* Enters the engine and does nothing. It tells whether this process can use the library, and what
 * a bare call costs. */
PODLINK_API PodlinkCode PodlinkPing(PodlinkError *error);

/* PodlinkPing that also has the engine call `callback`. It tells what a bare callback costs. */
PODLINK_API PodlinkCode PodlinkPingCallback(void (*callback)(void *context), void *context,
                                            PodlinkError *error);

/* How many more threads the process may start before it uses the room that the library leaves under
 * its limits on threads. A pool that grows to serve a dispatcher should stop at 0. */
PODLINK_API PodlinkCode PodlinkSpareThreads(int64_t *count, PodlinkError *error);

/* Ends a handle of any kind. Each kind says what becomes of its work in flight. Calls that race
 * with the release either complete or fail. Releasing 0 does nothing. */
PODLINK_API PodlinkCode PodlinkRelease(PodlinkHandle handle, PodlinkError *error);

/* Makes a cancellation, which any number of calls may share. Release it with PodlinkRelease. */
PODLINK_API PodlinkCode PodlinkCancellationCreate(PodlinkCancellation *cancellation,
                                                  PodlinkError *error);

/* Makes calls that use the cancellation, now or later, fail with PODLINK_CANCELLED. It does not
 * wait for them, and is not safe in a signal handler. */
PODLINK_API PodlinkCode PodlinkCancel(PodlinkCancellation cancellation, PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
