// Linking, claiming, declining and renewing without waiting. Each gives a Transfer, to poll, cancel
// or put in a queue. They take the options' timeout, and where those apply, `readers` and `early`.
#ifndef PODLINK_KV_PENDING_HPP
#define PODLINK_KV_PENDING_HPP

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "podlink/kv.hpp"

namespace podlink {

// Node::Link in flight.
class [[nodiscard]] PendingLink : public Transfer {
 public:
  static StatusOr<PendingLink> Start(const Node &node, const std::string &address,
                                     const TransferOptions &options = {}) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(address, "the address"));
    PODLINK_ASSIGN_OR_RETURN(
        Transfer link,
        internal::StartTransfer(options, PodlinkNodeStartLink, node.handle(), address.c_str()));
    return PendingLink(std::move(link), node.handle());
  }

  // Wait that also gives the peer.
  StatusOr<Peer> Result() const {
    Peer peer(node_);
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkTransferPeer, handle(), peer.handle_.out()));
    return peer;
  }

 private:
  PendingLink(Transfer link, PodlinkNode node) : Transfer(std::move(link)), node_(node) {}

  PodlinkNode node_;
};

// ClaimHold in flight.
class [[nodiscard]] PendingClaim : public Transfer {
 public:
  static StatusOr<PendingClaim> Start(const Peer &peer, const std::string &key,
                                      const TransferOptions &options = {}) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "the key"));
    PODLINK_ASSIGN_OR_RETURN(Transfer claim,
                             internal::StartTransfer(options, PodlinkHoldStartClaim, peer.node(),
                                                     peer.handle(), key.c_str()));
    return PendingClaim(std::move(claim));
  }

  // Wait that also gives the number of blocks in each of the hold's caches.
  StatusOr<std::vector<size_t>> Result() const {
    std::vector<size_t> blocks;
    for (size_t caches = 1; blocks.size() < caches;) {
      blocks.resize(caches);
      PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkTransferHeldBlocks, handle(), blocks.data(),
                                             blocks.size(), &caches));
    }
    return blocks;
  }

 private:
  explicit PendingClaim(Transfer claim) : Transfer(std::move(claim)) {}
};

// Starts DeclineHold.
inline StatusOr<Transfer> StartDeclineHold(const Peer &peer, const std::string &key,
                                           const TransferOptions &options = {}) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "the key"));
  return internal::StartTransfer(options, PodlinkHoldStartDecline, peer.node(), peer.handle(),
                                 key.c_str());
}

// Starts to make a peer's holds last for at least `lease` from now. Keys that it does not hold are
// skipped.
inline StatusOr<Transfer> RenewHolds(const Peer &peer, const std::vector<std::string> &keys,
                                     std::chrono::microseconds lease,
                                     const TransferOptions &options = {}) {
  std::vector<const char *> texts;
  for (const std::string &key : keys) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "a key"));
    texts.push_back(key.c_str());
  }
  return internal::StartTransfer(options, PodlinkHoldRenew, peer.node(), peer.handle(),
                                 texts.data(), texts.size(), Within(lease).timeout_us());
}

}  // namespace podlink

#endif
