/* What the hottest calls cost from C, beside the bare crossings into the library and out of it.
 *
 * Prints one JSON object a line. The cases take turns in short bursts, and each ratio is the median
 * of the ratios within a turn, so that drift in the machine's speed cancels out.
 *
 *   calls [TURNS] */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "podlink/podlink.h"

enum { BURST = 20000, DEFAULT_TURNS = 41, MAX_TURNS = 1001 };

static const PodlinkDType INT64 = {PODLINK_INT, 64};
static PodlinkError error;
static PodlinkResponseCache cache;
static PodlinkTaskRunner runner;
static PodlinkTensor shared_scalar;
static int64_t requests, answers, elements;

static void require(bool holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "calls: %s failed: %s\n", what, error.message);
  exit(1);
}

#define REQUIRE_OK(call) require((call) == PODLINK_OK, #call)

static void bare_call(void) { REQUIRE_OK(PodlinkPing(&error)); }

static void do_nothing(void *context) { (void)context; }

static void bare_call_and_callback(void) {
  REQUIRE_OK(PodlinkPingCallback(do_nothing, NULL, &error));
}

static void bare_request(void) {
  bare_call();
  bare_call_and_callback();
  bare_call();
}

typedef struct Counter {
  _Alignas(64) int64_t value;
  PodlinkTensor tensor;
} Counter;

static PodlinkCode count(void *context, PodlinkBatch *element, bool *end, PodlinkError *failure) {
  (void)end, (void)failure;
  Counter *counter = context;
  counter->value++;
  counter->tensor = (PodlinkTensor){.data = &counter->value, .data_bytes = 8, .dtype = INT64};
  *element = (PodlinkBatch){.tensors = &counter->tensor, .count = 1};
  return PODLINK_OK;
}

static void get_next(void) {
  PodlinkGetElementRequest request = PODLINK_INIT(PodlinkGetElementRequest);
  PodlinkGetElementResult result = PODLINK_INIT(PodlinkGetElementResult);
  REQUIRE_OK(TaskRunnerGetNext(runner, &request, &result, &error));
  require(*(int64_t *)result.components.tensors[0].data == ++elements, "the order of elements");
  REQUIRE_OK(PodlinkRelease(result.components.owner, &error));
}

static void answer(const PodlinkTensor *tensor, bool is_dead, const PodlinkError *status,
                   void *expected) {
  answers += !is_dead && status->code == PODLINK_OK && !tensor == !expected;
}

static void request(PodlinkTensor *response) {
  requests++;
  require(!QueueRequest(cache, requests, requests, answer, response), "QueueRequest");
  OnRequestFinished(cache, requests, response, false, NULL);
  REQUIRE_OK(EraseRequestId(cache, requests, &error));
  require(answers == requests, "the callback");
}

static void request_without_tensor(void) { request(NULL); }

static void request_with_shared_tensor(void) { request(&shared_scalar); }

static void request_with_copied_tensor(void) {
  request(&(PodlinkTensor){.data = &requests, .data_bytes = 8, .dtype = INT64});
}

typedef struct Case {
  const char *name;
  void (*run)(void);
  int baseline; /* the position of the case that it is divided by */
  double target;
} Case;

static const Case CASES[] = {
    {"bare call", bare_call, 0, 0},
    {"bare crossings of a request: 3 calls in, 1 callback out", bare_request, 0, 0},
    {"TaskRunnerGetNext + release, source always ready", get_next, 0, 10},
    {"QueueRequest + OnRequestFinished + erase, shared tensor", request_with_shared_tensor, 1, 1.5},
    {"QueueRequest + OnRequestFinished + erase, copied tensor", request_with_copied_tensor, 1, 1.5},
    {"QueueRequest + OnRequestFinished + erase, no tensor", request_without_tensor, 1, 1.5},
};
enum { CASE_COUNT = sizeof CASES / sizeof *CASES };

static double now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static double time_burst(const Case *c) {
  double start = now_ns();
  for (int i = 0; i < BURST; i++) c->run();
  return (now_ns() - start) / BURST;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void report(const Case *c, const double *times, const double *baseline, int turns) {
  double ns[MAX_TURNS], ratios[MAX_TURNS];
  for (int i = 0; i < turns; i++) ns[i] = times[i], ratios[i] = times[i] / baseline[i];
  qsort(ns, (size_t)turns, sizeof *ns, ascending);
  qsort(ratios, (size_t)turns, sizeof *ratios, ascending);
  printf("{\"name\": \"%s\", \"median_ns\": %.1f, \"p25_ns\": %.1f, \"p75_ns\": %.1f", c->name,
         ns[turns / 2], ns[turns / 4], ns[turns * 3 / 4]);
  if (c->target > 0) {
    printf(", \"baseline\": \"%s\", \"ratio\": %.2f, \"target\": %g", CASES[c->baseline].name,
           ratios[turns / 2], c->target);
  }
  puts("}");
}

static void set_up(void) {
  PodlinkIterator iterator = PODLINK_INIT(PodlinkIterator);
  static Counter counter;
  iterator.context = &counter;
  iterator.get_next = count;
  PodlinkSource source;
  REQUIRE_OK(PodlinkSourceFromIterator(&iterator, PODLINK_INFINITE_CARDINALITY, &source, &error));
  REQUIRE_OK(TaskRunnerCreate(NULL, NULL, source, &runner, &error));
  REQUIRE_OK(PodlinkRelease(source, &error));
  REQUIRE_OK(PodlinkResponseCacheCreate(NULL, &cache, &error));
  REQUIRE_OK(PodlinkTensorAllocate(INT64, NULL, 0, &shared_scalar, &error));
}

int main(int argc, char **argv) {
  int turns = argc > 1 ? atoi(argv[1]) : DEFAULT_TURNS;
  if (turns < 1 || turns > MAX_TURNS) {
    fprintf(stderr, "usage: calls [TURNS], from 1 to %d\n", MAX_TURNS);
    return 2;
  }
  set_up();
  static double times[CASE_COUNT][MAX_TURNS];
  for (int c = 0; c < CASE_COUNT; c++) time_burst(&CASES[c]); /* warm up */
  for (int turn = 0; turn < turns; turn++) {
    for (int c = 0; c < CASE_COUNT; c++) times[c][turn] = time_burst(&CASES[c]);
  }
  for (int c = 0; c < CASE_COUNT; c++) report(&CASES[c], times[c], times[CASES[c].baseline], turns);
  REQUIRE_OK(PodlinkRelease(runner, &error));
  REQUIRE_OK(PodlinkRelease(cache, &error));
  REQUIRE_OK(PodlinkRelease(shared_scalar.owner, &error));
  return 0;
}
