/* What every crossing between the host and Go does. */
#ifndef PODLINK_CAPI_BRIDGE_H
#define PODLINK_CAPI_BRIDGE_H

#include <stdlib.h>

#include "podlink/core.h"

/* Set in a child forked after loading, where the Go runtime has lost its threads. */
extern bool podlink_forked __attribute__((visibility("hidden")));

/* Describes that state in `error`, which may be NULL, and returns its code. */
PodlinkCode podlink_fail_forked(const char *function, PodlinkError *error);

/* Copies text and ends it with NUL, or with "..." and NUL if it must be cut. */
void podlink_copy_text(char *to, size_t capacity, const char *text, size_t size);

/* ThreadSanitizer cannot see Go's locks, so each crossing tells it that they order the host's
 * threads. The symbols are null in a host without it. */
void __tsan_acquire(void *address) __attribute__((weak));
void __tsan_release(void *address) __attribute__((weak));

static inline void podlink_leave_host(void) {
  if (__tsan_release) __tsan_release(&podlink_forked);
}

static inline void podlink_enter_host(void) {
  if (__tsan_acquire) __tsan_acquire(&podlink_forked);
}

/* The value of `call`, a Go export, or in a forked child that of `if_forked`. */
#define CALL_GO_OR(call, if_forked)       \
  (podlink_forked ? (if_forked) : ({      \
    podlink_leave_host();                 \
    __auto_type podlink_result_ = (call); \
    podlink_enter_host();                 \
    podlink_result_;                      \
  }))

/* CALL_GO_OR for a wrapper that returns a PodlinkCode and has an argument named `error`. */
#define CALL_GO(call) CALL_GO_OR(call, podlink_fail_forked(__func__, error))

/* Runs a statement that calls one of the host's function pointers. */
#define CALL_HOST(statement) \
  do {                       \
    podlink_enter_host();    \
    statement;               \
    podlink_leave_host();    \
  } while (0)

#endif
