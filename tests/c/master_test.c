#include "podlink/master.h"

#include <pthread.h>
#include <stdatomic.h>

#include "check.h"
#include "podlink/response_cache.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NAMES(...) \
  ((PodlinkNames){(const char *[]){__VA_ARGS__}, COUNT(((const char *[]){__VA_ARGS__}))})
#define SPAN(text) ((PodlinkSpan){text, strlen(text)})
#define NUMBER(at) ((PodlinkTensor){.data = (at), .data_bytes = 8, .dtype = {PODLINK_INT, 64}})
#define ONE_VALUE(tensor) \
  ((PodlinkBatchList){.batches = &(PodlinkBatch){.tensors = (tensor), .count = 1}, .count = 1})
#define REQUEST(Type, ...) (&(Type){.struct_size = sizeof(Type), __VA_ARGS__})

static const char GRAPH[] =
    "input x\ny = square(x)\nsame = identity(x)\nwait: block()\nbad: fail()";

/* Each test runs with a client of each of these. */
static const char *fabric; /* NULL for a master in this process */
static PodlinkNode server, caller;
static PodlinkBytes address;

static atomic_int destroyed, blocked, interruption;
static pthread_t last_thread;

static void count_destroy(void *context) { destroyed += (int)(intptr_t)context; }

static const PodlinkCallee CALLEE = {.context = (void *)1, .destroy = count_destroy};

static int64_t first_number(const PodlinkBatchList *values) {
  return *(int64_t *)values->batches[0].tensors[0].data;
}

static PodlinkCode reply_number(PodlinkCall call, int64_t number, PodlinkError *error) {
  return PodlinkCallReply(call,
                          REQUEST(PodlinkStepResult, .values = ONE_VALUE(&NUMBER(&number)),
                                  .metadata = SPAN("took 1 ns")),
                          error);
}

#define CALLBACK(name, Request)                                                        \
  static PodlinkCode name(                                                             \
      __attribute__((unused)) void *context, __attribute__((unused)) PodlinkCall call, \
      __attribute__((unused)) const Request *request, __attribute__((unused)) PodlinkError *error)

CALLBACK(square, PodlinkFunctionRequest) {
  last_thread = pthread_self();
  int64_t x = first_number(&request->inputs);
  CHECK_EQ(request->for_peer, fabric != NULL);
  CHECK_OK(reply_number(call, x * x, ERROR));
  CHECK_FAILS(reply_number(call, 0, ERROR), PODLINK_FAILED_PRECONDITION, "answered already");
  return PODLINK_OK;
}

CALLBACK(identity, PodlinkFunctionRequest) {
  return PodlinkCallReply(call, REQUEST(PodlinkStepResult, .values = request->inputs), error);
}

CALLBACK(block, PodlinkFunctionRequest) {
  blocked++;
  return interruption = PodlinkCallWait(call, PODLINK_FOREVER, error);
}

CALLBACK(fail, PodlinkFunctionRequest) {
  return PodlinkErrorSet(error, PODLINK_OUT_OF_RANGE, "no good");
}

static PodlinkMaster default_master(PodlinkDispatcher dispatcher) {
  PodlinkCallee callee = CALLEE;
  callee.dispatcher = dispatcher;
  PodlinkFunction functions[] = {{"square", square, callee},
                                 {"identity", identity, CALLEE},
                                 {"block", block, CALLEE},
                                 {"fail", fail, CALLEE}};
  PodlinkMaster master;
  destroyed = blocked = interruption = 0;
  CHECK_OK(PodlinkMasterCreate(
      REQUEST(PodlinkMasterOptions, .functions = functions, .function_count = COUNT(functions)),
      &master, ERROR));
  return master;
}

static PodlinkLocalMaster connect_to(PodlinkMaster master) {
  char target[100];
  snprintf(target, sizeof target, "%s%s", fabric ? "grpc://" : "", address.data);
  PodlinkLocalMaster client;
  bool local;
  CHECK_OK(PodlinkNodeServeMaster(server, master, 0, ERROR));
  CHECK_OK(PodlinkNodeConnectMaster(caller, target, TIMEOUT_US, 0, &client, ERROR));
  CHECK_OK(PodlinkLocalMasterIsLocal(client, &local, ERROR));
  CHECK_EQ(local, !fabric);
  return client;
}

