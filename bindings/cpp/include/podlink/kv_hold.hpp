// Holds, which keep a request's blocks until a peer has pulled them, and the events that tell a
// node what has become of its blocks. podlink/kv.h has the rules.
#ifndef PODLINK_KV_HOLD_HPP
#define PODLINK_KV_HOLD_HPP

#include <chrono>
#include <string>
#include <vector>

#include "podlink/kv.hpp"

namespace podlink {

namespace internal {

inline Status Publish(PodlinkNode node, const std::string &key,
                      const std::vector<PodlinkHeldBlocks> &held, std::chrono::microseconds lease,
                      const Peer *claimant, Stream stream) {
  PODLINK_RETURN_IF_ERROR(CheckText(key, "the key"));
  auto options = PODLINK_INIT(PodlinkHoldOptions);
  options.peer = claimant ? claimant->handle() : 0;
  options.stream = stream.handle();
  return Call(PodlinkHoldPublishAll, node, key.c_str(), held.data(), held.size(),
              Within(lease).timeout_us(), &options);
}

}  // namespace internal

// The blocks of one cache in a hold.
struct HeldCacheBlocks {
  const Cache *cache = nullptr;
  Blocks blocks{};
};

// Publishes blocks under a key that no other hold of the node has. Leave them unchanged until the
// key's one kReleased event. `claimant` counts as having claimed the hold. Peers wait for `stream`.
inline Status PublishHoldAll(const Node &node, const std::string &key,
                             const std::vector<HeldCacheBlocks> &held,
                             std::chrono::microseconds lease, const Peer *claimant = nullptr,
                             Stream stream = {}) {
  std::vector<PodlinkHeldBlocks> in;
  for (const auto &[cache, blocks] : held) {
    if (!cache) return errors::InvalidArgument("cache ", in.size(), " of the hold is null");
    in.push_back({cache->handle(), blocks.data(), blocks.size()});
  }
  return internal::Publish(node.handle(), key, in, lease, claimant, stream);
}

// The same for one cache.
inline Status PublishHold(const std::string &key, const Cache &cache, const Blocks &blocks,
                          std::chrono::microseconds lease, const Peer *claimant = nullptr,
                          Stream stream = {}) {
  return internal::Publish(cache.node(), key, {{cache.handle(), blocks.data(), blocks.size()}},
                           lease, claimant, stream);
}

// Ends one of the node's holds early, and tells whether it still stood.
inline StatusOr<bool> WithdrawHold(const Node &node, const std::string &key) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "the key"));
  bool stood = false;
  PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkHoldWithdraw, node.handle(), key.c_str(), &stood));
  return stood;
}

// The number of blocks in a peer's hold, which from now on also ends if this node dies. A hold that
// has ended gives ABORTED, here and in the next two.
inline StatusOr<size_t> ClaimHold(const Peer &peer, const std::string &key,
                                  Within within = std::chrono::seconds(10)) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "the key"));
  size_t count = 0;
  PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkHoldClaim, peer.node(), peer.handle(), key.c_str(),
                                         within.timeout_us(), within.cancellation(), &count));
  return count;
}

// Ends a peer's hold without pulling it.
inline Status DeclineHold(const Peer &peer, const std::string &key,
                          Within within = std::chrono::seconds(10)) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "the key"));
  return internal::Call(PodlinkHoldDecline, peer.node(), peer.handle(), key.c_str(),
                        within.timeout_us(), within.cancellation());
}

// Starts to pull the blocks of a peer's hold. Success ends the hold, unless `keep_hold` is set.
inline StatusOr<Transfer> PullHeld(const Peer &peer, const std::string &key, const Cache &local,
                                   const Blocks &local_blocks,
                                   const TransferOptions &options = {}) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "the key"));
  return internal::StartTransfer(options, PodlinkPullHeld, peer.node(), peer.handle(), key.c_str(),
                                 local.handle(), local_blocks.data(), local_blocks.size());
}

// Text that does not apply is empty.
struct CacheEvent {
  enum class Kind : int32_t {
    kRead = PODLINK_CACHE_READ,          // a peer's pull with a tag is complete
    kWritten = PODLINK_CACHE_WRITTEN,    // a peer's push with a tag is complete
    kReleased = PODLINK_CACHE_RELEASED,  // the blocks of a hold are free again
  };
  // Why a hold ended.
  enum class Reason : int32_t {
    kNone = 0,
    kPulled = PODLINK_HOLD_PULLED,
    kDeclined = PODLINK_HOLD_DECLINED,
    kExpired = PODLINK_HOLD_EXPIRED,
    kPeerDied = PODLINK_HOLD_PEER_DIED,
    kWithdrawn = PODLINK_HOLD_WITHDRAWN,
  };

  Kind kind;
  Reason reason;
  std::string cache, peer, tag, key;
};

// Waits for the next event about the node's caches. Each goes to one caller, once.
inline StatusOr<CacheEvent> NextCacheEvent(const Node &node, Within within = {}) {
  auto event = PODLINK_INIT(PodlinkCacheEvent);
  PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkCacheNextEvent, node.handle(), within.timeout_us(),
                                         within.cancellation(), &event));
  Handle owner(event.owner);
  return CacheEvent{static_cast<CacheEvent::Kind>(event.kind),
                    static_cast<CacheEvent::Reason>(event.reason),
                    event.cache,
                    event.peer,
                    event.tag,
                    event.key};
}

}  // namespace podlink

#endif
