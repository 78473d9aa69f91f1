/* Pod state with no node: a resource manager, a service that lets other hosts read a compilation
 * cache, the resource that keeps that service running, and its client. */
#ifndef PODLINK_POD_STATE_H
#define PODLINK_POD_STATE_H

#include "podlink/compilation_cache.h"
#include "podlink/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One reference to a counted object: the host's own, a compilation cache or a pod state. Releasing
 * the last one ends the object, on that thread. */
typedef PodlinkHandle PodlinkResource;

/* Maps a container, a type and a name to a resource. Releasing it drops its references. */
typedef PodlinkHandle PodlinkResourceMgr;

/* Serves look-ups in one cache, and never compiles. Releasing it is a shutdown with 20 s. */
typedef PodlinkHandle PodlinkCacheService;

/* One reference to a pod state, which also serves as a PodlinkResource. The last one gives the
 * service 20 s to shut down, then closes its connections and gives the port back. */
typedef PodlinkHandle PodlinkPodState;

/* Fetches programs from a service, or from a node that hosts a pod. Releasing it cancels its
 * fetches. Programs that the host holds stay valid. */
typedef PodlinkHandle PodlinkRpcLookup;

/* Where a manager keeps the pod state, in its default container. */
#define PODLINK_POD_STATE_TYPE "TpuPodState"
#define PODLINK_POD_STATE_NAME "tpu_pod_state"

typedef void (*PodlinkDestroyCallback)(void *object);

/* Makes a resource of the host's own object. `destroy`, which may be NULL, runs at its end. */
PODLINK_API PodlinkCode PodlinkResourceCreate(void *object, PodlinkDestroyCallback destroy,
                                              PodlinkResource *resource, PodlinkError *error);

/* The `object` that a resource was made of. PODLINK_INVALID_ARGUMENT for the library's own. */
PODLINK_API PodlinkCode PodlinkResourceObject(PodlinkResource resource, void **object,
                                              PodlinkError *error);

/* Adds a reference, which has a handle of its own. */
PODLINK_API PodlinkCode PodlinkResourceRef(PodlinkResource resource, PodlinkResource *another,
                                           PodlinkError *error);

/* `default_container` may be NULL for "localhost". It stands in wherever `container` is NULL. */
PODLINK_API PodlinkCode PodlinkResourceMgrCreate(const char *default_container,
                                                 PodlinkResourceMgr *manager, PodlinkError *error);

/* Takes over the reference `resource`, even if it gives PODLINK_ALREADY_EXISTS. Only after
 * PODLINK_INVALID_ARGUMENT is the handle still the caller's. */
PODLINK_API PodlinkCode ResourceMgrCreate(PodlinkResourceMgr manager, const char *container,
                                          const char *type, const char *name,
                                          PodlinkResource resource, PodlinkError *error);

/* ResourceMgrCreate that drops an earlier resource. No reader finds the name empty in between. */
PODLINK_API PodlinkCode PodlinkResourceMgrReplace(PodlinkResourceMgr manager, const char *container,
                                                  const char *type, const char *name,
                                                  PodlinkResource resource, PodlinkError *error);

/* Gives a new reference, or PODLINK_NOT_FOUND. */
PODLINK_API PodlinkCode ResourceMgrLookup(PodlinkResourceMgr manager, const char *container,
                                          const char *type, const char *name,
                                          PodlinkResource *resource, PodlinkError *error);

/* Drops the manager's reference, or gives PODLINK_NOT_FOUND. */
PODLINK_API PodlinkCode ResourceMgrDelete(PodlinkResourceMgr manager, const char *container,
                                          const char *type, const char *name, PodlinkError *error);

/* Puts a reference in `*resource`, which the manager takes over if it returns PODLINK_OK. */
typedef PodlinkCode (*PodlinkCreateResourceCallback)(void *user_data, PodlinkResource *resource,
                                                     PodlinkError *error);

/* Gives a new reference to the resource, which `create` first makes if there is none. That runs on
 * the caller's thread, and may use the manager for other names. Other callers of the name wait for
 * it, within their time-outs. Its failure goes to its own caller alone, and the next one tries. */
PODLINK_API PodlinkCode PodlinkResourceMgrLookupOrCreate(
    PodlinkResourceMgr manager, const char *container, const char *type, const char *name,
    PodlinkCreateResourceCallback create, void *user_data, int64_t timeout_us,
    PodlinkCancellation cancellation, PodlinkResource *resource, PodlinkError *error);

/* Drops the manager's references in one container, which need not exist. */
PODLINK_API PodlinkCode PodlinkResourceMgrCleanup(PodlinkResourceMgr manager, const char *container,
                                                  PodlinkError *error);

/* PodlinkResourceMgrCleanup for every container. */
PODLINK_API PodlinkCode PodlinkResourceMgrClear(PodlinkResourceMgr manager, PodlinkError *error);

