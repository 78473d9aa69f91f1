/* Masters: sessions that hold graphs, and steps that run them, in this process or on another node.
 * Also single functions that a node exposes to its peers.
 *
 * What is fed or fetched under one name is a value: a PodlinkBatch, usually of one tensor. Values
 * enter and leave by the rules of tensor.h, so within a process one that is shared or lent is never
 * copied. The library changes no request. */
#ifndef PODLINK_MASTER_H
#define PODLINK_MASTER_H

#include "podlink/link.h"
#include "podlink/node.h"
#include "podlink/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Requests and responses. Release the `owner` of a response from the library. ---- */

typedef struct PodlinkSpan {
  const void *data;
  size_t size;
} PodlinkSpan;

typedef struct PodlinkNames {
  const char *const *names;
  size_t count;
} PodlinkNames;

/* What a step is given, what it gives back, and what else it runs. At most 65,536 names in all. */
typedef struct PodlinkSignature {
  PodlinkNames feeds, fetches, targets;
} PodlinkSignature;

typedef struct PodlinkCreateSessionRequest {
  size_t struct_size;
  PodlinkSpan graph_def; /* only the executor reads the three spans */
  PodlinkSpan config;
  PodlinkSpan cluster;         /* workers that the session brings, if it does */
  PodlinkNames device_filters; /* such as "/job:worker/task:1" */
  const char *target;          /* may be NULL */
} PodlinkCreateSessionRequest;

typedef struct PodlinkCreateSessionResponse {
  size_t struct_size;
  const char *session_handle;
  int64_t graph_version;
  PodlinkHandle owner;
} PodlinkCreateSessionResponse;

typedef struct PodlinkExtendSessionRequest {
  size_t struct_size;
  const char *session_handle;
  PodlinkSpan graph_def;
  int64_t current_graph_version;
} PodlinkExtendSessionRequest;

typedef struct PodlinkExtendSessionResponse {
  size_t struct_size;
  int64_t new_graph_version;
} PodlinkExtendSessionResponse;

typedef struct PodlinkRunStepRequest {
  size_t struct_size;
  const char *session_handle;
  PodlinkSignature signature;
  PodlinkBatchList values;        /* one for each feed */
  PodlinkSpan options;            /* for the executor */
  const char *partial_run_handle; /* NULL or empty for a whole step */
  int64_t request_id;             /* unless 0, one of the last 10,000 gives PODLINK_ABORTED */
} PodlinkRunStepRequest;

/* The response of a step or a function. */
typedef struct PodlinkStepResult {
  size_t struct_size;
  PodlinkBatchList values; /* one for each fetch, in the order of the request */
  PodlinkSpan metadata;    /* from the executor */
  PodlinkHandle owner;     /* of both, so the same as values.owner if there are values */
} PodlinkStepResult;

/* Asks for a partial run or a callable. */
typedef struct PodlinkPrepareRequest {
  size_t struct_size;
  const char *session_handle;
  PodlinkSignature signature;
  PodlinkSpan options; /* given to the executor with each of a callable's steps */
  int64_t request_id;
} PodlinkPrepareRequest;

typedef struct PodlinkPartialRunSetupResponse {
  size_t struct_size;
  const char *partial_run_handle;
  PodlinkHandle owner;
} PodlinkPartialRunSetupResponse;

typedef struct PodlinkMakeCallableResponse {
  size_t struct_size;
  int64_t handle;
} PodlinkMakeCallableResponse;

typedef struct PodlinkRunCallableRequest {
  size_t struct_size;
  const char *session_handle;
  int64_t handle;
  PodlinkBatchList values;
  int64_t request_id;
} PodlinkRunCallableRequest;

typedef struct PodlinkReleaseCallableRequest {
  size_t struct_size;
  const char *session_handle;
  int64_t handle;
} PodlinkReleaseCallableRequest;

typedef struct PodlinkResetRequest {
  size_t struct_size;
  PodlinkNames containers; /* none stands for the default one */
  PodlinkNames device_filters;
} PodlinkResetRequest;

typedef struct PodlinkDevice {
  const char *name; /* such as "/job:worker/replica:0/task:1/device:CPU:0" */
  const char *type;
  int64_t memory_bytes;
} PodlinkDevice;

