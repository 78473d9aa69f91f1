#include "wrapper.h"

PodlinkCode PodlinkCacheAllocate(PodlinkNode node, const char *name, size_t tensors,
                                 PodlinkDType dtype, const int64_t *shape, int32_t rank,
                                 const PodlinkCacheOptions *options, PodlinkCache *cache,
                                 PodlinkError *error) {
  return CALL_GO(
      goPodlinkCacheAllocate(node, name, tensors, dtype, shape, rank, options, cache, error));
}

PodlinkCode PodlinkCacheRegister(PodlinkNode node, const char *name, const PodlinkTensor *tensors,
                                 size_t count, const PodlinkCacheOptions *options,
                                 PodlinkCache *cache, PodlinkError *error) {
  return CALL_GO(goPodlinkCacheRegister(node, name, tensors, count, options, cache, error));
}

PodlinkCode PodlinkCacheTensors(PodlinkCache cache, PodlinkBatch *tensors, PodlinkError *error) {
  return CALL_GO(goPodlinkCacheTensors(cache, tensors, error));
}

PodlinkCode PodlinkNodeAcceptedPeer(PodlinkNode node, uint64_t cluster_id, PodlinkPeer *peer,
                                    PodlinkError *error) {
  return CALL_GO(goPodlinkNodeAcceptedPeer(node, cluster_id, peer, error));
}

PodlinkCode PodlinkRemoteCacheCreate(PodlinkNode node, PodlinkPeer peer, const char *name,
                                     PodlinkRemoteCache *remote, PodlinkError *error) {
  return CALL_GO(goPodlinkRemoteCacheCreate(node, peer, name, remote, error));
}

PodlinkCode PodlinkRemoteCacheDescribe(PodlinkRemoteCache remote, int64_t timeout_us,
                                       PodlinkCancellation cancellation, PodlinkCacheInfo *info,
                                       PodlinkError *error) {
  return CALL_GO(goPodlinkRemoteCacheDescribe(remote, timeout_us, cancellation, info, error));
}

PodlinkCode PodlinkPull(PodlinkRemoteCache source, const int64_t *source_blocks,
                        PodlinkCache destination, const int64_t *destination_blocks, size_t count,
                        const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                        PodlinkError *error) {
  return CALL_GO(goPodlinkPull(source, source_blocks, destination, destination_blocks, count,
                               options, transfer, error));
}

PodlinkCode PodlinkPush(PodlinkCache source, const int64_t *source_blocks,
                        PodlinkRemoteCache destination, const int64_t *destination_blocks,
                        size_t count, const PodlinkTransferOptions *options,
                        PodlinkTransfer *transfer, PodlinkError *error) {
  return CALL_GO(goPodlinkPush(source, source_blocks, destination, destination_blocks, count,
                               options, transfer, error));
}

PodlinkCode PodlinkPullRanges(PodlinkRemoteCache source, PodlinkCache destination,
                              const PodlinkByteRange *ranges, size_t count,
                              const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                              PodlinkError *error) {
  return CALL_GO(goPodlinkPullRanges(source, destination, ranges, count, options, transfer, error));
}

PodlinkCode PodlinkPushRanges(PodlinkCache source, PodlinkRemoteCache destination,
                              const PodlinkByteRange *ranges, size_t count,
                              const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                              PodlinkError *error) {
  return CALL_GO(goPodlinkPushRanges(source, destination, ranges, count, options, transfer, error));
}

PodlinkCode PodlinkTransferWait(PodlinkTransfer transfer, PodlinkError *error) {
  return CALL_GO(goPodlinkTransferWait(transfer, error));
}

PodlinkCode PodlinkTransferPoll(PodlinkTransfer transfer, int64_t timeout_us,
                                PodlinkCancellation cancellation, int32_t *state,
                                PodlinkError *error) {
  return CALL_GO(goPodlinkTransferPoll(transfer, timeout_us, cancellation, state, error));
}

PodlinkCode PodlinkTransferCancel(PodlinkTransfer transfer, int64_t timeout_us,
                                  PodlinkCancellation cancellation, int32_t *state,
                                  PodlinkError *error) {
  return CALL_GO(goPodlinkTransferCancel(transfer, timeout_us, cancellation, state, error));
}

PodlinkCode PodlinkTransferQueueCreate(PodlinkTransferQueue *queue, PodlinkError *error) {
  return CALL_GO(goPodlinkTransferQueueCreate(queue, error));
}

PodlinkCode PodlinkTransferQueueWatch(PodlinkTransferQueue queue, PodlinkTransfer transfer,
                                      PodlinkError *error) {
  return CALL_GO(goPodlinkTransferQueueWatch(queue, transfer, error));
}

PodlinkCode PodlinkTransferQueueTake(PodlinkTransferQueue queue, int64_t timeout_us,
                                     PodlinkCancellation cancellation, PodlinkTransfer *ended,
                                     size_t capacity, size_t *count, PodlinkError *error) {
  return CALL_GO(
      goPodlinkTransferQueueTake(queue, timeout_us, cancellation, ended, capacity, count, error));
}

PodlinkCode PodlinkHoldPublish(PodlinkNode node, const char *key, PodlinkCache cache,
                               const int64_t *blocks, size_t count, int64_t lease_us,
                               const PodlinkHoldOptions *options, PodlinkError *error) {
  return CALL_GO(goPodlinkHoldPublish(node, key, cache, blocks, count, lease_us, options, error));
}

