// The cache requests of LLM-DataDist, as typed values. podlink/datadist.h has the rules, and
// link.hpp makes the links that pulls and pushes use.
#ifndef PODLINK_DATADIST_HPP
#define PODLINK_DATADIST_HPP

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "podlink/datadist.h"
#include "podlink/link.hpp"
#include "podlink/tensor.hpp"

namespace podlink::datadist {

// No request id or prefix id.
inline constexpr uint64_t kNone = PODLINK_DATADIST_NONE;

enum class Role : int32_t {
  kPrompt = PODLINK_ROLE_PROMPT,
  kDecoder = PODLINK_ROLE_DECODER,
  kMix = PODLINK_ROLE_MIX,
};

// The types of items, with CANN's numbers.
enum class ItemType : int32_t {
  kFloat = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 6,
  kUint16 = 7,
  kUint32 = 8,
  kInt64 = 9,
  kUint64 = 10,
  kDouble = 11,
  kBool = 12,
  kQint8 = 18,
  kQint16 = 19,
  kQint32 = 20,
  kQuint8 = 21,
  kQuint16 = 22,
  kDual = 25,
  kBfloat16 = 27,
  kInt4 = 29,
  kUint1 = 30,
  kInt2 = 31,
  kUint2 = 32,
};

struct Key {
  // Names a row, until a pull has read it.
  static Key Request(uint64_t id, uint64_t model_id = 0) { return {id, kNone, model_id}; }
  // Names a row, until it is removed.
  static Key Prefix(uint64_t id, uint64_t model_id = 0) { return {kNone, id, model_id}; }
  // Names a whole paged cache.
  static Key Blocks(uint64_t model_id = 0) { return {kNone, kNone, model_id}; }

  uint64_t request_id = kNone, prefix_id = kNone, model_id = 0;
};

// A row of a cache. A transfer of blocks reads only the id.
struct Row {
  int64_t cache_id = -1;
  uint64_t index = 0;
};

struct BlockPair {
  uint64_t source = 0, destination = 0;
};

struct AllocateRequest {
  enum class Keys { kRequests, kPrefixes, kBlocks };

  int64_t cache_id = 1;
  uint32_t tensor_count = 0;
  ItemType type = ItemType::kFloat16;
  TensorShape shape = {};
  Keys keys = Keys::kRequests;
  // Id i is the key of row i, unless it is kNone. With kBlocks there are none.
  std::vector<uint64_t> ids = {};
  uint64_t model_id = 0;
};

// Supplies a cache's memory. It is copied, and the copy lives until the last release.
struct Allocator {
  // Returns memory aligned to PODLINK_DATADIST_ALIGNMENT, or null. What it throws comes out of
  // Service::Allocate.
  std::function<void *(ItemType type, const TensorShape &shape, size_t bytes)> allocate;
  // Called once for each tensor, on any thread. It must not throw.
  std::function<void(void *data)> release;
};

struct PullRequest {
  struct Offsets {
    uint64_t source_bytes = 0, destination_bytes = 0;
  };

  uint64_t peer_cluster_id = 0;
  std::variant<Key, Row> source = {};
  Row destination = {};
  // With none, one row is pulled.
  std::vector<BlockPair> blocks = {};
  // Empty means all.
  std::vector<uint64_t> source_tensors = {}, destination_tensors = {};
  // Of each row or block; 0 is the rest of the destination's.
  uint64_t length_bytes = 0;
  // A pull with offsets keeps its key.
  std::optional<Offsets> offsets = {};
};

struct PushRequest {
  struct Layer {
    Row row = {};
    uint64_t index = 0;
  };
  // In the peer's process, as its Allocate returned them.
  struct Addresses {
    uint64_t key = 0, value = 0;
  };

  uint64_t peer_cluster_id = 0;
  Layer source = {};
  std::variant<Layer, Addresses> destination = Layer{{}, 0};
  // With none, one row is pushed.
  std::vector<BlockPair> blocks = {};
  // Of each row or block; 0 is all of the source's.
  uint64_t length_bytes = 0;
  uint64_t tensors_per_layer = 2;
};

// Runs requests on a node's caches. Calls may overlap. Once the node is gone they fail.
class Service {
 public:
  explicit Service(const Node &node) : node_(node.handle()) {}
  explicit Service(PodlinkNode node) : node_(node) {}

  // Returns the address of each tensor. The memory is the library's, and starts as zeros.
  LinkStatusOr<std::vector<uint64_t>> Allocate(const AllocateRequest &request) const {
    return AllocateWith(request, nullptr);
  }

  LinkStatusOr<std::vector<uint64_t>> Allocate(const AllocateRequest &request,
                                               Allocator allocator) const {
    if (!allocator.allocate || !allocator.release)
      return Invalid("the allocator needs both allocate and release");
    const std::unique_ptr<Lender, void (*)(Lender *)> lender(new Lender{std::move(allocator)},
                                                             Lender::Leave);
    const PodlinkDataDistAllocator table{sizeof table, Lender::Take, Lender::Drop, lender.get()};
    const internal::ExceptionRelay relay;
    auto addresses = AllocateWith(request, &table);
    relay.Rethrow();
    return addresses;
  }