typedef struct PodlinkListDevicesResponse {
  size_t struct_size;
  const PodlinkDevice *local_devices;
  size_t local_count;
  const PodlinkDevice *remote_devices;
  size_t remote_count;
  PodlinkHandle owner;
} PodlinkListDevicesResponse;

/* ---- Calling a master ---- */

/* A client of a master, in this process or not. Releasing it closes no session and ends no call. */
typedef PodlinkHandle PodlinkLocalMaster;

/* May be NULL. A call to a master in this process runs on the caller's thread. At its limit it is
 * cancelled, and returns once the host's code has. A call to another node returns at its limit. */
typedef struct PodlinkCallOptions {
  size_t struct_size;
  int64_t timeout_us; /* 0 for the master's default; negative for no limit */
  PodlinkCancellation cancellation;
  /* For a host that handles signals on the calling thread. While a call in this process waits for
   * another, such as one that plans, it asks this every 25 ms. True gives PODLINK_CANCELLED. */
  bool (*interrupted)(void *context);
  void *context;
} PodlinkCallOptions;

/* In the calls below, a session that is unknown or closed gives PODLINK_ABORTED, and a master that
 * has shut down or is out of reach PODLINK_UNAVAILABLE. A remote call never runs twice. A session
 * on another node is closed when the link of its creator is lost for good. */

PODLINK_API PodlinkCode LocalMasterCreateSession(PodlinkLocalMaster client,
                                                 const PodlinkCallOptions *options,
                                                 const PodlinkCreateSessionRequest *request,
                                                 PodlinkCreateSessionResponse *response,
                                                 PodlinkError *error);

/* A wrong version gives PODLINK_ABORTED. An extension cannot be undone, so a remote one waits up to
 * a second past its limit to hear what became of it, and then gives PODLINK_UNKNOWN. */
PODLINK_API PodlinkCode LocalMasterExtendSession(PodlinkLocalMaster client,
                                                 const PodlinkCallOptions *options,
                                                 const PodlinkExtendSessionRequest *request,
                                                 PodlinkExtendSessionResponse *response,
                                                 PodlinkError *error);

/* Runs a step, or a part of a partial run. Steps of one session may run at the same time. */
PODLINK_API PodlinkCode LocalMasterRunStep(PodlinkLocalMaster client,
                                           const PodlinkCallOptions *options,
                                           const PodlinkRunStepRequest *request,
                                           PodlinkStepResult *response, PodlinkError *error);

/* Opens a step that ends when each feed and fetch has been used once, or when running it fails. */
PODLINK_API PodlinkCode LocalMasterPartialRunSetup(PodlinkLocalMaster client,
                                                   const PodlinkCallOptions *options,
                                                   const PodlinkPrepareRequest *request,
                                                   PodlinkPartialRunSetupResponse *response,
                                                   PodlinkError *error);

/* Cancels the session's steps and waits for them. Past its limit it goes on in the background. */
PODLINK_API PodlinkCode LocalMasterCloseSession(PodlinkLocalMaster client,
                                                const PodlinkCallOptions *options,
                                                const char *session_handle, PodlinkError *error);

/* Lists a session's devices, or for NULL or "" those of the master and its workers. An unknown
 * session gives PODLINK_INVALID_ARGUMENT. */
PODLINK_API PodlinkCode LocalMasterListDevices(PodlinkLocalMaster client,
                                               const PodlinkCallOptions *options,
                                               const char *session_handle,
                                               PodlinkListDevicesResponse *response,
                                               PodlinkError *error);

/* Closes every session, and has the executor clear containers. Past its limit it goes on in the
 * background. */
PODLINK_API PodlinkCode LocalMasterReset(PodlinkLocalMaster client,
                                         const PodlinkCallOptions *options,
                                         const PodlinkResetRequest *request, PodlinkError *error);

/* A callable is a signature whose steps take their values by position. */
PODLINK_API PodlinkCode LocalMasterMakeCallable(PodlinkLocalMaster client,
                                                const PodlinkCallOptions *options,
                                                const PodlinkPrepareRequest *request,
                                                PodlinkMakeCallableResponse *response,
                                                PodlinkError *error);

PODLINK_API PodlinkCode LocalMasterRunCallable(PodlinkLocalMaster client,
                                               const PodlinkCallOptions *options,
                                               const PodlinkRunCallableRequest *request,
                                               PodlinkStepResult *response, PodlinkError *error);

