#include <numeric>
#include <set>

#include "expect.hpp"
#include "podlink/kv_hold.hpp"

namespace podlink {
namespace {

using namespace std::chrono_literals;
using Values = std::vector<int32_t>;
using Kind = CacheEvent::Kind;
using Reason = CacheEvent::Reason;

Values Contents(const Cache &cache, size_t index) {
  const Tensor tensor = cache.tensor(index);
  return {tensor.flat<int32_t>().begin(), tensor.flat<int32_t>().end()};
}

Status Finish(const StatusOr<Transfer> &started) {
  return started.ok() ? started->Wait() : started.status();
}

// The server's cache has two tensors of four blocks, which hold 10 to 13 and 20 to 23.
class KvTest : public testing::TestWithParam<const char *> {
 protected:
  KvTest() {
    options_.timeout = 1min;
    for (int i = 0; i < 2; i++) {
      Items<int32_t> items = served_->tensor(i).flat<int32_t>();
      std::iota(items.begin(), items.end(), 10 * (i + 1));
    }
  }
  static Node Open() {
    NodeOptions options;
    options.listen = "127.0.0.1:0";
    options.fabric = GetParam();
    return *Node::Create(options);
  }
  std::pair<std::string, Reason> NextRelease() {
    CacheEvent event = *NextCacheEvent(server_, 1min);
    EXPECT_EQ(event.kind, Kind::kReleased);
    return {event.key, event.reason};
  }

