/* Times steps for suite_steps.py, which loads this as a shared library. Each time_ function returns
 * the nanoseconds that one of `count` calls took. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "podlink/podlink.h"

static PodlinkError error;

#define REQUIRE(condition)                                                \
  if (!(condition)) {                                                     \
    fprintf(stderr, "steps: %s failed: %s\n", #condition, error.message); \
    exit(1);                                                              \
  }
#define REQUIRE_OK(call) REQUIRE((call) == PODLINK_OK)

#define TIME(count, statement)                                                                 \
  struct timespec start, end;                                                                  \
  clock_gettime(CLOCK_MONOTONIC, &start);                                                      \
  for (int i = 0; i < (count); i++) statement;                                                 \
  clock_gettime(CLOCK_MONOTONIC, &end);                                                        \
  return ((double)(end.tv_sec - start.tv_sec) * 1e9 + (double)(end.tv_nsec - start.tv_nsec)) / \
         (count)

static PodlinkCode nothing(void *context, PodlinkCall call, const PodlinkFunctionRequest *request,
                           PodlinkError *failure) {
  (void)context, (void)call, (void)request, (void)failure;
  return PODLINK_OK;
}

static PodlinkCode echo(void *context, PodlinkCall call, const PodlinkFunctionRequest *request,
                        PodlinkError *failure) {
  (void)context;
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  result.values = request->inputs;
  return PodlinkCallReply(call, &result, failure);
}

static PodlinkNode open_node(const char *fabric) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  options.fabric = fabric;
  PodlinkNode node;
  REQUIRE_OK(PodlinkNodeCreate(&options, &node, &error));
  return node;
}

/* Returns the address. Like all else here, the master lasts as long as the process. */
const char *serve(void) {
  PodlinkFunction functions[] = {{.name = "nothing", .run = nothing},
                                 {.name = "echo", .run = echo}};
  PodlinkMasterOptions options = PODLINK_INIT(PodlinkMasterOptions);
  options.functions = functions;
  options.function_count = 2;
  PodlinkMaster master;
  PodlinkNode node = open_node("auto");
  PodlinkBytes address;
  REQUIRE_OK(PodlinkMasterCreate(&options, &master, &error));
  REQUIRE_OK(PodlinkNodeServeMaster(node, master, 0, &error));
  REQUIRE_OK(PodlinkNodeAddress(node, &address, &error));
  return address.data;
}

typedef struct Session {
  PodlinkLocalMaster client;
  const char *handle;
  int64_t empty_callable;
} Session;

static const PodlinkSignature EMPTY = {.targets = {(const char *[]){"empty"}, 1}};
static const PodlinkSignature ECHO = {.feeds = {(const char *[]){"x"}, 1},
                                      .fetches = {(const char *[]){"y"}, 1}};

Session *open_session(const char *target, const char *fabric) {
  static const char graph[] = "input x\ny = echo(x)\nempty: nothing()";
  Session *s = malloc(sizeof *s);
  REQUIRE_OK(PodlinkNodeConnectMaster(open_node(fabric), target, 10000000, 0, &s->client, &error));
  PodlinkCreateSessionRequest create = PODLINK_INIT(PodlinkCreateSessionRequest);
  create.graph_def = (PodlinkSpan){graph, strlen(graph)};
  PodlinkCreateSessionResponse created = PODLINK_INIT(PodlinkCreateSessionResponse);
  REQUIRE_OK(LocalMasterCreateSession(s->client, NULL, &create, &created, &error));
  PodlinkPrepareRequest prepare = PODLINK_INIT(PodlinkPrepareRequest);
  prepare.session_handle = s->handle = created.session_handle;
  prepare.signature = EMPTY;
  PodlinkMakeCallableResponse made = PODLINK_INIT(PodlinkMakeCallableResponse);
  REQUIRE_OK(LocalMasterMakeCallable(s->client, NULL, &prepare, &made, &error));
  s->empty_callable = made.handle;
  return s;
}

double time_bare_call(int count) { TIME(count, REQUIRE_OK(PodlinkPing(&error))); }

double time_function(int count) {
  __typeof__(nothing) *volatile function = nothing;
  TIME(count, REQUIRE_OK(function(NULL, 0, NULL, &error)));
}

double time_empty_step(const Session *s, int count, int64_t timeout_us) {
  PodlinkCallOptions options = PODLINK_INIT(PodlinkCallOptions);
  options.timeout_us = timeout_us;
  PodlinkRunStepRequest request = PODLINK_INIT(PodlinkRunStepRequest);
  request.session_handle = s->handle;
  request.signature = EMPTY;
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  TIME(count, REQUIRE_OK(LocalMasterRunStep(s->client, &options, &request, &result, &error)));
}

double time_empty_callable(const Session *s, int count) {
  PodlinkRunCallableRequest request = PODLINK_INIT(PodlinkRunCallableRequest);
  request.session_handle = s->handle;
  request.handle = s->empty_callable;
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  TIME(count, REQUIRE_OK(LocalMasterRunCallable(s->client, NULL, &request, &result, &error)));
}

static void echo_step(const Session *s, const PodlinkRunStepRequest *request, int64_t want) {
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  REQUIRE_OK(LocalMasterRunStep(s->client, NULL, request, &result, &error));
  REQUIRE(*(int64_t *)result.values.batches->tensors->data == want);
  REQUIRE_OK(PodlinkRelease(result.owner, &error));
}

double time_echo_step(const Session *s, int count) {
  static PodlinkTensor x;
  if (!x.owner)
    REQUIRE_OK(PodlinkTensorAllocate((PodlinkDType){PODLINK_INT, 64}, NULL, 0, &x, &error));
  PodlinkRunStepRequest request = PODLINK_INIT(PodlinkRunStepRequest);
  request.session_handle = s->handle;
  request.signature = ECHO;
  request.values =
      (PodlinkBatchList){.batches = &(PodlinkBatch){.tensors = &x, .count = 1}, .count = 1};
  TIME(count, echo_step(s, &request, *(int64_t *)x.data = i));
}