/* Releasing twice is no error. */
PODLINK_API PodlinkCode LocalMasterReleaseCallable(PodlinkLocalMaster client,
                                                   const PodlinkCallOptions *options,
                                                   const PodlinkReleaseCallableRequest *request,
                                                   PodlinkError *error);

/* ---- The host's code: functions, executors and masters ----
 *
 * Every callback has the form (context, call, request, error), and may run on several threads at
 * once: the caller's for a call in this process, and otherwise the library's or a dispatcher's. It
 * borrows the request and its values, whose owner the library releases. It gives its response, if
 * it has one, to PodlinkCallReply. It returns PODLINK_OK, or a code that it may describe in
 * `error`. */

/* One run of a callback, until that returns. Do not release it. */
typedef PodlinkHandle PodlinkCall;

/* Takes in the response, of the type that the callback's description names, and ignores its owner.
 * A second reply gives PODLINK_FAILED_PRECONDITION. What is lent to the reply of a peer's call may
 * be read until the peer has it. With a stale `call` the response is not looked at. */
PODLINK_API PodlinkCode PodlinkCallReply(PodlinkCall call, const void *response,
                                         PodlinkError *error);

/* Waits until the call is no longer wanted and returns why, such as PODLINK_CANCELLED or
 * PODLINK_DEADLINE_EXCEEDED. Returns PODLINK_OK if it still is after `timeout_us`, which may be 0.
 */
PODLINK_API PodlinkCode PodlinkCallWait(PodlinkCall call, int64_t timeout_us, PodlinkError *error);

/* The time until the call's deadline, or PODLINK_FOREVER. */
PODLINK_API PodlinkCode PodlinkCallTimeLeft(PodlinkCall call, int64_t *left_us,
                                            PodlinkError *error);

/* Keeps callbacks off the library's threads, for a runtime such as Python's: they wait for a thread
 * of the host to call PodlinkDispatcherRun. Once it is released they fail as PODLINK_UNAVAILABLE,
 * so release it last. */
typedef PodlinkHandle PodlinkDispatcher;

PODLINK_API PodlinkCode PodlinkDispatcherCreate(PodlinkDispatcher *dispatcher, PodlinkError *error);

/* Waits for one callback and runs it. Any number of threads may wait. */
PODLINK_API PodlinkCode PodlinkDispatcherRun(PodlinkDispatcher dispatcher, int64_t timeout_us,
                                             PodlinkCancellation cancellation, PodlinkError *error);

/* A PodlinkReleaseFn that atomically adds 1 to the uint64_t at `counter`. With it, such a runtime
 * can lend tensors and see that they are back without being called. Works in a forked child. */
PODLINK_API void PodlinkCountRelease(void *counter);

/* What the callbacks of one table share. */
typedef struct PodlinkCallee {
  void *context;
  /* May be NULL. Called once after the last callback, unless the table was refused. */
  void (*destroy)(void *context);
  PodlinkDispatcher dispatcher; /* may be 0 */
} PodlinkCallee;

typedef struct PodlinkFunctionRequest {
  size_t struct_size;
  uint64_t step_id;
  PodlinkBatchList inputs;
  int64_t output_count; /* -1 if any number will do */
  bool for_peer;
} PodlinkFunctionRequest;

typedef struct PodlinkFunction {
  const char *name;
  /* Replies with a PodlinkStepResult, unless it has no outputs. */
  PodlinkCode (*run)(void *context, PodlinkCall call, const PodlinkFunctionRequest *request,
                     PodlinkError *error);
  PodlinkCallee callee;
} PodlinkFunction;

/* An executor's own word, perhaps a pointer, for a graph or a plan. Without a reply it is 0. */
typedef struct PodlinkExecutorState {
  size_t struct_size;
  uintptr_t state;
} PodlinkExecutorState;

typedef struct PodlinkGraphRequest {
  size_t struct_size;
  uintptr_t graph;
  PodlinkSpan graph_def;      /* for extend */
  PodlinkSignature signature; /* for plan; sorted, and without repeats */
} PodlinkGraphRequest;

typedef struct PodlinkStepRequest {
  size_t struct_size;
  uintptr_t graph, plan;
  uint64_t step_id; /* the same for all parts of a partial run */
  /* The plan's. A part has its own feeds and fetches, and the targets if it is the last. */
  PodlinkSignature signature;
  PodlinkBatchList values;
  PodlinkSpan options;
  bool partial, for_peer;
} PodlinkStepRequest;

