/* Compiling once for a whole pod. One node hosts the pod's compilation cache, the others join it,
 * and any of them may be the one that compiles. For as long as the host keeps a key's program,
 * everyone who asks for the key gets those bytes.
 *
 * The headers included here offer the same parts with no node. */
#ifndef PODLINK_POD_H
#define PODLINK_POD_H

#include "podlink/compilation_cache.h"
#include "podlink/node.h"
#include "podlink/pod_state.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Releasing a pod, or its node, cancels its calls and gives up its turns. A host first lets members
 * finish reading: for up to 20 s, or 2 s when it is the node that goes. Programs stay valid. */
typedef PodlinkHandle PodlinkPod;

/* The lease to compile one key for the pod. If it is released unfinished, or this process dies or
 * freezes, one waiting caller takes over. */
typedef PodlinkHandle PodlinkPodTurn;

typedef struct PodlinkPodOptions {
  size_t struct_size;
  /* The host's budget for programs, 4 GiB by default; or a member's for its copies, 1 GiB by
   * default. The latest program is kept in any case, so 1 keeps only that. */
  int64_t cache_bytes;
  /* How long a member waits for a host that is out of reach or hosts no pod, when it joins and in
   * any later call. The default is 10 s, and a negative time never passes. */
  int64_t host_timeout_us;
} PodlinkPodOptions;

/* Makes `node` the host of a pod, of which it can host one at a time. `options` may be NULL. */
PODLINK_API PodlinkCode PodlinkPodHost(PodlinkNode node, const int32_t *devices_per_host,
                                       size_t hosts, const PodlinkPodOptions *options,
                                       PodlinkPod *pod, PodlinkError *error);

/* Joins the pod at `address`, whose host may start later. `options` may be NULL. */
PODLINK_API PodlinkCode PodlinkPodJoin(PodlinkNode node, const char *address,
                                       const PodlinkPodOptions *options, int64_t timeout_us,
                                       PodlinkCancellation cancellation, PodlinkPod *pod,
                                       PodlinkError *error);

/* Asks for the program of a key, which is any bytes up to 1 MiB. While another caller compiles it,
 * this one waits, and gets that caller's error if it fails.
 *
 * If `*turn` is 0, `program` is set: read-only memory that is not copied on the host's machine.
 * Release its owner. Otherwise compile, call PodlinkPodComplete or PodlinkPodFail on any thread,
 * and release `*turn`. */
PODLINK_API PodlinkCode PodlinkPodBegin(PodlinkPod pod, const void *key, size_t key_bytes,
                                        int64_t timeout_us, PodlinkCancellation cancellation,
                                        PodlinkBytes *program, PodlinkPodTurn *turn,
                                        PodlinkError *error);

/* Gives the pod a copy of the program, which is below 2 GiB. Readers see all of it or none. If the
 * call is cut short, a waiting caller takes over.
 *
 * If the host gave up on this process while it compiled, another's result may have come first. Then
 * `*accepted` is false, and the caller must use `winner` in place of its own. Release
 * winner->owner, which is otherwise 0. */
PODLINK_API PodlinkCode PodlinkPodComplete(PodlinkPodTurn turn, const void *program,
                                           size_t program_bytes, int64_t timeout_us,
                                           PodlinkCancellation cancellation, bool *accepted,
                                           PodlinkBytes *winner, PodlinkError *error);

/* Gives `status`, which is not OK, to every waiting caller. The next one compiles again. If this
 * call fails, the host may not have heard, and then a waiting caller takes over. */
PODLINK_API PodlinkCode PodlinkPodFail(PodlinkPodTurn turn, const PodlinkError *status,
                                       int64_t timeout_us, PodlinkCancellation cancellation,
                                       PodlinkError *error);

/* A JSON object with "role", "server_address", "devices_per_host", and the figures of the host's
 * "cache" or a member's "copies". Release json->owner. */
PODLINK_API PodlinkCode PodlinkPodStats(PodlinkPod pod, PodlinkBytes *json, PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