static PodlinkLocalMaster client;
static char session[32];

static void open_session(PodlinkMaster master, const char *graph) {
  client = connect_to(master);
  PodlinkCreateSessionResponse created = PODLINK_INIT(PodlinkCreateSessionResponse);
  CHECK_OK(LocalMasterCreateSession(client, NULL,
                                    REQUEST(PodlinkCreateSessionRequest, .graph_def = SPAN(graph)),
                                    &created, ERROR));
  snprintf(session, sizeof session, "%s", created.session_handle);
  CHECK_OK(PodlinkRelease(created.owner, ERROR));
}

static void shut_down(PodlinkMaster master, int callees) {
  CHECK_OK(PodlinkRelease(master, ERROR));
  CHECK_EVENTUALLY(destroyed == callees);
  CHECK_FAILS(LocalMasterCloseSession(client, NULL, session, ERROR), PODLINK_UNAVAILABLE,
              "shut down");
  CHECK_OK(PodlinkRelease(client, ERROR));
}

static int64_t take_number(PodlinkStepResult *result) {
  CHECK_EQ(result->values.count, 1);
  int64_t number = first_number(&result->values);
  CHECK_OK(PodlinkRelease(result->owner, ERROR));
  return number;
}

static int64_t step(int64_t x) {
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  CHECK_OK(LocalMasterRunStep(client, NULL,
                              REQUEST(PodlinkRunStepRequest, .session_handle = session,
                                      .signature = {.feeds = NAMES("x"), .fetches = NAMES("y")},
                                      .values = ONE_VALUE(&NUMBER(&x))),
                              &result, ERROR));
  return take_number(&result);
}

static PodlinkCode run_target(const char *name, const PodlinkCallOptions *options,
                              PodlinkError *error) {
  return LocalMasterRunStep(
      client, options,
      REQUEST(PodlinkRunStepRequest, .session_handle = session, .signature.targets = NAMES(name)),
      &PODLINK_INIT(PodlinkStepResult), error);
}

static void steps_run_the_hosts_functions(void) {
  PodlinkMaster master = default_master(0);
  open_session(master, GRAPH);
  CHECK_EQ(step(7), 49);
  CHECK_EQ(pthread_equal(last_thread, pthread_self()) != 0, !fabric);
  CHECK_FAILS(run_target("bad", NULL, ERROR), PODLINK_OUT_OF_RANGE, "function \"fail\": no good");

  PodlinkExtendSessionResponse extended = PODLINK_INIT(PodlinkExtendSessionResponse);
  CHECK_OK(LocalMasterExtendSession(client, NULL,
                                    REQUEST(PodlinkExtendSessionRequest, .session_handle = session,
                                            .graph_def = SPAN("z = square(y)")),
                                    &extended, ERROR));
  CHECK_EQ(extended.new_graph_version, 1);
  PodlinkMakeCallableResponse made = PODLINK_INIT(PodlinkMakeCallableResponse);
  CHECK_OK(
      LocalMasterMakeCallable(client, NULL,
                              REQUEST(PodlinkPrepareRequest, .session_handle = session,
                                      .signature = {.feeds = NAMES("x"), .fetches = NAMES("z")}),
                              &made, ERROR));
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  int64_t x = 3;
  CHECK_OK(LocalMasterRunCallable(client, NULL,
                                  REQUEST(PodlinkRunCallableRequest, .session_handle = session,
                                          .handle = made.handle, .values = ONE_VALUE(&NUMBER(&x))),
                                  &result, ERROR));
  CHECK_EQ(take_number(&result), 81);
  shut_down(master, 4);
}

