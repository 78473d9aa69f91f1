#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "wrapper.h"

bool podlink_forked, podlink_no_runtime;

static void mark_forked(void) { podlink_forked = podlink_no_runtime = true; }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, mark_forked);
}

PodlinkCode podlink_fail_no_runtime(const char *function, PodlinkError *error) {
  char message[256];
  snprintf(message, sizeof message, "%s: %s", function,
           podlink_forked
               ? "this process was forked after podlink was loaded; start workers with \"spawn\""
               : "podlink could not start its threads when it was loaded; raise the limit on "
                 "threads (ulimit -u, or pids.max of the cgroup) and start the process again");
  return PodlinkErrorSet(
      error, podlink_forked ? PODLINK_FAILED_PRECONDITION : PODLINK_RESOURCE_EXHAUSTED, message);
}

void podlink_copy_text(char *to, size_t capacity, const char *text, size_t size) {
  static const char ellipsis[] = "...";
  const char *end = "";
  if (size >= capacity) {
    end = ellipsis;
    size = capacity - sizeof ellipsis;
    while (size > 0 && (text[size] & 0xc0) == 0x80) size--; /* keep UTF-8 characters whole */
  }
  if (size > 0) memmove(to, text, size);
  strcpy(to + size, end);
}

const char *PodlinkVersion(void) { return PODLINK_VERSION; }

const char *PodlinkCodeName(PodlinkCode code) {
  static const char *const names[] = {"OK",
                                      "CANCELLED",
                                      "UNKNOWN",
                                      "INVALID_ARGUMENT",
                                      "DEADLINE_EXCEEDED",
                                      "NOT_FOUND",
                                      "ALREADY_EXISTS",
                                      "PERMISSION_DENIED",
                                      "RESOURCE_EXHAUSTED",
                                      "FAILED_PRECONDITION",
                                      "ABORTED",
                                      "OUT_OF_RANGE",
                                      "UNIMPLEMENTED",
                                      "INTERNAL",
                                      "UNAVAILABLE",
                                      "DATA_LOSS",
                                      "UNAUTHENTICATED"};
  return names[code >= PODLINK_OK && code <= PODLINK_UNAUTHENTICATED ? code : PODLINK_UNKNOWN];
}

PodlinkCode PodlinkErrorSet(PodlinkError *error, PodlinkCode code, const char *message) {
  if (error) {
    podlink_copy_text(error->message, sizeof error->message, message,
                      message ? strlen(message) : 0);
    error->code = code;
    error->type[0] = '\0';
  }
  return code;
}

PodlinkCode PodlinkPing(PodlinkError *error) { return CALL_GO(goPodlinkPing()); }

PodlinkCode PodlinkPingCallback(void (*callback)(void *context), void *context,
                                PodlinkError *error) {
  if (!callback) return PodlinkErrorSet(error, PODLINK_INVALID_ARGUMENT, "the callback is NULL");
  return CALL_GO(goPodlinkPingCallback(callback, (uintptr_t)context));
}

PodlinkCode PodlinkSpareThreads(int64_t *count, PodlinkError *error) {
  return CALL_GO(goPodlinkSpareThreads(count, error));
}

PodlinkCode PodlinkRelease(PodlinkHandle handle, PodlinkError *error) {
  return CALL_GO(goPodlinkRelease(handle, error));
}

PodlinkCode PodlinkCancellationCreate(PodlinkCancellation *cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkCancellationCreate(cancellation, error));
}

PodlinkCode PodlinkCancel(PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkCancel(cancellation, error));
}
