// Transfers of slices of blocks, and of several caches under one fence. podlink/kv.h has the rules.
#ifndef PODLINK_KV_PARTS_HPP
#define PODLINK_KV_PARTS_HPP

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "podlink/kv.hpp"

namespace podlink {

// Makes what selects along one axis of a block, by NumPy's rules.
struct CacheSlice {
  // The whole axis.
  static PodlinkSlice All() { return Range({}, {}); }
  // start:stop:step, where {} leaves a bound out.
  static PodlinkSlice Range(std::optional<int64_t> start, std::optional<int64_t> stop,
                            int64_t step = 1) {
    return {start.value_or(step < 0 ? INT64_MAX : 0),
            stop.value_or(step < 0 ? INT64_MIN : INT64_MAX), step, PODLINK_SLICE_RANGE};
  }
  // One index, which drops the axis.
  static PodlinkSlice Index(int64_t index) { return {index, 0, 0, PODLINK_SLICE_INDEX}; }
  // As many whole axes as the others leave.
  static PodlinkSlice Ellipsis() { return {0, 0, 0, PODLINK_SLICE_ELLIPSIS}; }
};

// What a transfer copies between one local cache and one of the peer: blocks, or byte ranges.
struct TransferPart {
  const Cache *local = nullptr;
  Blocks local_blocks{};
  // A hold has neither of these.
  const RemoteCache *remote = nullptr;
  Blocks remote_blocks{};
  // From CacheSlice, for the axes after the first. They must give both sides the same shape.
  std::vector<PodlinkSlice> local_slice{}, remote_slice{};
  Layers layers{}, remote_layers{};
  // In place of the blocks.
  std::optional<std::vector<PodlinkByteRange>> ranges{};
  // For a hold: each local block's position in the held list. Unset, it is the whole list.
  std::optional<Blocks> positions{};
  // Which of a hold's caches is read, counting from 0. Unset, the parts go by the names of their
  // local caches, or failing that, by their order.
  std::optional<size_t> held_cache{};
};

namespace internal {

// To C, NULL means that there is no list, which is not the same as an empty one.
template <typename T>
void PointAt(const std::optional<std::vector<T>> &list, const T **items, size_t *count) {
  static constexpr T kNothing{};
  if (!list) return;
  *items = list->empty() ? &kNothing : list->data();
  *count = list->size();
}

// The result points into `part`.
inline PodlinkTransferPart DescribePart(const TransferPart &part) {
  auto in = PODLINK_INIT(PodlinkTransferPart);
  in.local = part.local->handle();
  in.remote = part.remote ? part.remote->handle() : 0;
  in.local_blocks = part.local_blocks.data();
  in.local_block_count = part.local_blocks.size();
  in.remote_blocks = part.remote_blocks.data();
  in.remote_block_count = part.remote_blocks.size();
  in.local_slice = part.local_slice.data();
  in.local_slice_count = part.local_slice.size();
  in.remote_slice = part.remote_slice.data();
  in.remote_slice_count = part.remote_slice.size();
  in.first_layer = part.layers.first;
  in.end_layer = part.layers.end;
  in.remote_first_layer = part.remote_layers.first;
  in.remote_end_layer = part.remote_layers.end;
  PointAt(part.ranges, &in.ranges, &in.range_count);
  PointAt(part.positions, &in.positions, &in.position_count);
  if (part.held_cache)
    in.held_cache = 1 + static_cast<int32_t>(std::min<size_t>(*part.held_cache, INT32_MAX - 1));
  return in;
}

// StartTransfer for a C function that takes parts after `arguments`.
template <typename Function, typename... Arguments>
StatusOr<Transfer> StartParts(const std::vector<TransferPart> &parts,
                              const TransferOptions &options, Function function,
                              Arguments... arguments) {
  std::vector<PodlinkTransferPart> in;
  in.reserve(parts.size());
  for (const TransferPart &part : parts) {
    if (!part.local) return errors::InvalidArgument("part ", in.size(), " has no local cache");
    in.push_back(DescribePart(part));
  }
  return StartTransfer(options, function, arguments..., in.data(), in.size());
}

}  // namespace internal

// Starts to pull from caches of one peer. All parts are checked before a byte moves, and no two may
// write to the same byte of one cache. Layers are given in the parts, and not in the options.
inline StatusOr<Transfer> PullParts(const Node &node, const std::vector<TransferPart> &parts,
                                    const TransferOptions &options = {}) {
  return internal::StartParts(parts, options, PodlinkPullParts, node.handle());
}

// PullParts the other way. The local blocks must not change until the transfer has ended.
inline StatusOr<Transfer> PushParts(const Node &node, const std::vector<TransferPart> &parts,
                                    const TransferOptions &options = {}) {
  return internal::StartParts(parts, options, PodlinkPushParts, node.handle());
}

// PullHeld for any of a hold's caches, blocks and slices. With no parts it reads nothing.
inline StatusOr<Transfer> PullHeldParts(const Peer &peer, const std::string &key,
                                        const std::vector<TransferPart> &parts,
                                        const TransferOptions &options = {}) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(key, "the key"));
  return internal::StartParts(parts, options, PodlinkPullHeldParts, peer.node(), peer.handle(),
                              key.c_str());
}

}  // namespace podlink

#endif