static void a_lent_feed_is_shared_and_always_given_back(void) {
  PodlinkMaster master = default_master(0);
  open_session(master, GRAPH);
  int64_t x = 5;
  _Atomic uint64_t returned = 0;
  PodlinkTensor lent = NUMBER(&x);
  lent.release = PodlinkCountRelease;
  lent.release_context = (void *)&returned;
  PodlinkRunStepRequest *request = REQUEST(
      PodlinkRunStepRequest, .session_handle = session,
      .signature = {.feeds = NAMES("x"), .fetches = NAMES("same")}, .values = ONE_VALUE(&lent));
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  CHECK_OK(LocalMasterRunStep(client, NULL, request, &result, ERROR));
  if (!fabric) CHECK(result.values.batches[0].tensors[0].data == &x && returned == 0);
  CHECK_EQ(take_number(&result), 5);
  CHECK_EVENTUALLY(returned == 1);

  CHECK_FAILS(LocalMasterRunStep(0, NULL, request, &result, ERROR), PODLINK_INVALID_ARGUMENT,
              "handle");
  CHECK_FAILS(LocalMasterRunStep(client, NULL, request, NULL, ERROR), PODLINK_INVALID_ARGUMENT,
              "response");
  request->signature.fetches = NAMES(NULL);
  CHECK_FAILS(LocalMasterRunStep(client, NULL, request, &result, ERROR), PODLINK_INVALID_ARGUMENT,
              "name 0 of fetches");
  CHECK_EQ(returned, 4);
  shut_down(master, 4);
}

static void *run_until_cancelled(void *options) {
  CHECK_FAILS(run_target("wait", options, ERROR), PODLINK_CANCELLED, "");
  return NULL;
}

static void limits_cancellations_and_shutdown_reach_the_function(void) {
  PodlinkMaster master = default_master(0);
  open_session(master, GRAPH);
  PodlinkCallOptions options = PODLINK_INIT(PodlinkCallOptions);
  CHECK_OK(PodlinkCancellationCreate(&options.cancellation, ERROR));
  pthread_t thread;
  pthread_create(&thread, NULL, run_until_cancelled, &options);
  CHECK_EVENTUALLY(blocked == 1);
  CHECK_OK(PodlinkCancel(options.cancellation, ERROR));
  pthread_join(thread, NULL);
  CHECK_EVENTUALLY(interruption == PODLINK_CANCELLED);
  run_until_cancelled(&options);
  CHECK_EQ(blocked, 1);
  CHECK_OK(PodlinkRelease(options.cancellation, ERROR));

  /* On a busy machine the limit may pass before the function has begun. */
  while (blocked == 1)
    CHECK_FAILS(run_target("wait", REQUEST(PodlinkCallOptions, .timeout_us = 30000), ERROR),
                PODLINK_DEADLINE_EXCEEDED, "deadline");
  CHECK_EVENTUALLY(interruption == PODLINK_DEADLINE_EXCEEDED);

  int before = blocked;
  pthread_create(&thread, NULL, run_until_cancelled, NULL);
  CHECK_EVENTUALLY(blocked > before);
  CHECK_OK(PodlinkRelease(master, ERROR));
  pthread_join(thread, NULL);
  shut_down(0, 4);
}

static void *dispatch(void *dispatcher) {
  while (PodlinkDispatcherRun(*(PodlinkDispatcher *)dispatcher, PODLINK_FOREVER, 0, NULL) ==
         PODLINK_OK)
    continue;
  return NULL;
}

static void a_dispatcher_lends_its_thread_to_peers_calls(void) {
  PodlinkDispatcher dispatcher;
  CHECK_OK(PodlinkDispatcherCreate(&dispatcher, ERROR));
  pthread_t thread;
  pthread_create(&thread, NULL, dispatch, &dispatcher);
  PodlinkMaster master = default_master(dispatcher);
  open_session(master, GRAPH);
  CHECK_EQ(step(4), 16);
  CHECK(pthread_equal(last_thread, fabric ? thread : pthread_self()));
  shut_down(master, 4);
  CHECK_OK(PodlinkRelease(dispatcher, ERROR));
  pthread_join(thread, NULL);
}

/* An executor whose graph is a factor, in digits. Each step leaves an entry in a response cache. */
static PodlinkResponseCache cache;
static atomic_int plans, closed_graphs, ended_steps, fed_so_far;

static void ignore_answer(const PodlinkTensor *tensor, bool dead, const PodlinkError *status,
                          void *data) {
  (void)tensor, (void)dead, (void)status, (void)data;
}

