#include "wrapper.h"

PodlinkCode PodlinkNodeCreate(const PodlinkNodeOptions *options, PodlinkNode *node,
                              PodlinkError *error) {
  return CALL_GO(goPodlinkNodeCreate(options, node, error));
}

PodlinkCode PodlinkNodeCreateForDataDist(const PodlinkNodeOptions *options,
                                         const char *device_hosts, PodlinkNode *node,
                                         PodlinkError *error) {
  return CALL_GO(goPodlinkNodeCreateForDataDist(options, device_hosts, node, error));
}

PodlinkCode PodlinkNodeAddress(PodlinkNode node, PodlinkBytes *address, PodlinkError *error) {
  return CALL_GO(goPodlinkNodeAddress(node, address, error));
}

PodlinkCode PodlinkNodeStats(PodlinkNode node, PodlinkBytes *json, PodlinkError *error) {
  return CALL_GO(goPodlinkNodeStats(node, json, error));
}

PodlinkCode PodlinkNodeRemoteStats(PodlinkNode node, const char *address, int64_t timeout_us,
                                   PodlinkCancellation cancellation, PodlinkBytes *json,
                                   PodlinkError *error) {
  return CALL_GO(goPodlinkNodeRemoteStats(node, address, timeout_us, cancellation, json, error));
}
