#include "podlink/datadist.hpp"

#include <cstdlib>
#include <stdexcept>

#include "expect.hpp"

namespace podlink::datadist {
namespace {

using namespace std::chrono_literals;
using Keys = AllocateRequest::Keys;
using Texts = std::vector<std::string>;

constexpr uint64_t kPrompt = 1, kDecoder = 2;

// Two layers of two tensors, each with three rows of two bytes.
AllocateRequest Small(int64_t id, Keys keys = Keys::kRequests, std::vector<uint64_t> ids = {}) {
  return {id, 4, ItemType::kUint8, {3, 2}, keys, std::move(ids), 9};
}

// The tensors of a cache, with a dot for each zero.
Texts Contents(const Service &service, int64_t id) {
  Texts texts;
  for (int64_t i = 0; i < 4; i++) {
    texts.emplace_back(service.Get(id, i)->tensor_data());
    std::replace(texts.back().begin(), texts.back().end(), '\0', '.');
  }
  return texts;
}

void Fill(const Service &service, const AllocateRequest &request) {
  const std::vector<uint64_t> addresses = *service.Allocate(request);
  const Texts texts = {"abcdef", "ghijkl", "ABCDEF", "GHIJKL"};
  for (size_t i = 0; i < 4; i++) texts[i].copy(reinterpret_cast<char *>(addresses.at(i)), 6);
}

class DataDist : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(prompt.SwitchRole(Role::kPrompt, "127.0.0.1:0"));
    const std::string address = *internal::FetchString(PodlinkNodeAddress, far.handle());
    LinkRequest link(LinkOperation::kLink, 1min);
    link.Add(kDecoder, kPrompt, {*ParseAddressPair("127.0.0.1", address)});
    ASSERT_OK(LinkReqHandler(near).Run(link).at(0));
    landing = *decoder.Allocate(Small(5));
  }

  static Node Open() {
    NodeOptions options;
    options.fabric = "tcp";
    return *Node::Create(options);
  }

  Node far = Open(), near = Open();
  Service prompt{far}, decoder{near.handle()};
  std::vector<uint64_t> landing;
};

TEST_F(DataDist, APullUsesUpARequestKey) {
  Fill(prompt, Small(1, Keys::kRequests, {kNone, 7}));
  EXPECT_OK(prompt.Deallocate(1));
  const PullRequest pull{kPrompt, Key::Request(7, 9), {5, 2}};
  EXPECT_OK(decoder.Pull(pull, {}));
  EXPECT_EQ(Contents(decoder, 5), (Texts{"....cd", "....ij", "....CD", "....IJ"}));

  const LinkStatus again = decoder.Pull(pull, 1min);
  EXPECT_TRUE(errors::IsNotFound(again));
  EXPECT_EQ(again.link_code(), PODLINK_LINK_CACHE_NOT_FOUND);
  EXPECT_EQ(prompt.Get(1, 0).link_code(), PODLINK_LINK_CACHE_NOT_FOUND);
}

TEST_F(DataDist, APrefixKeyLastsUntilItIsRemoved) {
  Fill(prompt, Small(1, Keys::kPrefixes, {7}));
  PullRequest pull{kPrompt, Key::Prefix(7, 9), {5, 0}};
  pull.source_tensors = {2, 3};
  pull.destination_tensors = {1, 0};
  EXPECT_OK(decoder.Pull(pull, 1min));
  pull.destination.index = 1;
  pull.length_bytes = 1;
  pull.offsets = {1, 0};
  EXPECT_OK(decoder.Pull(pull, 1min));
  EXPECT_EQ(Contents(decoder, 5), (Texts{"GHH...", "ABB...", "......", "......"}));
  EXPECT_OK(prompt.RemoveIndex(Key::Prefix(7, 9)));
  EXPECT_EQ(decoder.Pull(pull, 1min).link_code(), PODLINK_LINK_CACHE_NOT_FOUND);
}

TEST_F(DataDist, PullsBlocksByKeyAndARowById) {
  Fill(prompt, Small(1, Keys::kBlocks));
  EXPECT_OK(decoder.Pull({kPrompt, Key::Blocks(9), {5}, {{2, 0}, {0, 1}}}, 1min));
  EXPECT_EQ(decoder.Pull({kPrompt, Row{1, 1}, {5, 2}}, 1min).link_code(),
            PODLINK_LINK_INVALID_PARAMETER);  // a paged cache has no rows
  Fill(prompt, Small(2));
  EXPECT_OK(decoder.Pull({kPrompt, Row{2, 1}, {5, 2}}, 1min));
  EXPECT_EQ(Contents(decoder, 5), (Texts{"efabcd", "klghij", "EFABCD", "KLGHIJ"}));
}