/* Sets how the services and clients that this process starts from now on reach other hosts.
 * Services listen on `options->listen`, or else on a free port of loopback, under a node's rules:
 * beyond loopback they need a secret or TLS. NULL restores the defaults. */
PODLINK_API PodlinkCode PodlinkPodStateConfigure(const PodlinkNodeOptions *options,
                                                 PodlinkError *error);

/* Binds the port that the next service will serve on, and reports it with the address that other
 * hosts dial. Until a service takes it, the answer stays the same. Release
 * server_address->owner. */
PODLINK_API PodlinkCode GetServerAddressAndPort(PodlinkBytes *server_address, int32_t *serving_port,
                                                PodlinkError *error);

/* Starts a service for `cache`, and makes it the manager's pod state in one step. Holders of an
 * earlier state keep that one's service running. A failure leaves the earlier state in place, and
 * `host_config` untouched.
 *
 * `host_config` is a JSON object with "server_address" and "devices_per_host". Release its owner.
 */
PODLINK_API PodlinkCode ConstructTpuPodState(PodlinkResourceMgr manager,
                                             const int32_t *num_devices_per_host, size_t hosts,
                                             PodlinkCompilationCache cache,
                                             PodlinkBytes *host_config, PodlinkError *error);

/* Gives a new reference. PODLINK_INTERNAL if `manager` is 0, and PODLINK_FAILED_PRECONDITION if it
 * has no pod state. */
PODLINK_API PodlinkCode GetTPUPodState(PodlinkResourceMgr manager, PodlinkPodState *state,
                                       PodlinkError *error);

/* False also for a manager that is 0 or released. */
PODLINK_API bool HasTPUPodState(PodlinkResourceMgr manager);

/* Makes a pod state by hand. It takes over the handle `service`, which may be 0. At its end it
 * gives back `service_port`, from GetServerAddressAndPort, unless that is negative. */
PODLINK_API PodlinkCode PodlinkPodStateCreate(int32_t service_port, PodlinkCacheService service,
                                              PodlinkPodState *state, PodlinkError *error);

/* A fixed description. Release text->owner. */
PODLINK_API PodlinkCode TpuPodStateDebugString(PodlinkPodState state, PodlinkBytes *text,
                                               PodlinkError *error);

/* Makes a service, which holds a reference to `cache` until it is shut down. */
PODLINK_API PodlinkCode PodlinkCacheServiceCreate(PodlinkCompilationCache cache,
                                                  PodlinkCacheService *service,
                                                  PodlinkError *error);

/* Serves on the port that GetServerAddressAndPort bound, or else binds one. `server_address` may
 * be NULL; if not, release its owner. */
PODLINK_API PodlinkCode TpuCompilationCacheServiceStart(PodlinkCacheService service,
                                                        PodlinkBytes *server_address,
                                                        PodlinkError *error);

/* Refuses new fetches, waits for those under way, and then closes the connections and the port in
 * any case. `*drained` is false if the wait was cut short or the service had never started. */
PODLINK_API PodlinkCode TpuCompilationCacheServiceShutdown(PodlinkCacheService service,
                                                           int64_t timeout_us,
                                                           PodlinkCancellation cancellation,
                                                           bool *drained, PodlinkError *error);

/* Bounds the programs over 1 MiB that are on their way at one time; the default is 2 GiB. Other
 * fetches wait. A program that is larger than the quota goes alone. */
PODLINK_API PodlinkCode TpuCompilationCacheServiceSetMemoryQuota(PodlinkCacheService service,
                                                                 size_t bytes, PodlinkError *error);

/* Makes a client, which dials on first use and waits up to 10 s for a server that is out of reach.
 * It keeps the most recently used programs within `max_cache_size` bytes, and always the newest.
 * The server never invalidates them; its restart drops them. */
PODLINK_API PodlinkCode PodlinkRpcLookupCreate(const char *address, int64_t max_cache_size,
                                               PodlinkRpcLookup *client, PodlinkError *error);

/* Both get a program from the client's cache or else the server. Callers that miss the same one
 * share a fetch, which holds up nobody else and may last 15 minutes. Errors are those of
 * TpuCompilationCacheLookup, and PODLINK_INTERNAL for an empty key or a program of 2 GiB or more.
 * Release program->owner. */
PODLINK_API PodlinkCode GetTpuProgram(PodlinkRpcLookup client, const void *proto_key,
                                      size_t proto_key_bytes, PodlinkProgram *program,
                                      PodlinkFetchTarget fetch_target, int64_t timeout_us,
                                      PodlinkCancellation cancellation, PodlinkError *error);
PODLINK_API PodlinkCode GetTpuProgramByUid(PodlinkRpcLookup client, int64_t uid,
                                           int32_t proto_index, PodlinkProgram *program,
                                           PodlinkFetchTarget fetch_target, int64_t timeout_us,
                                           PodlinkCancellation cancellation, PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
