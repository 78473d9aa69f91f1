/* A cache of compiled programs, which are opaque bytes. It needs no node and no network.
 *
 * Eviction has two stages. Whenever an entry is added or revived, the least recently used entries
 * are marked until the others fit the budget; the most recent is never marked. A marked entry goes
 * with its last reference. Until then it can be looked up, and asking for its key revives it. */
#ifndef PODLINK_COMPILATION_CACHE_H
#define PODLINK_COMPILATION_CACHE_H

#include "podlink/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One reference to a cache, which also serves as a PodlinkResource. The cache ends with its last
 * reference; holders, services, compilations and blocked calls each have their own. */
typedef PodlinkHandle PodlinkCompilationCache;

/* Collects references to entries, and drops them when it is released. */
typedef PodlinkHandle PodlinkRefHolder;

/* The lease to compile one key. Releasing it unfinished passes the lease to a waiting caller. */
typedef PodlinkHandle PodlinkCompilation;

/* Pins an entry, and points at one program of one core. It may outlive its cache. */
typedef PodlinkHandle PodlinkEntryRef;

typedef int32_t PodlinkFetchTarget;
enum {
  PODLINK_FETCH_INVALID = 0,
  PODLINK_FETCH_MAIN = 1,
  PODLINK_FETCH_SHARDING = 2,
  PODLINK_FETCH_UNSHARDING = 3
};

/* Sets `data` and `size`. The bytes must last until the call that was given the key returns. */
typedef PodlinkCode (*PodlinkFingerprintCallback)(void *user_data, const void **data, size_t *size,
                                                  PodlinkError *error);

/* Without guaranteed constants only the prefix counts. With them a key matches the entry that has
 * its prefix and session or, failing that, its prefix and fingerprint. Each of the three may be
 * any bytes, up to 1 MiB. */
typedef struct PodlinkCompilationKey {
  size_t struct_size;
  const void *prefix;
  size_t prefix_bytes;
  bool has_guaranteed_const;
  const void *session_handle;
  size_t session_handle_bytes;
  /* Runs on the caller's thread, at most once, and only if the session does not match. */
  PodlinkFingerprintCallback guaranteed_const_fingerprint;
  void *user_data;
  /* Stands for the key in errors. May be NULL. */
  const char *debug_string;
} PodlinkCompilationKey;

/* From the library, the bytes are read-only and valid until `owner` is released, whatever becomes
 * of the entry. To the library, `is_empty` and `owner` do not count. */
typedef struct PodlinkProgram {
  size_t struct_size;
  const void *data;
  size_t size;
  /* What the compiler has to say about it, such as its HLO. */
  const void *metadata;
  size_t metadata_bytes;
  bool may_modify_variables;
  /* The core has no such variant. */
  bool is_empty;
  PodlinkHandle owner;
} PodlinkProgram;

/* Describes one core of an entry. The key is followed by a NUL, and may also contain some. */
typedef struct PodlinkCore {
  const char *proto_key;
  size_t proto_key_bytes;
  const void *metadata;
  size_t metadata_bytes;
  bool may_modify_variables;
  /* The proto key also finds a sharding program. */
  bool has_sharding;
} PodlinkCore;

/* Valid until `owner` is released. It does not pin the entry. */
typedef struct PodlinkCoreList {
  const PodlinkCore *cores;
  size_t count;
  PodlinkHandle owner;
} PodlinkCoreList;

/* Makes a cache whose unmarked entries hold at most `max_cache_size` bytes, which is 0 or more. */
PODLINK_API PodlinkCode PodlinkCompilationCacheCreate(int64_t max_cache_size,
                                                      PodlinkCompilationCache *cache,
                                                      PodlinkError *error);

/* While compilation is disabled, a miss gives PODLINK_NOT_FOUND. */
PODLINK_API PodlinkCode PodlinkCompilationCacheDisable(PodlinkCompilationCache cache, bool disabled,
                                                       PodlinkError *error);

/* Sizes and counters, as a JSON object. Release json->owner. */
PODLINK_API PodlinkCode PodlinkCompilationCacheStats(PodlinkCompilationCache cache,
                                                     PodlinkBytes *json, PodlinkError *error);

PODLINK_API PodlinkCode MakePerStepRefHolder(PodlinkCompilationCache cache,
                                             PodlinkRefHolder *holder, PodlinkError *error);

/* Calls PodlinkCompilationAddProgram for each program. `compilation` is borrowed. */
typedef PodlinkCode (*PodlinkCompileCallback)(void *user_data, PodlinkCompilation compilation,
                                              PodlinkError *error);