CALLBACK(open_factor, PodlinkCreateSessionRequest) {
  uintptr_t factor = (uintptr_t)(*(const char *)request->graph_def.data - '0');
  return PodlinkCallReply(call, REQUEST(PodlinkExecutorState, .state = factor), error);
}

CALLBACK(plan_factor, PodlinkGraphRequest) {
  return PodlinkCallReply(call, REQUEST(PodlinkExecutorState, .state = 100 * (uintptr_t)++plans),
                          error);
}

CALLBACK(run_factor, PodlinkStepRequest) {
  CHECK_EQ(request->step_id >> 56, 1);
  QueueRequest(cache, (int64_t)request->step_id, (int64_t)request->step_id, ignore_answer, NULL);
  if (request->signature.targets.count) return PODLINK_DATA_LOSS;
  if (request->values.count) fed_so_far = (int)first_number(&request->values);
  if (!request->signature.fetches.count) return PODLINK_OK;
  CHECK(strcmp(request->signature.fetches.names[0], "y") == 0);
  return reply_number(call, (int64_t)(request->plan + request->graph * (uintptr_t)fed_so_far),
                      error);
}

CALLBACK(check_factor, PodlinkStepRequest) {
  CHECK(request->partial);
  return fed_so_far || request->values.count
             ? PODLINK_OK
             : PodlinkErrorSet(error, PODLINK_INVALID_ARGUMENT, "feed x first");
}

CALLBACK(end_factor_step, PodlinkStepRequest) {
  ended_steps++;
  return CleanEntriesForStep(cache, (int64_t)request->step_id, error);
}

CALLBACK(close_factor, PodlinkGraphRequest) {
  closed_graphs += (int)request->graph;
  return PODLINK_OK;
}

CALLBACK(list_factor_devices, PodlinkCreateSessionRequest) {
  PodlinkDevice npu = {"/job:worker/task:0/device:NPU:0", "NPU", 64};
  return PodlinkCallReply(
      call, REQUEST(PodlinkListDevicesResponse, .remote_devices = &npu, .remote_count = 1), error);
}

CALLBACK(refuse_reset, PodlinkResetRequest) {
  return PodlinkErrorSet(error, PODLINK_PERMISSION_DENIED, request->containers.names[0]);
}