/* Runs graphs that the library does not read. Only `open` and `run` are required. */
typedef struct PodlinkExecutor {
  size_t struct_size;
  PodlinkCallee callee;
  /* Takes a new session's graph. Replies with a PodlinkExecutorState. */
  PodlinkCode (*open)(void *context, PodlinkCall call, const PodlinkCreateSessionRequest *request,
                      PodlinkError *error);
  /* Adds nodes, or fails having changed nothing. Steps may be running. */
  PodlinkCode (*extend)(void *context, PodlinkCall call, const PodlinkGraphRequest *request,
                        PodlinkError *error);
  /* Runs once for each combination of names, and never beside another `plan` or `extend` of its
   * graph. Replies with a PodlinkExecutorState. */
  PodlinkCode (*plan)(void *context, PodlinkCall call, const PodlinkGraphRequest *request,
                      PodlinkError *error);
  /* Runs a step or a part of one. Replies with a PodlinkStepResult, unless nothing is fetched. */
  PodlinkCode (*run)(void *context, PodlinkCall call, const PodlinkStepRequest *request,
                     PodlinkError *error);
  /* Comes before each part, and refuses one with a fetch that needs a feed not yet given. The run
   * then stays open. Without it, partial runs are PODLINK_UNIMPLEMENTED. */
  PodlinkCode (*check_part)(void *context, PodlinkCall call, const PodlinkStepRequest *request,
                            PodlinkError *error);
  /* Ends each step and each partial run, whatever its outcome: the place to clean up on workers.
   * Its result is ignored. */
  PodlinkCode (*end_step)(void *context, PodlinkCall call, const PodlinkStepRequest *request,
                          PodlinkError *error);
  /* Ends a graph and its plans, after their last step. Its result is ignored. */
  PodlinkCode (*close)(void *context, PodlinkCall call, const PodlinkGraphRequest *request,
                       PodlinkError *error);
  /* Reads `cluster`, and may use `device_filters` to skip workers. Replies with a
   * PodlinkListDevicesResponse. Without it there is one local CPU. */
  PodlinkCode (*list_devices)(void *context, PodlinkCall call,
                              const PodlinkCreateSessionRequest *request, PodlinkError *error);
  /* Clears containers on the workers, once all sessions are closed. */
  PodlinkCode (*reset)(void *context, PodlinkCall call, const PodlinkResetRequest *request,
                       PodlinkError *error);
} PodlinkExecutor;

/* A master of the host's own. Each method replies with the response of the LocalMaster function of
 * its name. One that is NULL gives PODLINK_UNIMPLEMENTED. */
typedef struct PodlinkMasterMethods {
  size_t struct_size;
  PodlinkCallee callee;
  PodlinkCode (*create_session)(void *context, PodlinkCall call,
                                const PodlinkCreateSessionRequest *request, PodlinkError *error);
  PodlinkCode (*extend_session)(void *context, PodlinkCall call,
                                const PodlinkExtendSessionRequest *request, PodlinkError *error);
  PodlinkCode (*run_step)(void *context, PodlinkCall call, const PodlinkRunStepRequest *request,
                          PodlinkError *error);
  PodlinkCode (*partial_run_setup)(void *context, PodlinkCall call,
                                   const PodlinkPrepareRequest *request, PodlinkError *error);
  PodlinkCode (*close_session)(void *context, PodlinkCall call, const char *session_handle,
                               PodlinkError *error);
  PodlinkCode (*list_devices)(void *context, PodlinkCall call, const char *session_handle,
                              PodlinkError *error);
  PodlinkCode (*reset)(void *context, PodlinkCall call, const PodlinkResetRequest *request,
                       PodlinkError *error);
  PodlinkCode (*make_callable)(void *context, PodlinkCall call,
                               const PodlinkPrepareRequest *request, PodlinkError *error);
  PodlinkCode (*run_callable)(void *context, PodlinkCall call,
                              const PodlinkRunCallableRequest *request, PodlinkError *error);
  PodlinkCode (*release_callable)(void *context, PodlinkCall call,
                                  const PodlinkReleaseCallableRequest *request,
                                  PodlinkError *error);
} PodlinkMasterMethods;