/* Gets the entry of a key, and makes it the most recently used. The first caller of a key runs
 * `compile`, on its own thread. Other callers of that key wait, and share the outcome. An error is
 * not cached. The time-out bounds the waiting, not `compile`.
 *
 * On success the caller gains a reference: in `holder`, or a manual one if that is 0. `cores` may
 * be NULL; if not, release cores->owner. */
PODLINK_API PodlinkCode CompileIfKeyAbsent(PodlinkCompilationCache cache,
                                           const PodlinkCompilationKey *key,
                                           PodlinkRefHolder holder, int64_t *uid,
                                           PodlinkCoreList *cores, PodlinkCompileCallback compile,
                                           void *user_data, int64_t timeout_us,
                                           PodlinkCancellation cancellation, PodlinkError *error);

/* CompileIfKeyAbsent in steps, with no callback. Exactly one output is set: `entry`, which points
 * at the first core, or `compilation`, if the caller is to compile. Release whichever it is. */
PODLINK_API PodlinkCode PodlinkCompilationBegin(
    PodlinkCompilationCache cache, const PodlinkCompilationKey *key, int64_t timeout_us,
    PodlinkCancellation cancellation, PodlinkEntryRef *entry, PodlinkCompilation *compilation,
    PodlinkError *error);

/* Copies a program. A main program starts the next core; the others belong to the latest one. */
PODLINK_API PodlinkCode PodlinkCompilationAddProgram(PodlinkCompilation compilation,
                                                     PodlinkFetchTarget target,
                                                     const PodlinkProgram *program,
                                                     PodlinkError *error);

/* Publishes the programs, all at once. Release `entry`, and still `compilation`. */
PODLINK_API PodlinkCode PodlinkCompilationComplete(PodlinkCompilation compilation,
                                                   PodlinkEntryRef *entry, PodlinkError *error);

/* Gives `status`, which is not OK, to every waiting caller. Still release `compilation`. */
PODLINK_API PodlinkCode PodlinkCompilationFail(PodlinkCompilation compilation,
                                               const PodlinkError *status, PodlinkError *error);

/* Adds a reference to the entry, and describes it, as CompileIfKeyAbsent does. */
PODLINK_API PodlinkCode PodlinkEntryRefKeep(PodlinkEntryRef entry, PodlinkRefHolder holder,
                                            int64_t *uid, PodlinkCoreList *cores,
                                            PodlinkError *error);

/* Drops a manual reference. PODLINK_NOT_FOUND for an unknown uid, and PODLINK_FAILED_PRECONDITION
 * if the entry has none. */
PODLINK_API PodlinkCode TpuCompilationCacheRelease(PodlinkCompilationCache cache, int64_t uid,
                                                   PodlinkError *error);

/* Marks an entry now. It does nothing to one that is unknown or marked, and gives PODLINK_INTERNAL
 * for one with manual references. */
PODLINK_API PodlinkCode MarkEntryForEviction(PodlinkCompilationCache cache, int64_t uid,
                                             PodlinkError *error);

/* Both give a reference to a core's main program, which does not count as use, or else
 * PODLINK_NOT_FOUND, as for an entry that is still being compiled. Release `entry`. */
PODLINK_API PodlinkCode TpuCompilationCacheLookup(PodlinkCompilationCache cache,
                                                  const void *proto_key, size_t proto_key_bytes,
                                                  PodlinkEntryRef *entry, PodlinkError *error);
PODLINK_API PodlinkCode TpuCompilationCacheLookupByUid(PodlinkCompilationCache cache, int64_t uid,
                                                       int32_t proto_index, PodlinkEntryRef *entry,
                                                       PodlinkError *error);

/* Describes an entry's cores, or gives PODLINK_NOT_FOUND. Release cores->owner. */
PODLINK_API PodlinkCode GetKeysFromUid(PodlinkCompilationCache cache, int64_t uid,
                                       PodlinkCoreList *cores, PodlinkError *error);

/* The program that `entry` points at, without a copy. Release program->owner. */
PODLINK_API PodlinkCode CompilationCacheEntryRefGet(PodlinkEntryRef entry, PodlinkProgram *program,
                                                    PodlinkError *error);

/* Points `entry` at another program of its core. One that is missing is empty, not an error. */
PODLINK_API PodlinkCode ToSubEntryRef(PodlinkEntryRef entry, PodlinkFetchTarget fetch_target,
                                      PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
