#include "wrapper.h"

PodlinkCode PodlinkCompilationCacheCreate(int64_t max_cache_size, PodlinkCompilationCache *cache,
                                          PodlinkError *error) {
  return CALL_GO(goPodlinkCompilationCacheCreate(max_cache_size, cache, error));
}

PodlinkCode PodlinkCompilationCacheDisable(PodlinkCompilationCache cache, bool disabled,
                                           PodlinkError *error) {
  return CALL_GO(goPodlinkCompilationCacheDisable(cache, disabled, error));
}

PodlinkCode PodlinkCompilationCacheStats(PodlinkCompilationCache cache, PodlinkBytes *json,
                                         PodlinkError *error) {
  return CALL_GO(goPodlinkCompilationCacheStats(cache, json, error));
}

PodlinkCode MakePerStepRefHolder(PodlinkCompilationCache cache, PodlinkRefHolder *holder,
                                 PodlinkError *error) {
  return CALL_GO(goMakePerStepRefHolder(cache, holder, error));
}

PodlinkCode CompileIfKeyAbsent(PodlinkCompilationCache cache, const PodlinkCompilationKey *key,
                               PodlinkRefHolder holder, int64_t *uid, PodlinkCoreList *cores,
                               PodlinkCompileCallback compile, void *user_data, int64_t timeout_us,
                               PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goCompileIfKeyAbsent(cache, key, holder, uid, cores, compile, (uintptr_t)user_data,
                                      timeout_us, cancellation, error));
}

PodlinkCode PodlinkCompilationBegin(PodlinkCompilationCache cache, const PodlinkCompilationKey *key,
                                    int64_t timeout_us, PodlinkCancellation cancellation,
                                    PodlinkEntryRef *entry, PodlinkCompilation *compilation,
                                    PodlinkError *error) {
  return CALL_GO(
      goPodlinkCompilationBegin(cache, key, timeout_us, cancellation, entry, compilation, error));
}

PodlinkCode PodlinkCompilationAddProgram(PodlinkCompilation compilation, PodlinkFetchTarget target,
                                         const PodlinkProgram *program, PodlinkError *error) {
  return CALL_GO(goPodlinkCompilationAddProgram(compilation, target, program, error));
}

PodlinkCode PodlinkCompilationComplete(PodlinkCompilation compilation, PodlinkEntryRef *entry,
                                       PodlinkError *error) {
  return CALL_GO(goPodlinkCompilationComplete(compilation, entry, error));
}

PodlinkCode PodlinkCompilationFail(PodlinkCompilation compilation, const PodlinkError *status,
                                   PodlinkError *error) {
  return CALL_GO(goPodlinkCompilationFail(compilation, status, error));
}

PodlinkCode PodlinkEntryRefKeep(PodlinkEntryRef entry, PodlinkRefHolder holder, int64_t *uid,
                                PodlinkCoreList *cores, PodlinkError *error) {
  return CALL_GO(goPodlinkEntryRefKeep(entry, holder, uid, cores, error));
}

PodlinkCode TpuCompilationCacheRelease(PodlinkCompilationCache cache, int64_t uid,
                                       PodlinkError *error) {
  return CALL_GO(goTpuCompilationCacheRelease(cache, uid, error));
}

PodlinkCode MarkEntryForEviction(PodlinkCompilationCache cache, int64_t uid, PodlinkError *error) {
  return CALL_GO(goMarkEntryForEviction(cache, uid, error));
}

PodlinkCode TpuCompilationCacheLookup(PodlinkCompilationCache cache, const void *proto_key,
                                      size_t proto_key_bytes, PodlinkEntryRef *entry,
                                      PodlinkError *error) {
  return CALL_GO(goTpuCompilationCacheLookup(cache, proto_key, proto_key_bytes, entry, error));
}

PodlinkCode TpuCompilationCacheLookupByUid(PodlinkCompilationCache cache, int64_t uid,
                                           int32_t proto_index, PodlinkEntryRef *entry,
                                           PodlinkError *error) {
  return CALL_GO(goTpuCompilationCacheLookupByUid(cache, uid, proto_index, entry, error));
}

PodlinkCode GetKeysFromUid(PodlinkCompilationCache cache, int64_t uid, PodlinkCoreList *cores,
                           PodlinkError *error) {
  return CALL_GO(goGetKeysFromUid(cache, uid, cores, error));
}

PodlinkCode CompilationCacheEntryRefGet(PodlinkEntryRef entry, PodlinkProgram *program,
                                        PodlinkError *error) {
  return CALL_GO(goCompilationCacheEntryRefGet(entry, program, error));
}

PodlinkCode ToSubEntryRef(PodlinkEntryRef entry, PodlinkFetchTarget fetch_target,
                          PodlinkError *error) {
  return CALL_GO(goToSubEntryRef(entry, fetch_target, error));
}