static void a_hosts_executor_sees_opaque_graphs(void) {
  PodlinkExecutor *executor =
      REQUEST(PodlinkExecutor, .callee = CALLEE, .open = open_factor, .plan = plan_factor,
              .run = run_factor, .check_part = check_factor, .end_step = end_factor_step,
              .close = close_factor, .list_devices = list_factor_devices, .reset = refuse_reset);
  PodlinkMaster master;
  destroyed = plans = closed_graphs = ended_steps = 0;
  CHECK_OK(PodlinkResponseCacheCreate(NULL, &cache, ERROR));
  CHECK_OK(
      PodlinkMasterCreate(REQUEST(PodlinkMasterOptions, .executor = executor), &master, ERROR));
  open_session(master, "3");
  CHECK_EQ(step(2), 106);
  CHECK_EQ(step(5), 115);
  CHECK_FAILS(run_target("t", NULL, ERROR), PODLINK_DATA_LOSS, "DATA_LOSS");
  CHECK_EQ(ended_steps, 3);
  CHECK_FAILS(LocalMasterExtendSession(
                  client, NULL, REQUEST(PodlinkExtendSessionRequest, .session_handle = session),
                  &PODLINK_INIT(PodlinkExtendSessionResponse), ERROR),
              PODLINK_UNIMPLEMENTED, "extend session");

  PodlinkPartialRunSetupResponse run = PODLINK_INIT(PodlinkPartialRunSetupResponse);
  CHECK_OK(
      LocalMasterPartialRunSetup(client, NULL,
                                 REQUEST(PodlinkPrepareRequest, .session_handle = session,
                                         .signature = {.feeds = NAMES("x"), .fetches = NAMES("y")}),
                                 &run, ERROR));
  int64_t x = 9;
  fed_so_far = 0;
  PodlinkRunStepRequest *fetch =
      REQUEST(PodlinkRunStepRequest, .session_handle = session, .signature.fetches = NAMES("y"),
              .partial_run_handle = run.partial_run_handle);
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  CHECK_FAILS(LocalMasterRunStep(client, NULL, fetch, &result, ERROR), PODLINK_INVALID_ARGUMENT,
              "feed x first");
  CHECK_OK(LocalMasterRunStep(
      client, NULL,
      REQUEST(PodlinkRunStepRequest, .session_handle = session, .signature.feeds = NAMES("x"),
              .values = ONE_VALUE(&NUMBER(&x)), .partial_run_handle = run.partial_run_handle),
      &result, ERROR));
  CHECK_EQ(ended_steps, 3);
  CHECK_OK(LocalMasterRunStep(client, NULL, fetch, &result, ERROR));
  CHECK(result.metadata.size == 9 && memcmp(result.metadata.data, "took 1 ns", 9) == 0);
  CHECK_EQ(take_number(&result), 127);
  CHECK_OK(PodlinkRelease(run.owner, ERROR));
  PodlinkResponseCacheStats stats = PODLINK_INIT(PodlinkResponseCacheStats);
  CHECK_OK(PodlinkResponseCacheGetStats(cache, &stats, ERROR));
  CHECK(ended_steps == 4 && stats.size == 0);

  PodlinkListDevicesResponse devices = PODLINK_INIT(PodlinkListDevicesResponse);
  CHECK_OK(LocalMasterListDevices(client, NULL, NULL, &devices, ERROR));
  CHECK(devices.local_count == 0 && devices.remote_count == 1);
  CHECK(strcmp(devices.remote_devices->type, "NPU") == 0 &&
        devices.remote_devices->memory_bytes == 64);
  CHECK_OK(PodlinkRelease(devices.owner, ERROR));
  CHECK_FAILS(LocalMasterReset(client, NULL,
                               REQUEST(PodlinkResetRequest, .containers = NAMES("tables")), ERROR),
              PODLINK_PERMISSION_DENIED, "tables");
  CHECK_EQ(closed_graphs, 3);
  shut_down(master, 1);
  CHECK_OK(PodlinkRelease(cache, ERROR));
}

/* A master that answers from its requests. */
CALLBACK(own_create, PodlinkCreateSessionRequest) {
  char name[32];
  snprintf(name, sizeof name, "of %.*s", (int)request->graph_def.size,
           (const char *)request->graph_def.data);
  return PodlinkCallReply(call, REQUEST(PodlinkCreateSessionResponse, .session_handle = name),
                          error);
}

CALLBACK(own_extend, PodlinkExtendSessionRequest) {
  int64_t left_us;
  CHECK_OK(PodlinkCallTimeLeft(call, &left_us, ERROR));
  CHECK(left_us > 0 && left_us <= TIMEOUT_US);
  return PodlinkCallReply(call,
                          REQUEST(PodlinkExtendSessionResponse,
                                  .new_graph_version = request->current_graph_version + 10),
                          error);
}

CALLBACK(own_step, PodlinkRunStepRequest) {
  last_thread = pthread_self();
  CHECK(strcmp(request->session_handle, "of mine") == 0);
  return reply_number(call, request->values.count ? -first_number(&request->values) : 0, error);
}

CALLBACK(own_setup, PodlinkPrepareRequest) {
  return PodlinkCallReply(call,
                          REQUEST(PodlinkPartialRunSetupResponse,
                                  .partial_run_handle = request->signature.targets.names[0]),
                          error);
}

CALLBACK(own_close, char) { return PodlinkErrorSet(error, PODLINK_ABORTED, request); }

CALLBACK(own_devices, char) { return PODLINK_OK; /* but forgets to reply */ }

CALLBACK(own_make, PodlinkPrepareRequest) {
  return PodlinkCallReply(call, REQUEST(PodlinkMakeCallableResponse, .handle = request->request_id),
                          error);
}

CALLBACK(own_callable, PodlinkRunCallableRequest) {
  return reply_number(call, request->handle, error);
}

CALLBACK(own_release, PodlinkReleaseCallableRequest) { return (PodlinkCode)request->handle; }

