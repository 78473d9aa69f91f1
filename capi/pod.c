#include "wrapper.h"

PodlinkCode PodlinkPodHost(PodlinkNode node, const int32_t *devices_per_host, size_t hosts,
                           const PodlinkPodOptions *options, PodlinkPod *pod, PodlinkError *error) {
  return CALL_GO(goPodlinkPodHost(node, devices_per_host, hosts, options, pod, error));
}

PodlinkCode PodlinkPodJoin(PodlinkNode node, const char *address, const PodlinkPodOptions *options,
                           int64_t timeout_us, PodlinkCancellation cancellation, PodlinkPod *pod,
                           PodlinkError *error) {
  return CALL_GO(goPodlinkPodJoin(node, address, options, timeout_us, cancellation, pod, error));
}

PodlinkCode PodlinkPodBegin(PodlinkPod pod, const void *key, size_t key_bytes, int64_t timeout_us,
                            PodlinkCancellation cancellation, PodlinkBytes *program,
                            PodlinkPodTurn *turn, PodlinkError *error) {
  return CALL_GO(
      goPodlinkPodBegin(pod, key, key_bytes, timeout_us, cancellation, program, turn, error));
}

PodlinkCode PodlinkPodComplete(PodlinkPodTurn turn, const void *program, size_t program_bytes,
                               int64_t timeout_us, PodlinkCancellation cancellation, bool *accepted,
                               PodlinkBytes *winner, PodlinkError *error) {
  return CALL_GO(goPodlinkPodComplete(turn, program, program_bytes, timeout_us, cancellation,
                                      accepted, winner, error));
}

PodlinkCode PodlinkPodFail(PodlinkPodTurn turn, const PodlinkError *status, int64_t timeout_us,
                           PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkPodFail(turn, status, timeout_us, cancellation, error));
}

PodlinkCode PodlinkPodStats(PodlinkPod pod, PodlinkBytes *json, PodlinkError *error) {
  return CALL_GO(goPodlinkPodStats(pod, json, error));
}
