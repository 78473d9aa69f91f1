#include "wrapper.h"

PodlinkCode PodlinkResourceCreate(void *object, PodlinkDestroyCallback destroy,
                                  PodlinkResource *resource, PodlinkError *error) {
  return CALL_GO(goPodlinkResourceCreate((uintptr_t)object, destroy, resource, error));
}

PodlinkCode PodlinkResourceObject(PodlinkResource resource, void **object, PodlinkError *error) {
  return CALL_GO(goPodlinkResourceObject(resource, (uintptr_t *)object, error));
}

PodlinkCode PodlinkResourceRef(PodlinkResource resource, PodlinkResource *another,
                               PodlinkError *error) {
  return CALL_GO(goPodlinkResourceRef(resource, another, error));
}

PodlinkCode PodlinkResourceMgrCreate(const char *default_container, PodlinkResourceMgr *manager,
                                     PodlinkError *error) {
  return CALL_GO(goPodlinkResourceMgrCreate(default_container, manager, error));
}

PodlinkCode ResourceMgrCreate(PodlinkResourceMgr manager, const char *container, const char *type,
                              const char *name, PodlinkResource resource, PodlinkError *error) {
  return CALL_GO(goResourceMgrCreate(manager, container, type, name, resource, error));
}

PodlinkCode PodlinkResourceMgrReplace(PodlinkResourceMgr manager, const char *container,
                                      const char *type, const char *name, PodlinkResource resource,
                                      PodlinkError *error) {
  return CALL_GO(goPodlinkResourceMgrReplace(manager, container, type, name, resource, error));
}

PodlinkCode ResourceMgrLookup(PodlinkResourceMgr manager, const char *container, const char *type,
                              const char *name, PodlinkResource *resource, PodlinkError *error) {
  return CALL_GO(goResourceMgrLookup(manager, container, type, name, resource, error));
}

PodlinkCode ResourceMgrDelete(PodlinkResourceMgr manager, const char *container, const char *type,
                              const char *name, PodlinkError *error) {
  return CALL_GO(goResourceMgrDelete(manager, container, type, name, error));
}

PodlinkCode PodlinkResourceMgrLookupOrCreate(PodlinkResourceMgr manager, const char *container,
                                             const char *type, const char *name,
                                             PodlinkCreateResourceCallback create, void *user_data,
                                             int64_t timeout_us, PodlinkCancellation cancellation,
                                             PodlinkResource *resource, PodlinkError *error) {
  return CALL_GO(goPodlinkResourceMgrLookupOrCreate(manager, container, type, name, create,
                                                    (uintptr_t)user_data, timeout_us, cancellation,
                                                    resource, error));
}

PodlinkCode PodlinkResourceMgrCleanup(PodlinkResourceMgr manager, const char *container,
                                      PodlinkError *error) {
  return CALL_GO(goPodlinkResourceMgrCleanup(manager, container, error));
}

PodlinkCode PodlinkResourceMgrClear(PodlinkResourceMgr manager, PodlinkError *error) {
  return CALL_GO(goPodlinkResourceMgrClear(manager, error));
}

PodlinkCode PodlinkPodStateConfigure(const PodlinkNodeOptions *options, PodlinkError *error) {
  return CALL_GO(goPodlinkPodStateConfigure(options, error));
}

PodlinkCode GetServerAddressAndPort(PodlinkBytes *server_address, int32_t *serving_port,
                                    PodlinkError *error) {
  return CALL_GO(goGetServerAddressAndPort(server_address, serving_port, error));
}

PodlinkCode ConstructTpuPodState(PodlinkResourceMgr manager, const int32_t *num_devices_per_host,
                                 size_t hosts, PodlinkCompilationCache cache,
                                 PodlinkBytes *host_config, PodlinkError *error) {
  return CALL_GO(
      goConstructTpuPodState(manager, num_devices_per_host, hosts, cache, host_config, error));
}

PodlinkCode GetTPUPodState(PodlinkResourceMgr manager, PodlinkPodState *state,
                           PodlinkError *error) {
  return CALL_GO(goGetTPUPodState(manager, state, error));
}

bool HasTPUPodState(PodlinkResourceMgr manager) {
  return CALL_GO_OR(goHasTPUPodState(manager), false);
}

PodlinkCode PodlinkPodStateCreate(int32_t service_port, PodlinkCacheService service,
                                  PodlinkPodState *state, PodlinkError *error) {
  return CALL_GO(goPodlinkPodStateCreate(service_port, service, state, error));
}

PodlinkCode TpuPodStateDebugString(PodlinkPodState state, PodlinkBytes *text, PodlinkError *error) {
  return CALL_GO(goTpuPodStateDebugString(state, text, error));
}

PodlinkCode PodlinkCacheServiceCreate(PodlinkCompilationCache cache, PodlinkCacheService *service,
                                      PodlinkError *error) {
  return CALL_GO(goPodlinkCacheServiceCreate(cache, service, error));
}

PodlinkCode TpuCompilationCacheServiceStart(PodlinkCacheService service,
                                            PodlinkBytes *server_address, PodlinkError *error) {
  return CALL_GO(goTpuCompilationCacheServiceStart(service, server_address, error));
}

PodlinkCode TpuCompilationCacheServiceShutdown(PodlinkCacheService service, int64_t timeout_us,
                                               PodlinkCancellation cancellation, bool *drained,
                                               PodlinkError *error) {
  return CALL_GO(
      goTpuCompilationCacheServiceShutdown(service, timeout_us, cancellation, drained, error));
}

PodlinkCode TpuCompilationCacheServiceSetMemoryQuota(PodlinkCacheService service, size_t bytes,
                                                     PodlinkError *error) {
  return CALL_GO(goTpuCompilationCacheServiceSetMemoryQuota(service, bytes, error));
}

PodlinkCode PodlinkRpcLookupCreate(const char *address, int64_t max_cache_size,
                                   PodlinkRpcLookup *client, PodlinkError *error) {
  return CALL_GO(goPodlinkRpcLookupCreate(address, max_cache_size, client, error));
}

PodlinkCode GetTpuProgram(PodlinkRpcLookup client, const void *proto_key, size_t proto_key_bytes,
                          PodlinkProgram *program, PodlinkFetchTarget fetch_target,
                          int64_t timeout_us, PodlinkCancellation cancellation,
                          PodlinkError *error) {
  return CALL_GO(goGetTpuProgram(client, proto_key, proto_key_bytes, program, fetch_target,
                                 timeout_us, cancellation, error));
}

PodlinkCode GetTpuProgramByUid(PodlinkRpcLookup client, int64_t uid, int32_t proto_index,
                               PodlinkProgram *program, PodlinkFetchTarget fetch_target,
                               int64_t timeout_us, PodlinkCancellation cancellation,
                               PodlinkError *error) {
  return CALL_GO(goGetTpuProgramByUid(client, uid, proto_index, program, fetch_target, timeout_us,
                                      cancellation, error));
}
