/* Checks for the C tests. The first one that fails says where and why, and ends the program. */
#ifndef PODLINK_TESTS_CHECK_H
#define PODLINK_TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "podlink/core.h"

/* For what must succeed even on a busy machine. */
#define TIMEOUT_US INT64_C(60000000)

#define FAIL(...)                                   \
  do {                                              \
    fprintf(stderr, "%s:%d: ", __FILE__, __LINE__); \
    fprintf(stderr, __VA_ARGS__);                   \
    fputc('\n', stderr);                            \
    _exit(1);                                       \
  } while (0)

#define CHECK(condition)                               \
  do {                                                 \
    if (!(condition)) FAIL("%s is false", #condition); \
  } while (0)

#define CHECK_EQ(got, want)                                              \
  do {                                                                   \
    long long got_ = (long long)(got), want_ = (long long)(want);        \
    if (got_ != want_) FAIL("%s is %lld, want %lld", #got, got_, want_); \
  } while (0)

#define CHECK_CONTAINS(text, part)                                                       \
  do {                                                                                   \
    if (!strstr(text, part)) FAIL("%s is \"%s\", want \"%s\" in it", #text, text, part); \
  } while (0)

/* `call` passes ERROR as its last argument: CHECK_FAILS(PodlinkCancel(0, ERROR), code, "handle").
 */
#define ERROR (&error_)
#define CHECK_FAILS(call, want, part)                                                          \
  do {                                                                                         \
    PodlinkError error_;                                                                       \
    PodlinkCode code_ = (PodlinkErrorSet(&error_, PODLINK_OK, ""), (call));                    \
    if (code_ != (want) || error_.code != code_ || !strstr(error_.message, part))              \
      FAIL("%s gave %s \"%s\", want %s \"%s\"", #call, PodlinkCodeName(code_), error_.message, \
           PodlinkCodeName(want), part);                                                       \
  } while (0)

#define CHECK_OK(call) CHECK_FAILS(call, PODLINK_OK, "")

/* Waits up to a minute for something that another thread brings about. */
#define CHECK_EVENTUALLY(condition)                              \
  for (int tries_ = 0; !(condition); tries_++) {                 \
    if (tries_ == 60000) FAIL("%s never came true", #condition); \
    usleep(1000);                                                \
  }

#define RUN(test)              \
  do {                         \
    test();                    \
    printf("ok  %s\n", #test); \
    fflush(stdout);            \
  } while (0)

#endif