static PodlinkMaster own_master(PodlinkCallee callee, __typeof__(own_create) *create) {
  PodlinkMaster master;
  destroyed = 0;
  CHECK_OK(PodlinkMasterFromMethods(
      &(PodlinkMasterMethods){sizeof(PodlinkMasterMethods), callee, create, own_extend, own_step,
                              own_setup, own_close, own_devices, refuse_reset, own_make,
                              own_callable, own_release},
      &master, ERROR));
  return master;
}

static void a_hosts_master_gets_every_method(void) {
  PodlinkMaster master = own_master(CALLEE, own_create);
  open_session(master, "mine");
  CHECK_EQ(step(6), -6);
  CHECK_EQ(pthread_equal(last_thread, pthread_self()) != 0, !fabric);
  CHECK_FAILS(run_target("t", NULL, ERROR), PODLINK_INTERNAL,
              "0 values were fetched, but 1 came back");

  PodlinkExtendSessionResponse extended = PODLINK_INIT(PodlinkExtendSessionResponse);
  CHECK_OK(LocalMasterExtendSession(
      client, REQUEST(PodlinkCallOptions, .timeout_us = TIMEOUT_US),
      REQUEST(PodlinkExtendSessionRequest, .session_handle = session, .current_graph_version = 2),
      &extended, ERROR));
  CHECK_EQ(extended.new_graph_version, 12);
  PodlinkPrepareRequest *prepare = REQUEST(PodlinkPrepareRequest, .session_handle = session,
                                           .signature.targets = NAMES("t"), .request_id = 44);
  PodlinkPartialRunSetupResponse run = PODLINK_INIT(PodlinkPartialRunSetupResponse);
  CHECK_OK(LocalMasterPartialRunSetup(client, NULL, prepare, &run, ERROR));
  CHECK(strcmp(run.partial_run_handle, "t") == 0);
  CHECK_OK(PodlinkRelease(run.owner, ERROR));
  PodlinkMakeCallableResponse made = PODLINK_INIT(PodlinkMakeCallableResponse);
  CHECK_OK(LocalMasterMakeCallable(client, NULL, prepare, &made, ERROR));
  PodlinkStepResult result = PODLINK_INIT(PodlinkStepResult);
  CHECK_OK(LocalMasterRunCallable(
      client, NULL,
      REQUEST(PodlinkRunCallableRequest, .session_handle = session, .handle = made.handle), &result,
      ERROR));
  CHECK_EQ(take_number(&result), 44);
  CHECK_FAILS(
      LocalMasterReleaseCallable(client, NULL,
                                 REQUEST(PodlinkReleaseCallableRequest, .session_handle = session,
                                         .handle = PODLINK_NOT_FOUND),
                                 ERROR),
      PODLINK_NOT_FOUND, "release callable");
  CHECK_FAILS(
      LocalMasterListDevices(client, NULL, NULL, &PODLINK_INIT(PodlinkListDevicesResponse), ERROR),
      PODLINK_INTERNAL, "without PodlinkCallReply");
  CHECK_FAILS(LocalMasterReset(client, NULL,
                               REQUEST(PodlinkResetRequest, .containers = NAMES("tables")), ERROR),
              PODLINK_PERMISSION_DENIED, "tables");
  CHECK_FAILS(LocalMasterCloseSession(client, NULL, session, ERROR), PODLINK_ABORTED, "of mine");
  shut_down(master, 1);
}

static char config[8 << 20];

CALLBACK(compare_config, PodlinkCreateSessionRequest) {
  CHECK_EQ(request->config.size, sizeof config);
  CHECK(memcmp(request->config.data, config, sizeof config) == 0);
  return PodlinkErrorSet(error, PODLINK_ABORTED, "compared");
}

/* Go maps new heap for it on a thread of its own, which ThreadSanitizer takes for a write. */
static void a_large_config_reaches_a_thread_of_the_host(void) {
  memset(config, 'c', sizeof config);
  PodlinkCallee callee = CALLEE;
  CHECK_OK(PodlinkDispatcherCreate(&callee.dispatcher, ERROR));
  pthread_t thread;
  pthread_create(&thread, NULL, dispatch, &callee.dispatcher);
  PodlinkMaster master = own_master(callee, compare_config);
  client = connect_to(master);
  CHECK_FAILS(
      LocalMasterCreateSession(
          client, NULL, REQUEST(PodlinkCreateSessionRequest, .config = {config, sizeof config}),
          &PODLINK_INIT(PodlinkCreateSessionResponse), ERROR),
      PODLINK_ABORTED, "compared");
  shut_down(master, 1);
  CHECK_OK(PodlinkRelease(callee.dispatcher, ERROR));
  pthread_join(thread, NULL);
}

