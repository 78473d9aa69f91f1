#include "wrapper.h"

PodlinkCode PodlinkNodeLink(PodlinkNode node, const char *address, int64_t timeout_us,
                            PodlinkCancellation cancellation, PodlinkPeer *peer,
                            PodlinkError *error) {
  return CALL_GO(goPodlinkNodeLink(node, address, timeout_us, cancellation, peer, error));
}

PodlinkCode PodlinkPeerCheck(PodlinkPeer peer, int64_t timeout_us, PodlinkCancellation cancellation,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkPeerCheck(peer, timeout_us, cancellation, error));
}

PodlinkCode PodlinkPeerReconnect(PodlinkPeer peer, PodlinkError *error) {
  return CALL_GO(goPodlinkPeerReconnect(peer, error));
}

PodlinkCode PodlinkPeerUnlink(PodlinkPeer peer, bool force, int64_t timeout_us,
                              PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkPeerUnlink(peer, force, timeout_us, cancellation, error));
}

PodlinkCode PodlinkPeerStats(PodlinkPeer peer, PodlinkBytes *json, PodlinkError *error) {
  return CALL_GO(goPodlinkPeerStats(peer, json, error));
}

int32_t PodlinkHandleLinkReq(PodlinkNode node, const void *req, size_t req_bytes,
                             int32_t results[PODLINK_MAX_LINK_ENTRIES], int64_t device_index,
                             int64_t elapsed_us, PodlinkError *reasons, size_t reason_count,
                             PodlinkError *error) {
  return CALL_GO_OR(goPodlinkHandleLinkReq(node, req, req_bytes, results, device_index, elapsed_us,
                                           reasons, reason_count, error),
                    (podlink_fail_no_runtime(__func__, error), PODLINK_LINK_FAILED));
}

int32_t HandleLinkReq(PodlinkNode node, const PodlinkLinkHead *req, size_t req_bytes,
                      int32_t results[PODLINK_MAX_LINK_ENTRIES], int64_t device_index) {
  return PodlinkHandleLinkReq(node, req, req_bytes, results, device_index, 0, NULL, 0, NULL);
}

int32_t PodlinkHandleCheckLinkReq(PodlinkNode node, const PodlinkCheckLinkRequest *req,
                                  size_t req_bytes) {
  return CALL_GO_OR(goPodlinkHandleCheckLinkReq(node, req, req_bytes), PODLINK_LINK_FAILED);
}