  // The cache lives on while it has a request key, a prefix key or a transfer.
  LinkStatus Deallocate(int64_t cache_id) const {
    return Run(PodlinkDataDistDeallocate, Pack(PodlinkDataDistDeallocateRequest{cache_id}));
  }

  // The cache's own memory, which stays valid once the cache is gone.
  LinkStatusOr<Tensor> Get(int64_t cache_id, int64_t tensor_index) const {
    PodlinkTensor view{};
    LinkStatus status =
        Run(PodlinkDataDistGet, Pack(PodlinkDataDistGetRequest{cache_id, tensor_index}), &view);
    if (!status.ok()) return status;
    return Tensor(view, std::make_shared<const Handle>(Handle(view.owner)));
  }

  // Succeeds if there is no such key.
  LinkStatus RemoveIndex(const Key &key) const {
    return Run(PodlinkDataDistRemoveIndex, Pack(PodlinkDataDistRemoveIndexRequest{
                                               key.request_id, key.prefix_id, key.model_id}));
  }

  // Copies within this node, in every tensor. A size of -1 is the rest of the source row.
  LinkStatus Copy(const Row &source, const Row &destination, uint64_t offset_bytes = 0,
                  int64_t size_bytes = -1) const {
    if (std::max(source.index, destination.index) > UINT32_MAX)
      return Invalid("a copy's rows must fit 32 bits");
    return Run(PodlinkDataDistCopy,
               Pack(PodlinkDataDistCopyRequest{
                   source.cache_id, destination.cache_id, static_cast<uint32_t>(source.index),
                   static_cast<uint32_t>(destination.index), offset_bytes, size_bytes, 0}));
  }

  // Copies blocks within one cache, in the order of the list.
  LinkStatus CopyBlocks(int64_t cache_id, const std::vector<BlockPair> &blocks) const {
    if (blocks.empty()) return {};
    return Run(
        PodlinkDataDistCopy,
        Pack(PodlinkDataDistCopyRequest{cache_id, cache_id, 0, 0, 0, 0, Count(blocks)}, blocks));
  }

  // The node must have no link. A prompt node listens on an address such as "10.0.0.5:26000".
  LinkStatus SwitchRole(Role role, const std::string &listen = {}) const {
    AddressPair address{};
    if (role == Role::kPrompt) {
      StatusOr<AddressPair> parsed = ParseAddressPair(listen, listen);
      if (!parsed.ok()) return Invalid(parsed.status().message());
      address = *parsed;
    }
    return Run(PodlinkDataDistSwitchRole,
               Pack(PodlinkDataDistSwitchRoleRequest{static_cast<int32_t>(role), address.local_ip,
                                                     address.local_port}));
  }

  // Fetches from a peer that this node has linked to. Once it returns, nothing more is written.
  LinkStatus Pull(const PullRequest &request, Within within = std::chrono::seconds(1)) const {
    const Key *by_key = std::get_if<Key>(&request.source);
    const Key key = by_key ? *by_key : Key{};
    const Row row = by_key ? Row{} : *std::get_if<Row>(&request.source);
    // The peer would take either of these for the blocks key, and send another cache.
    const bool paged = !request.blocks.empty();
    if (!by_key && row.cache_id < (paged ? 1 : 0))
      return Invalid("a pull by id needs an id of 0 or more, and one of blocks 1 or more");
    if (paged && key.prefix_id != kNone) return Invalid("a prefix key names a row, not blocks");

    PodlinkDataDistPullRequest head{};
    head.request_id = key.request_id;
    head.prefix_id = key.prefix_id;
    head.model_id = key.model_id;
    head.source_id = row.cache_id;
    head.source_row = row.index;
    head.destination_id = request.destination.cache_id;
    head.destination_row = request.destination.index;
    head.destination_tensor_count = Count(request.destination_tensors);
    head.source_tensor_count = Count(request.source_tensors);
    if (request.offsets) {
      head.with_offset = 1;
      head.source_offset_bytes = request.offsets->source_bytes;
      head.destination_offset_bytes = request.offsets->destination_bytes;
    }
    return Transfer(PodlinkDataDistPull, head, request, within, request.destination_tensors,
                    request.source_tensors);
  }