  Node server_ = Open(), client_ = Open();
  StatusOr<Cache> served_ = Cache::Allocate(server_, "kv", 2, DT_INT32, {4, 1});
  Cache local_ = *Cache::Allocate(client_, "", 2, DT_INT32, {4, 1});
  Peer peer_ = *client_.Link(server_.address(), 1min);
  RemoteCache remote_ = *RemoteCache::Open(peer_, "kv");
  TransferOptions options_;
};

INSTANTIATE_TEST_SUITE_P(Fabrics, KvTest, testing::Values("auto", "tcp"));

TEST_P(KvTest, MovesByteRanges) {
  EXPECT_EQ(Finish(remote_.PullRanges(local_, {{8, 0, 8}}, options_)), OkStatus());
  EXPECT_EQ(Contents(local_, 1), (Values{22, 23, 0, 0}));
  EXPECT_EQ(Finish(remote_.PushRanges(local_, {{4, 0, 8}}, options_)), OkStatus());
  EXPECT_EQ(Contents(*served_, 0), (Values{13, 0, 12, 13}));
}

TEST_P(KvTest, PullsAndPushesBlocksAndTellsThePeer) {
  options_.tag = "there";
  ASSERT_OK(Finish(remote_.Pull({3, 0}, local_, {1, 2}, options_)));
  EXPECT_EQ(Contents(local_, 1), Values({0, 23, 20, 0}));
  CacheEvent read = *NextCacheEvent(server_, 1min);
  EXPECT_EQ(std::tie(read.kind, read.cache, read.tag), std::tuple(Kind::kRead, "kv", "there"));

  options_.tag = "back";
  options_.layers = {1, 2};
  options_.remote_layers = {0, 1};
  ASSERT_OK(Finish(remote_.Push(local_, {1}, {2}, options_)));
  CacheEvent written = *NextCacheEvent(server_, 1min);
  EXPECT_EQ(std::tie(written.kind, written.tag), std::tuple(Kind::kWritten, "back"));
  EXPECT_EQ(Contents(*served_, 0), Values({10, 11, 23, 13}));
  EXPECT_EQ(Contents(*served_, 1), Values({20, 21, 22, 23}));
}

TEST_P(KvTest, RegisteredMemoryIsUsedInPlace) {
  Values keys(2), values(2);
  Cache bare = *Cache::Register(client_, "", {keys.data(), values.data()}, DT_INT32, {2, 1});
  ASSERT_OK(Finish(remote_.Pull({1, 2}, bare, {1, 0}, options_)));
  EXPECT_EQ(values, Values({22, 21}));

  Cache shared = *Cache::Register(server_, "fixed", served_->tensors(), CacheAccess::kReadOnly);
  EXPECT_TRUE(shared.tensor(1).SharesBufferWith(served_->tensor(1)));
  RemoteCache fixed = *RemoteCache::Open(peer_, "fixed");
  CacheInfo info = *fixed.Describe(1min);
  EXPECT_EQ(std::tie(info.tensors, info.dtype, info.read_only), std::tuple(2U, DT_INT32, true));
  EXPECT_EQ(info.shape, TensorShape({4, 1}));
  EXPECT_FALSE(Finish(fixed.Push(bare, {0}, {0}, options_)).ok());
  EXPECT_EQ(Contents(shared, 0), Values({10, 11, 12, 13}));
}

TEST_P(KvTest, MistakesMoveNothing) {
  EXPECT_EQ(remote_.Pull({0, 1}, local_, {0}).status(),
            errors::InvalidArgument("pull: there are 2 remote blocks but 1 local ones"));
  EXPECT_TRUE(errors::IsInvalidArgument(remote_.Push(local_, {0, 1}, {0}).status()));
  EXPECT_FALSE(Finish(remote_.Pull({0, 4}, local_, {0, 1}, options_)).ok());
  EXPECT_EQ(Contents(local_, 0), Values(4));
  EXPECT_FALSE(Cache::Register(client_, "", {nullptr}, DT_INT32, {2, 1}).ok());
}

TEST_P(KvTest, DestroyingACacheMakesItStaleButKeepsItsTensors) {
  ASSERT_OK(remote_.Describe(1min).status());
  Tensor kept = served_->tensor(0);
  served_ = errors::NotFound("destroyed");
  EXPECT_TRUE(errors::IsFailedPrecondition(Finish(remote_.Pull({0}, local_, {0}, options_))));
  EXPECT_EQ(kept.flat<int32_t>()(3), 13);
}

TEST_P(KvTest, AQueueCollectsTransfersAsTheyEnd) {
  TransferQueue queue = *TransferQueue::Create();
  std::vector<Transfer> transfers;
  std::set<PodlinkTransfer> running;
  for (int64_t block = 0; block < 4; block++) {
    transfers.push_back(*remote_.Pull({block}, local_, {3 - block}, options_));
    ASSERT_OK(queue.Watch(transfers.back()));
    running.insert(transfers.back().handle());
  }
  while (!running.empty()) {
    std::vector<PodlinkTransfer> ended = *queue.Take(1min, 3);
    for (PodlinkTransfer handle : ended) ASSERT_EQ(running.erase(handle), 1U);
  }
  EXPECT_EQ(Contents(local_, 0), Values({13, 12, 11, 10}));
  EXPECT_EQ(*transfers[0].Poll(), TransferState::kSucceeded);
  EXPECT_EQ(*transfers[0].Cancel(), TransferState::kSucceeded);
  EXPECT_TRUE(errors::IsDeadlineExceeded(queue.Take(0s).status()));
}

TEST_P(KvTest, APullEndsItsHoldUnlessItKeepsIt) {
  ASSERT_OK(PublishHold("request", *served_, {2, 1}, 10min));
  EXPECT_EQ(*ClaimHold(peer_, "request", 1min), 2U);
  for (bool keep : {true, false}) {
    options_.keep_hold = keep;
    ASSERT_OK(Finish(PullHeld(peer_, "request", local_, {0, 1}, options_)));
  }
  EXPECT_EQ(Contents(local_, 0), Values({12, 11, 0, 0}));
  EXPECT_EQ(NextRelease(), std::pair(std::string("request"), Reason::kPulled));
  EXPECT_TRUE(errors::IsAborted(ClaimHold(peer_, "request", 1min).status()));
}

TEST_P(KvTest, EveryOtherEndOfAHoldGivesItsReason) {
  ASSERT_OK(PublishHold("a", *served_, {0}, 10min));
  ASSERT_OK(DeclineHold(peer_, "a", 1min));
  EXPECT_EQ(NextRelease(), std::pair(std::string("a"), Reason::kDeclined));
  ASSERT_OK(PublishHold("b", *served_, {0}, 10min));
  EXPECT_TRUE(*WithdrawHold(server_, "b"));
  EXPECT_FALSE(*WithdrawHold(server_, "b"));
  EXPECT_EQ(NextRelease(), std::pair(std::string("b"), Reason::kWithdrawn));
  ASSERT_OK(PublishHold("c", *served_, {0}, 1ms));
  EXPECT_EQ(NextRelease(), std::pair(std::string("c"), Reason::kExpired));
}

}  // namespace
}  // namespace podlink