/* ---- Making a master, and finding one ---- */

/* Releasing a master unregisters it, and later calls give PODLINK_UNAVAILABLE. The library's own
 * also closes its sessions, and waits half a second for their steps. Callbacks may outlast the
 * release; their `destroy` says when they are over. */
typedef PodlinkHandle PodlinkMaster;

typedef struct PodlinkMasterOptions {
  size_t struct_size;
  /* Either an executor, or the functions that the default executor's graphs may call. Those graphs
   * are text, such as "input x\ny = square(x)"; see docs/master.md. Both are copied. */
  const PodlinkExecutor *executor;
  const PodlinkFunction *functions;
  size_t function_count;
  int64_t session_gc_us; /* if positive, a session that is unused for longer is closed */
} PodlinkMasterOptions;

/* Makes the library's own master, which keeps sessions and leaves graphs to an executor. */
PODLINK_API PodlinkCode PodlinkMasterCreate(const PodlinkMasterOptions *options,
                                            PodlinkMaster *master, PodlinkError *error);

/* Makes a master of the host's methods, which are copied. */
PODLINK_API PodlinkCode PodlinkMasterFromMethods(const PodlinkMasterMethods *methods,
                                                 PodlinkMaster *master, PodlinkError *error);

/* Counts of sessions and steps, as a JSON object. It is empty for a host's own master. */
PODLINK_API PodlinkCode PodlinkMasterStats(PodlinkMaster master, PodlinkBytes *json,
                                           PodlinkError *error);

/* Makes a client, with no default limit, without registering the master. */
PODLINK_API PodlinkCode PodlinkMasterClient(PodlinkMaster master, PodlinkLocalMaster *client,
                                            PodlinkError *error);

/* Names a master for the whole process. The first registration of a target stands, and a later one
 * gives PODLINK_ALREADY_EXISTS. A default of 0 or less is no limit. */
PODLINK_API PodlinkCode LocalMasterRegister(const char *target, PodlinkMaster master,
                                            int64_t default_timeout_us, PodlinkError *error);

/* Frees a target, or gives PODLINK_NOT_FOUND. Clients that were looked up go on working. */
PODLINK_API PodlinkCode LocalMasterUnregister(const char *target, PodlinkError *error);

/* Makes a client of the master with exactly that target, or gives PODLINK_NOT_FOUND. */
PODLINK_API PodlinkCode LocalMasterLookup(const char *target, PodlinkLocalMaster *client,
                                          PodlinkError *error);

/* Offers a master to the node's peers in place of any earlier one, or none for 0. While it is
 * served, it is also registered under the node's address. */
PODLINK_API PodlinkCode PodlinkNodeServeMaster(PodlinkNode node, PodlinkMaster master,
                                               int64_t default_timeout_us, PodlinkError *error);

/* LocalMasterLookup if this process has registered `target`. Otherwise that is the address of a
 * node, perhaps after "grpc://", and this tries to link to it until the time is up. */
PODLINK_API PodlinkCode PodlinkNodeConnectMaster(PodlinkNode node, const char *target,
                                                 int64_t timeout_us,
                                                 PodlinkCancellation cancellation,
                                                 PodlinkLocalMaster *client, PodlinkError *error);

/* Whether the client's calls go straight to a master in this process. */
PODLINK_API PodlinkCode PodlinkLocalMasterIsLocal(PodlinkLocalMaster client, bool *local,
                                                  PodlinkError *error);

/* ---- Functions without a master ---- */

/* Releasing it withdraws the function. Calls that have begun run to their end. */
typedef PodlinkHandle PodlinkExposure;

/* Lets the node's peers call a function by its name. A name in use gives PODLINK_ALREADY_EXISTS. */
PODLINK_API PodlinkCode PodlinkNodeExpose(PodlinkNode node, const PodlinkFunction *function,
                                          PodlinkExposure *exposure, PodlinkError *error);

/* Runs a function that the peer exposes, at most once, or gives PODLINK_NOT_FOUND. The time-out and
 * the cancellation reach the function. Release outputs->owner. */
PODLINK_API PodlinkCode PodlinkPeerCall(PodlinkPeer peer, const char *name,
                                        const PodlinkBatchList *inputs, int64_t timeout_us,
                                        PodlinkCancellation cancellation, PodlinkBatchList *outputs,
                                        PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