  // Sends one layer to a peer that has linked to this node, and waits until the peer has it.
  LinkStatus Push(const PushRequest &request, Within within = std::chrono::seconds(1)) const {
    PodlinkDataDistPushRequest head{};
    head.source_id = request.source.row.cache_id;
    head.source_row = request.source.row.index;
    head.source_layer = request.source.index;
    head.tensors_per_layer = request.tensors_per_layer;
    head.destination_id = -1;
    if (const auto *layer = std::get_if<PushRequest::Layer>(&request.destination)) {
      head.destination_id = layer->row.cache_id;
      head.destination_row = layer->row.index;
      head.destination_layer = layer->index;
    } else if (const auto *addresses = std::get_if<PushRequest::Addresses>(&request.destination)) {
      head.key_address = addresses->key;
      head.value_address = addresses->value;
    }
    return Transfer(PodlinkDataDistPush, head, request, within);
  }

 private:
  // Keeps an Allocator for the call of Allocate, and for each tensor that it has lent.
  struct Lender {
    static void *Take(void *user_data, int32_t type, const int64_t *shape, int32_t rank,
                      size_t bytes) noexcept {
      auto *self = static_cast<Lender *>(user_data);
      void *data = nullptr;
      internal::ExceptionRelay::Run([&] {
        const TensorShape sizes(std::vector<int64_t>(shape, shape + rank));
        data = self->allocator.allocate(static_cast<ItemType>(type), sizes, bytes);
      });
      if (data) self->users++;
      return data;
    }

    static void Drop(void *user_data, void *data) noexcept {
      auto *self = static_cast<Lender *>(user_data);
      self->allocator.release(data);
      Leave(self);
    }

    static void Leave(Lender *self) {
      if (--self->users == 0) delete self;
    }

    Allocator allocator;
    std::atomic<size_t> users{1};
  };

  static LinkStatus Invalid(const std::string &why) {
    return {PODLINK_LINK_INVALID_PARAMETER, errors::InvalidArgument(why)};
  }

  // A count that is cut short disagrees with the request's length, so the library refuses it.
  template <typename Item>
  static uint32_t Count(const std::vector<Item> &list) {
    return static_cast<uint32_t>(list.size());
  }

  template <typename Head, typename... Items>
  static std::string Pack(const Head &head, const std::vector<Items> &...lists) {
    std::string packed(reinterpret_cast<const char *>(&head), sizeof head);
    (packed.append(reinterpret_cast<const char *>(lists.data()), lists.size() * sizeof(Items)),
     ...);
    return packed;
  }

  template <typename Function, typename... Arguments>
  LinkStatus Run(Function function, const std::string &packed, Arguments... arguments) const {
    PodlinkError error;
    const int32_t code = function(node_, packed.data(), packed.size(), arguments..., &error);
    return code == PODLINK_LINK_OK ? LinkStatus() : LinkStatus(code, Status(error));
  }

  // Adds what pulls and pushes have in common.
  template <typename Function, typename Head, typename Request, typename... Lists>
  LinkStatus Transfer(Function function, Head head, const Request &request, const Within &within,
                      const Lists &...lists) const {
    head.peer_cluster_id = request.peer_cluster_id;
    head.length_bytes = request.length_bytes;
    // In a request 0 means 1 s, and PODLINK_FOREVER reads as the longest time.
    head.timeout_us = within.timeout_us() == 0 ? 1 : static_cast<uint64_t>(within.timeout_us());
    head.destination_block_count = head.source_block_count = Count(request.blocks);
    std::vector<uint64_t> destination, source;
    for (const BlockPair &pair : request.blocks) {
      destination.push_back(pair.destination);
      source.push_back(pair.source);
    }
    return Run(function, Pack(head, destination, source, lists...), within.cancellation());
  }

  LinkStatusOr<std::vector<uint64_t>> AllocateWith(const AllocateRequest &request,
                                                   const PodlinkDataDistAllocator *table) const {
    const bool paged = request.keys == AllocateRequest::Keys::kBlocks;
    if (paged && !request.ids.empty()) return Invalid("a cache under a blocks key takes no ids");
    const std::vector<uint64_t> ids = paged ? std::vector<uint64_t>{kNone} : request.ids;
    PodlinkDataDistAllocateRequest head{};
    head.cache_id = request.cache_id;
    head.is_prefix = request.keys == AllocateRequest::Keys::kPrefixes;
    head.is_blocks = paged;
    head.tensor_count = request.tensor_count;
    head.data_type = static_cast<int32_t>(request.type);
    head.sequence_axis = -1;
    head.rank = static_cast<uint32_t>(request.shape.dims());
    for (int axis = 0; axis < std::min(request.shape.dims(), PODLINK_DATADIST_MAX_RANK); axis++)
      head.shape[axis] = request.shape.dim_size(axis);
    head.model_id = request.model_id;
    head.id_count = ids.size();
    std::vector<uint64_t> addresses(
        std::min<size_t>(request.tensor_count, PODLINK_DATADIST_MAX_TENSORS));
    LinkStatus status =
        Run(PodlinkDataDistAllocate, Pack(head, ids), table, addresses.data(), addresses.size());
    if (!status.ok()) return status;
    return addresses;
  }

  PodlinkNode node_;
};

}  // namespace podlink::datadist

#endif
