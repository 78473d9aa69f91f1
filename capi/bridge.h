/* What every crossing between the host and Go does. */
#ifndef PODLINK_CAPI_BRIDGE_H
#define PODLINK_CAPI_BRIDGE_H

#include <stdlib.h>

#include "podlink/core.h"

/* Set in a child forked after loading, where the Go runtime has lost its threads. */
extern bool podlink_forked __attribute__((visibility("hidden")));

/* Set there, and in a process that was at its limit on threads when it loaded the library. */
extern bool podlink_no_runtime __attribute__((visibility("hidden")));

/* Describes that state in `error`, which may be NULL, and returns its code. */
PodlinkCode podlink_fail_no_runtime(const char *function, PodlinkError *error);

/* Copies text and ends it with NUL, or with "..." and NUL if it must be cut. */
void podlink_copy_text(char *to, size_t capacity, const char *text, size_t size);

/* ThreadSanitizer cannot see Go's locks, so each crossing tells it that they order the host's
 * threads. The symbols are null in a host without it. */
void __tsan_acquire(void *address) __attribute__((weak));
void __tsan_release(void *address) __attribute__((weak));

static inline void podlink_leave_host(void) {
  if (__tsan_release) __tsan_release(&podlink_no_runtime);
}

static inline void podlink_enter_host(void) {
  if (__tsan_acquire) __tsan_acquire(&podlink_no_runtime);
}

/* The value of `call`, a Go export, or with no runtime that of `otherwise`. */
#define CALL_GO_OR(call, otherwise)       \
  (podlink_no_runtime ? (otherwise) : ({  \
    podlink_leave_host();                 \
    __auto_type podlink_result_ = (call); \
    podlink_enter_host();                 \
    podlink_result_;                      \
  }))

/* CALL_GO_OR for a wrapper that returns a PodlinkCode and has an argument named `error`. */
#define CALL_GO(call) CALL_GO_OR(call, podlink_fail_no_runtime(__func__, error))

/* Runs a statement that calls one of the host's function pointers. */
#define CALL_HOST(statement) \
  do {                       \
    podlink_enter_host();    \
    statement;               \
    podlink_leave_host();    \
  } while (0)

#endif
