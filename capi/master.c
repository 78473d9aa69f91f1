#include "wrapper.h"

PodlinkCode LocalMasterCreateSession(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                     const PodlinkCreateSessionRequest *request,
                                     PodlinkCreateSessionResponse *response, PodlinkError *error) {
  return CALL_GO(goLocalMasterCreateSession(client, options, request, response, error));
}

PodlinkCode LocalMasterExtendSession(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                     const PodlinkExtendSessionRequest *request,
                                     PodlinkExtendSessionResponse *response, PodlinkError *error) {
  return CALL_GO(goLocalMasterExtendSession(client, options, request, response, error));
}

PodlinkCode LocalMasterRunStep(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                               const PodlinkRunStepRequest *request, PodlinkStepResult *response,
                               PodlinkError *error) {
  return CALL_GO(goLocalMasterRunStep(client, options, request, response, error));
}

PodlinkCode LocalMasterPartialRunSetup(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                       const PodlinkPrepareRequest *request,
                                       PodlinkPartialRunSetupResponse *response,
                                       PodlinkError *error) {
  return CALL_GO(goLocalMasterPartialRunSetup(client, options, request, response, error));
}

PodlinkCode LocalMasterCloseSession(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                    const char *session_handle, PodlinkError *error) {
  return CALL_GO(goLocalMasterCloseSession(client, options, session_handle, error));
}

PodlinkCode LocalMasterListDevices(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                   const char *session_handle, PodlinkListDevicesResponse *response,
                                   PodlinkError *error) {
  return CALL_GO(goLocalMasterListDevices(client, options, session_handle, response, error));
}

PodlinkCode LocalMasterReset(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                             const PodlinkResetRequest *request, PodlinkError *error) {
  return CALL_GO(goLocalMasterReset(client, options, request, error));
}

PodlinkCode LocalMasterMakeCallable(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                    const PodlinkPrepareRequest *request,
                                    PodlinkMakeCallableResponse *response, PodlinkError *error) {
  return CALL_GO(goLocalMasterMakeCallable(client, options, request, response, error));
}

PodlinkCode LocalMasterRunCallable(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                   const PodlinkRunCallableRequest *request,
                                   PodlinkStepResult *response, PodlinkError *error) {
  return CALL_GO(goLocalMasterRunCallable(client, options, request, response, error));
}

PodlinkCode LocalMasterReleaseCallable(PodlinkLocalMaster client, const PodlinkCallOptions *options,
                                       const PodlinkReleaseCallableRequest *request,
                                       PodlinkError *error) {
  return CALL_GO(goLocalMasterReleaseCallable(client, options, request, error));
}

PodlinkCode PodlinkCallReply(PodlinkCall call, const void *response, PodlinkError *error) {
  return CALL_GO(goPodlinkCallReply(call, response, error));
}

PodlinkCode PodlinkCallWait(PodlinkCall call, int64_t timeout_us, PodlinkError *error) {
  return CALL_GO(goPodlinkCallWait(call, timeout_us, error));
}

PodlinkCode PodlinkCallTimeLeft(PodlinkCall call, int64_t *left_us, PodlinkError *error) {
  return CALL_GO(goPodlinkCallTimeLeft(call, left_us, error));
}

PodlinkCode PodlinkDispatcherCreate(PodlinkDispatcher *dispatcher, PodlinkError *error) {
  return CALL_GO(goPodlinkDispatcherCreate(dispatcher, error));
}

PodlinkCode PodlinkDispatcherRun(PodlinkDispatcher dispatcher, int64_t timeout_us,
                                 PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkDispatcherRun(dispatcher, timeout_us, cancellation, error));
}

PodlinkCode PodlinkMasterCreate(const PodlinkMasterOptions *options, PodlinkMaster *master,
                                PodlinkError *error) {
  return CALL_GO(goPodlinkMasterCreate(options, master, error));
}

PodlinkCode PodlinkMasterFromMethods(const PodlinkMasterMethods *methods, PodlinkMaster *master,
                                     PodlinkError *error) {
  return CALL_GO(goPodlinkMasterFromMethods(methods, master, error));
}

PodlinkCode PodlinkMasterStats(PodlinkMaster master, PodlinkBytes *json, PodlinkError *error) {
  return CALL_GO(goPodlinkMasterStats(master, json, error));
}

PodlinkCode PodlinkMasterClient(PodlinkMaster master, PodlinkLocalMaster *client,
                                PodlinkError *error) {
  return CALL_GO(goPodlinkMasterClient(master, client, error));
}

PodlinkCode LocalMasterRegister(const char *target, PodlinkMaster master,
                                int64_t default_timeout_us, PodlinkError *error) {
  return CALL_GO(goLocalMasterRegister(target, master, default_timeout_us, error));
}

PodlinkCode LocalMasterUnregister(const char *target, PodlinkError *error) {
  return CALL_GO(goLocalMasterUnregister(target, error));
}

PodlinkCode LocalMasterLookup(const char *target, PodlinkLocalMaster *client, PodlinkError *error) {
  return CALL_GO(goLocalMasterLookup(target, client, error));
}

PodlinkCode PodlinkNodeServeMaster(PodlinkNode node, PodlinkMaster master,
                                   int64_t default_timeout_us, PodlinkError *error) {
  return CALL_GO(goPodlinkNodeServeMaster(node, master, default_timeout_us, error));
}

PodlinkCode PodlinkNodeConnectMaster(PodlinkNode node, const char *target, int64_t timeout_us,
                                     PodlinkCancellation cancellation, PodlinkLocalMaster *client,
                                     PodlinkError *error) {
  return CALL_GO(goPodlinkNodeConnectMaster(node, target, timeout_us, cancellation, client, error));
}

PodlinkCode PodlinkLocalMasterIsLocal(PodlinkLocalMaster client, bool *local, PodlinkError *error) {
  return CALL_GO(goPodlinkLocalMasterIsLocal(client, local, error));
}

PodlinkCode PodlinkNodeExpose(PodlinkNode node, const PodlinkFunction *function,
                              PodlinkExposure *exposure, PodlinkError *error) {
  return CALL_GO(goPodlinkNodeExpose(node, function, exposure, error));
}

PodlinkCode PodlinkPeerCall(PodlinkPeer peer, const char *name, const PodlinkBatchList *inputs,
                            int64_t timeout_us, PodlinkCancellation cancellation,
                            PodlinkBatchList *outputs, PodlinkError *error) {
  return CALL_GO(goPodlinkPeerCall(peer, name, inputs, timeout_us, cancellation, outputs, error));
}

void PodlinkCountRelease(void *counter) {
  if (counter) __atomic_add_fetch((uint64_t *)counter, 1, __ATOMIC_RELEASE);
}