TEST_F(DataDist, APullThatWouldReadAnotherCacheIsRefused) {
  AllocateRequest paged = Small(1, Keys::kBlocks);
  paged.model_id = 0;
  Fill(prompt, paged);
  Fill(prompt, Small(0));
  for (const auto &source : {decltype(PullRequest::source)(Row{0}), {Key::Prefix(7)}}) {
    EXPECT_EQ(decoder.Pull({kPrompt, source, {5}, {{0, 0}}}, 1min).link_code(),
              PODLINK_LINK_INVALID_PARAMETER);
  }
  EXPECT_EQ(Contents(decoder, 5), Texts(4, "......"));
}

TEST_F(DataDist, PushesALayerByIdAndByAddress) {
  Fill(prompt, Small(1));
  EXPECT_OK(prompt.Push({kDecoder, {{1, 2}, 0}, PushRequest::Layer{{5, 1}, 1}}, 1min));
  const PushRequest::Addresses addresses{landing[0], landing[1]};
  EXPECT_OK(prompt.Push({kDecoder, {{1}, 1}, addresses, {{0, 2}, {1, 0}}}, 1min));
  EXPECT_EQ(Contents(decoder, 5), (Texts{"CD..AB", "IJ..GH", "..ef..", "..kl.."}));
}

TEST_F(DataDist, ATransferIsGivenItsCancellation) {
  Fill(prompt, Small(1));
  const Within stale = Cancellation();
  const LinkStatus status = decoder.Pull({kPrompt, Row{1}, {5}}, stale);
  EXPECT_NE(status.message().find("cancellation"), std::string::npos);
}

TEST_F(DataDist, CopiesRowsAndBlocks) {
  Fill(decoder, Small(1));
  EXPECT_OK(decoder.Copy({1, 2}, {5, 0}));
  EXPECT_OK(decoder.Copy({1, 0}, {5, 1}, 1, 1));
  EXPECT_OK(decoder.CopyBlocks(5, {{0, 2}}));
  EXPECT_OK(decoder.CopyBlocks(5, {}));
  EXPECT_TRUE(errors::IsInvalidArgument(decoder.Copy({1, uint64_t{1} << 32}, {5, 0})));
  EXPECT_EQ(Contents(decoder, 5), (Texts{"ef.bef", "kl.hkl", "EF.BEF", "KL.HKL"}));
}

TEST_F(DataDist, RefusalsHaveTheirCodeAndTheirReason) {
  EXPECT_EQ(decoder.Allocate(Small(5)).link_code(), PODLINK_LINK_CACHE_ID_IN_USE);
  EXPECT_EQ(decoder.SwitchRole(Role::kMix).link_code(), PODLINK_LINK_LINKS_EXIST);
  EXPECT_NE(decoder.SwitchRole(Role::kPrompt, "host").message().find("host"), std::string::npos);
  AllocateRequest deep = Small(6), many = Small(6);
  deep.shape = TensorShape(std::vector<int64_t>(PODLINK_DATADIST_MAX_RANK + 1, 1));
  many.tensor_count = UINT32_MAX;
  for (const AllocateRequest &bad : {deep, many, Small(6, Keys::kBlocks, {1})})
    EXPECT_EQ(decoder.Allocate(bad).link_code(), PODLINK_LINK_INVALID_PARAMETER);
  EXPECT_TRUE(errors::IsInvalidArgument(decoder.Allocate(Small(6), {}).status()));
}

TEST(DataDistAllocator, LivesUntilItsLastTensorIsReleased) {
  auto live = std::make_shared<std::atomic<int>>(0);
  const auto allocator = [&](int limit) {
    return Allocator{
        [live, limit](ItemType type, const TensorShape &shape, size_t bytes) {
          EXPECT_TRUE(type == ItemType::kUint8 && shape.dim_size(0) == 3 && bytes == 6);
          if (*live == limit) throw std::runtime_error("no memory");
          ++*live;
          return std::aligned_alloc(PODLINK_DATADIST_ALIGNMENT, 512);
        },
        [live](void *data) {
          std::free(data);
          --*live;
        }};
  };
  Tensor kept;
  {
    const Node node = *Node::Create();
    EXPECT_THROW((void)Service(node).Allocate(Small(1), allocator(2)), std::runtime_error);
    EXPECT_TRUE(*live == 0 && live.use_count() == 1);
    const std::vector<uint64_t> addresses = *Service(node).Allocate(Small(1), allocator(4));
    kept = *Service(node).Get(1, 3);
    EXPECT_EQ(reinterpret_cast<uint64_t>(kept.data()), addresses.at(3));
  }
  EXPECT_EQ(*live, 1);
  kept = {};
  EXPECT_TRUE(*live == 0 && live.use_count() == 1);
}

}  // namespace
}  // namespace podlink::datadist