static void a_peer_calls_an_exposed_function(void) {
  PodlinkExposure exposure;
  PodlinkPeer peer;
  destroyed = 0;
  CHECK_OK(
      PodlinkNodeExpose(server, &(PodlinkFunction){"square", square, CALLEE}, &exposure, ERROR));
  CHECK_OK(PodlinkNodeLink(caller, address.data, TIMEOUT_US, 0, &peer, ERROR));
  int64_t x = 12;
  PodlinkBatchList inputs = ONE_VALUE(&NUMBER(&x)), outputs;
  CHECK_OK(PodlinkPeerCall(peer, "square", &inputs, TIMEOUT_US, 0, &outputs, ERROR));
  CHECK_EQ(first_number(&outputs), 144);
  CHECK_OK(PodlinkRelease(outputs.owner, ERROR));
  CHECK_OK(PodlinkRelease(exposure, ERROR));
  CHECK_EQ(destroyed, 1);
  CHECK_FAILS(PodlinkPeerCall(peer, "square", &inputs, TIMEOUT_US, 0, &outputs, ERROR),
              PODLINK_NOT_FOUND, "square");
  CHECK_OK(PodlinkRelease(peer, ERROR));
}

static void targets_are_registered_once_and_end_with_their_master(void) {
  PodlinkMaster master = default_master(0);
  CHECK_FAILS(LocalMasterLookup("t", &client, ERROR), PODLINK_NOT_FOUND, "\"t\"");
  CHECK_OK(LocalMasterRegister("t", master, 0, ERROR));
  CHECK_FAILS(LocalMasterRegister("t", master, 0, ERROR), PODLINK_ALREADY_EXISTS, "\"t\"");
  CHECK_OK(LocalMasterUnregister("t", ERROR));
  CHECK_FAILS(LocalMasterUnregister("t", ERROR), PODLINK_NOT_FOUND, "\"t\"");
  CHECK_OK(LocalMasterRegister("t", master, 0, ERROR));
  CHECK_OK(LocalMasterLookup("t", &client, ERROR));
  shut_down(master, 4);
  CHECK_FAILS(LocalMasterLookup("t", &client, ERROR), PODLINK_NOT_FOUND, "\"t\"");
}

int main(void) {
  RUN(targets_are_registered_once_and_end_with_their_master);
  const char *fabrics[] = {NULL, "auto", "shm", "tcp"};
  for (size_t i = 0; i < COUNT(fabrics); i++) {
    fabric = fabrics[i];
    PodlinkNodeOptions *options = REQUEST(PodlinkNodeOptions, .listen = "127.0.0.1:0",
                                          .fabric = fabric, .peer_timeout_us = TIMEOUT_US);
    CHECK_OK(PodlinkNodeCreate(options, &server, ERROR));
    CHECK_OK(PodlinkNodeCreate(options, &caller, ERROR));
    CHECK_OK(PodlinkNodeAddress(server, &address, ERROR));
    printf("%s\n", fabric ? fabric : "local");
    RUN(steps_run_the_hosts_functions);
    RUN(a_lent_feed_is_shared_and_always_given_back);
    RUN(limits_cancellations_and_shutdown_reach_the_function);
    RUN(a_dispatcher_lends_its_thread_to_peers_calls);
    RUN(a_hosts_executor_sees_opaque_graphs);
    RUN(a_hosts_master_gets_every_method);
    if (fabric) RUN(a_large_config_reaches_a_thread_of_the_host);
    if (fabric) RUN(a_peer_calls_an_exposed_function);
    CHECK_OK(PodlinkRelease(caller, ERROR));
    CHECK_OK(PodlinkRelease(server, ERROR));
    CHECK_OK(PodlinkRelease(address.owner, ERROR));
  }
  return 0;
}