PodlinkCode PodlinkHoldWithdraw(PodlinkNode node, const char *key, bool *stood,
                                PodlinkError *error) {
  return CALL_GO(goPodlinkHoldWithdraw(node, key, stood, error));
}

PodlinkCode PodlinkHoldClaim(PodlinkNode node, PodlinkPeer peer, const char *key,
                             int64_t timeout_us, PodlinkCancellation cancellation, size_t *count,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkHoldClaim(node, peer, key, timeout_us, cancellation, count, error));
}

PodlinkCode PodlinkHoldDecline(PodlinkNode node, PodlinkPeer peer, const char *key,
                               int64_t timeout_us, PodlinkCancellation cancellation,
                               PodlinkError *error) {
  return CALL_GO(goPodlinkHoldDecline(node, peer, key, timeout_us, cancellation, error));
}

PodlinkCode PodlinkPullHeld(PodlinkNode node, PodlinkPeer peer, const char *key,
                            PodlinkCache destination, const int64_t *destination_blocks,
                            size_t count, const PodlinkTransferOptions *options,
                            PodlinkTransfer *transfer, PodlinkError *error) {
  return CALL_GO(goPodlinkPullHeld(node, peer, key, destination, destination_blocks, count, options,
                                   transfer, error));
}

PodlinkCode PodlinkCacheNextEvent(PodlinkNode node, int64_t timeout_us,
                                  PodlinkCancellation cancellation, PodlinkCacheEvent *event,
                                  PodlinkError *error) {
  return CALL_GO(goPodlinkCacheNextEvent(node, timeout_us, cancellation, event, error));
}

PodlinkCode PodlinkCacheWaitForEvent(PodlinkNode node, int64_t timeout_us,
                                     PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkCacheWaitForEvent(node, timeout_us, cancellation, error));
}

PodlinkCode PodlinkRegionRegister(PodlinkNode node, const char *name, uintptr_t address,
                                  size_t bytes, const PodlinkCacheOptions *options,
                                  PodlinkCache *region, PodlinkError *error) {
  return CALL_GO(goPodlinkRegionRegister(node, name, address, bytes, options, region, error));
}

PodlinkCode PodlinkPullParts(PodlinkNode node, const PodlinkTransferPart *parts, size_t count,
                             const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkPullParts(node, parts, count, options, transfer, error));
}

PodlinkCode PodlinkPushParts(PodlinkNode node, const PodlinkTransferPart *parts, size_t count,
                             const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkPushParts(node, parts, count, options, transfer, error));
}

PodlinkCode PodlinkHoldPublishAll(PodlinkNode node, const char *key, const PodlinkHeldBlocks *held,
                                  size_t count, int64_t lease_us, const PodlinkHoldOptions *options,
                                  PodlinkError *error) {
  return CALL_GO(goPodlinkHoldPublishAll(node, key, held, count, lease_us, options, error));
}

PodlinkCode PodlinkPullHeldParts(PodlinkNode node, PodlinkPeer peer, const char *key,
                                 const PodlinkTransferPart *parts, size_t count,
                                 const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                                 PodlinkError *error) {
  return CALL_GO(goPodlinkPullHeldParts(node, peer, key, parts, count, options, transfer, error));
}

PodlinkCode PodlinkNodeStartLink(PodlinkNode node, const char *address,
                                 const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                                 PodlinkError *error) {
  return CALL_GO(goPodlinkNodeStartLink(node, address, options, transfer, error));
}

PodlinkCode PodlinkHoldStartClaim(PodlinkNode node, PodlinkPeer peer, const char *key,
                                  const PodlinkTransferOptions *options, PodlinkTransfer *transfer,
                                  PodlinkError *error) {
  return CALL_GO(goPodlinkHoldStartClaim(node, peer, key, options, transfer, error));
}

PodlinkCode PodlinkHoldStartDecline(PodlinkNode node, PodlinkPeer peer, const char *key,
                                    const PodlinkTransferOptions *options,
                                    PodlinkTransfer *transfer, PodlinkError *error) {
  return CALL_GO(goPodlinkHoldStartDecline(node, peer, key, options, transfer, error));
}

PodlinkCode PodlinkHoldRenew(PodlinkNode node, PodlinkPeer peer, const char *const *keys,
                             size_t count, int64_t lease_us, const PodlinkTransferOptions *options,
                             PodlinkTransfer *transfer, PodlinkError *error) {
  return CALL_GO(
      goPodlinkHoldRenew(node, peer, (char **)keys, count, lease_us, options, transfer, error));
}

PodlinkCode PodlinkTransferPeer(PodlinkTransfer transfer, PodlinkPeer *peer, PodlinkError *error) {
  return CALL_GO(goPodlinkTransferPeer(transfer, peer, error));
}

PodlinkCode PodlinkTransferHeldBlocks(PodlinkTransfer transfer, size_t *blocks, size_t capacity,
                                      size_t *count, PodlinkError *error) {
  return CALL_GO(goPodlinkTransferHeldBlocks(transfer, blocks, capacity, count, error));
}

void podlink_release_nothing(void *context) { (void)context; }
