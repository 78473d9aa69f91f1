/* Links between nodes: by address, or by the packed requests of LLM-DataDist. Both ways share one
 * table and work on every fabric. */
#ifndef PODLINK_LINK_H
#define PODLINK_LINK_H

#include "podlink/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The node at the other end of a link. While a handle to it is held, the link comes back by itself
 * after any break. Releasing the handle ends no work and leaves the link up for later use. */
typedef PodlinkHandle PodlinkPeer;

/* Links to `address`, or finds the link that exists, and waits until the peer answers. It keeps
 * trying while nothing listens there. Release the peer with PodlinkRelease. */
PODLINK_API PodlinkCode PodlinkNodeLink(PodlinkNode node, const char *address, int64_t timeout_us,
                                        PodlinkCancellation cancellation, PodlinkPeer *peer,
                                        PodlinkError *error);

/* Succeeds once the peer has received a message. The link stays, whatever the answer. */
PODLINK_API PodlinkCode PodlinkPeerCheck(PodlinkPeer peer, int64_t timeout_us,
                                         PodlinkCancellation cancellation, PodlinkError *error);

/* Cuts the link's connection, as a fault would. It comes back, and its work goes on. */
PODLINK_API PodlinkCode PodlinkPeerReconnect(PodlinkPeer peer, PodlinkError *error);

/* Removes the link for all its users, whose work on it fails. Unless forced, it first tells the
 * peer. PODLINK_FAILED_PRECONDITION means that the link is busy and stays; after any other result
 * it is gone. The handle still needs releasing. */
PODLINK_API PodlinkCode PodlinkPeerUnlink(PodlinkPeer peer, bool force, int64_t timeout_us,
                                          PodlinkCancellation cancellation, PodlinkError *error);

/* The link's address, fabric, state and counters, as a JSON object. Release json->owner. */
PODLINK_API PodlinkCode PodlinkPeerStats(PodlinkPeer peer, PodlinkBytes *json, PodlinkError *error);

/* The answers to packed requests. The values are LLM-DataDist's, and are not PodlinkCodes. */
enum {
  PODLINK_LINK_OK = 0,
  PODLINK_LINK_TIMED_OUT = 1,
  PODLINK_LINK_CACHE_NOT_FOUND = 2,
  PODLINK_LINK_DUPLICATE = 3,
  PODLINK_LINK_INVALID_PARAMETER = 5,
  PODLINK_LINK_NOT_LINKED = 7,
  PODLINK_LINK_ALREADY_LINKED = 8,
  PODLINK_LINK_LINK_FAILED = 9,
  PODLINK_LINK_UNLINK_FAILED = 10,
  PODLINK_LINK_GOODBYE_FAILED = 11,
  PODLINK_LINK_BAD_ENTRY_COUNT = 12,
  PODLINK_LINK_OUT_OF_DEVICE_MEMORY = 14,
  PODLINK_LINK_CACHE_KEY_IN_USE = 21,
  PODLINK_LINK_COPY_FAILED = 22,
  PODLINK_LINK_CACHE_ID_IN_USE = 23,
  PODLINK_LINK_LINKS_EXIST = 24,
  PODLINK_LINK_BUSY = 27,
  PODLINK_LINK_FAILED = 1000,
  PODLINK_LINK_HCCL_FAILED = 1001,
  PODLINK_LINK_BUFFER_FAILED = 1002,
  PODLINK_LINK_DRIVER_FAILED = 1003
};

enum { PODLINK_OP_UNLINK = 0, PODLINK_OP_LINK = 1, PODLINK_OP_SERVER_UNLINK = 2 };

/* These layouts are LLM-DataDist's: packed, and little-endian but for the IP addresses. */
#pragma pack(push, 1)

/* The head of a link request. `count` entries follow it directly.
 *
 * It is also called UpdateLinkReqInfo, as is a struct of CANN's. C++ that means the latter after
 * `using namespace` defines PODLINK_NO_GLOBAL_REQ_INFO, which leaves that name out. */
#ifdef PODLINK_NO_GLOBAL_REQ_INFO
typedef struct PodlinkLinkHead {
#else
typedef struct UpdateLinkReqInfo {
#endif
  uint32_t operation;  /* a PODLINK_OP_ value */
  uint32_t count;      /* 1 to PODLINK_MAX_LINK_ENTRIES */
  uint64_t timeout_us; /* for the whole request; 0 means 3 s */
  uint32_t force;      /* PODLINK_OP_UNLINK does not tell the peer if this is set */
} PodlinkLinkHead;
#ifndef PODLINK_NO_GLOBAL_REQ_INFO
typedef PodlinkLinkHead UpdateLinkReqInfo;
#endif

/* One peer. `pair_count` address pairs follow it directly, as many in every entry. */
typedef struct PodlinkLinkEntry {
  uint64_t local_cluster_id;
  uint64_t remote_cluster_id;
  uint32_t pair_count;
} PodlinkLinkEntry;

/* The two ends of a link for one device. IPv4 addresses are in network order. */
typedef struct PodlinkAddressPair {
  uint32_t local_ip;
  uint16_t local_port;
  uint32_t remote_ip;
  uint16_t remote_port;
} PodlinkAddressPair;

typedef struct PodlinkCheckLinkRequest {
  uint64_t remote_cluster_id;
  uint64_t timeout_us; /* 0 means 1 s */
} PodlinkCheckLinkRequest;

#pragma pack(pop)

/* Links or unlinks the request's peers side by side, each by its address pair at `device_index`,
 * and blocks until all are settled. Entry i's answer goes to results[i], and later slots are left
 * alone unless the count is bad. The return value can be PODLINK_LINK_OK though entries failed, so
 * read the results. A bad handle or pointer gives PODLINK_LINK_INVALID_PARAMETER and a forked child
 * PODLINK_LINK_FAILED, with no result written. PodlinkHandleLinkReq, in node.h, also says why. */
PODLINK_API int32_t HandleLinkReq(PodlinkNode node, const PodlinkLinkHead *req, size_t req_bytes,
                                  int32_t results[PODLINK_MAX_LINK_ENTRIES], int64_t device_index);

/* PodlinkPeerCheck for the link that a cluster id names. It returns a PODLINK_LINK_ code. */
PODLINK_API int32_t PodlinkHandleCheckLinkReq(PodlinkNode node, const PodlinkCheckLinkRequest *req,
                                              size_t req_bytes);

#ifdef __cplusplus
}
#endif

#endif
