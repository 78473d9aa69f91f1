#include "podlink/kv_parts.hpp"

#include <numeric>

#include "expect.hpp"
#include "podlink/kv_hold.hpp"
#include "podlink/kv_pending.hpp"

namespace podlink {
namespace {

using namespace std::chrono_literals;
using Values = std::vector<int32_t>;
using Reason = CacheEvent::Reason;
using Release = std::pair<std::string, Reason>;
using S = CacheSlice;

Status Finish(const StatusOr<Transfer> &started) {
  return started.ok() ? started->Wait() : started.status();
}

testing::AssertionResult Says(const Status &status, const std::string &part) {
  if (status.message().find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << status;
}

// The server's memory counts from 0. Its "kv" has two interleaved tensors of three blocks of two
// heads by three tokens, in which the tokens are the wider axis. So the item at (tensor, block,
// head, token) is 6 tensor + 12 block + head + 2 token. The client's cache is dense, with one
// block.
class KvPartsTest : public testing::TestWithParam<const char *> {
 protected:
  KvPartsTest() {
    options_.timeout = 1min;
    std::iota(theirs_.begin(), theirs_.end(), 0);
  }
  static Node Open() {
    NodeOptions options;
    options.listen = "127.0.0.1:0";
    options.fabric = GetParam();
    return *Node::Create(options);
  }
  Release NextRelease() {
    CacheEvent event = *NextCacheEvent(server_, 1min);
    return {event.key, event.reason};
  }
  bool NoEvent() { return errors::IsDeadlineExceeded(NextCacheEvent(server_, 0s).status()); }
  // The first tensor after a pull of block 1 into zeros.
  Values Sliced(std::vector<PodlinkSlice> local, std::vector<PodlinkSlice> remote) {
    std::fill(ours_.begin(), ours_.end(), 0);
    EXPECT_OK(Finish(PullParts(client_, {{&local_, {0}, &remote_, {1}, local, remote}}, options_)));
    return {ours_.begin(), ours_.begin() + 6};
  }

  Values theirs_ = Values(36), ours_ = Values(12), state_ = {7, 8}, inbox_ = Values(2);
  Node server_ = Open(), client_ = Open();
  Cache served_ = *Cache::RegisterStrided(server_, "kv", {&theirs_[0], &theirs_[6]}, DT_INT32,
                                          {3, 2, 3}, {48, 4, 8});
  Cache states_ = *Cache::Register(server_, "", {state_.data()}, DT_INT32, {2, 1});
  Cache local_ = *Cache::Register(client_, "", {&ours_[0], &ours_[6]}, DT_INT32, {1, 2, 3});
  Cache local_states_ = *Cache::Register(client_, "", {inbox_.data()}, DT_INT32, {2, 1});
  Peer peer_ = *client_.Link(server_.address(), 1min);
  RemoteCache remote_ = *RemoteCache::Open(peer_, "kv");
  TransferOptions options_;
};

INSTANTIATE_TEST_SUITE_P(Fabrics, KvPartsTest, testing::Values("auto", "shm", "tcp"));

TEST_P(KvPartsTest, ItemsArePairedByIndexWhateverTheStrides) {
  EXPECT_TRUE(served_.tensors().empty());
  ASSERT_OK(Finish(remote_.Pull({1}, local_, {0}, options_)));
  EXPECT_EQ(ours_, (Values{12, 14, 16, 13, 15, 17, 18, 20, 22, 19, 21, 23}));

  Cache backwards = *Cache::RegisterStrided(client_, "", {&ours_[5], &ours_[11]}, DT_INT32,
                                            {1, 2, 3}, {0, -12, -4});
  ASSERT_OK(Finish(remote_.Pull({0}, backwards, {0}, options_)));
  EXPECT_EQ(ours_, (Values{5, 3, 1, 4, 2, 0, 11, 9, 7, 10, 8, 6}));
}

TEST_P(KvPartsTest, StridesThatCannotBeACachesAreRefused) {
  auto refusal = [&](std::vector<int64_t> strides) {
    return Cache::RegisterStrided(client_, "", {&ours_[0], &ours_[2]}, DT_INT32, {2, 2}, strides)
        .status();
  };
  EXPECT_OK(refusal({16, 4}));
  EXPECT_TRUE(Says(refusal({}), "2 axes, but there are no strides"));
  EXPECT_TRUE(Says(refusal({4}), "2 axes, but there are 1 strides"));
  EXPECT_TRUE(Says(refusal({16, 0}), "one axis runs into another"));
  EXPECT_TRUE(Says(refusal({16, 8}), "tensors 0 and 1 share memory"));
}

TEST_P(KvPartsTest, SlicesFollowNumPy) {
  EXPECT_EQ(Sliced({S::Index(0)}, {S::Index(-1)}), (Values{13, 15, 17, 0, 0, 0}));
  EXPECT_EQ(Sliced({S::All(), S::Range({}, 2)}, {S::Ellipsis(), S::Range(1, {})}),
            (Values{14, 16, 0, 15, 17, 0}));
  EXPECT_EQ(Sliced({}, {S::Ellipsis(), S::Range({}, {}, -1)}), (Values{16, 14, 12, 17, 15, 13}));
  EXPECT_EQ(Sliced({S::Index(1), S::Range(0, 9, 2)}, {S::All(), S::Index(2)}),
            (Values{0, 0, 0, 16, 0, 17}));
}

TEST_P(KvPartsTest, APushHasPartsWithLayersOfTheirOwn) {
  std::iota(ours_.begin(), ours_.end(), 100);
  TransferPart head{&local_, {0}, &remote_, {0}, {S::Index(0)}, {S::Index(1)}, {1, 2}, {0, 1}};
  TransferPart whole{&local_, {0}, &remote_, {2}};
  options_.tag = "both";
  ASSERT_OK(Finish(PushParts(client_, {head, whole}, options_)));
  EXPECT_EQ(NextCacheEvent(server_, 1min)->tag, "both");
  EXPECT_EQ(Values(&theirs_[0], &theirs_[8]), (Values{0, 106, 2, 107, 4, 108, 6, 7}));
  EXPECT_EQ(Values(&theirs_[23], &theirs_[31]), (Values{23, 100, 103, 101, 104, 102, 105, 106}));
}

TEST_P(KvPartsTest, ByteRangesCrossSeveralRegions) {
  Cache all = *Cache::RegisterRegion(server_, "all", theirs_.data(), 144, CacheAccess::kReadOnly);
  Cache state = *Cache::RegisterRegion(server_, "state", state_.data(), 8);
  Cache inbox = *Cache::RegisterRegion(client_, "", inbox_.data(), 8);
  EXPECT_EQ(inbox.tensor(0).data(), inbox_.data());
  RemoteCache remotes[] = {*RemoteCache::Open(peer_, "all"), *RemoteCache::Open(peer_, "state")};
  std::vector<TransferPart> parts = {
      {&inbox, {}, &remotes[0]}, {&inbox, {}, &remotes[1]}, {&inbox, {}, &remotes[1]}};
  parts[0].ranges = {{140, 0, 4}};
  parts[1].ranges = {{4, 4, 4}};
  parts[2].ranges.emplace();
  ASSERT_OK(Finish(PullParts(client_, parts, options_)));
  EXPECT_EQ(inbox_, (Values{35, 8}));
  parts[0].ranges = {{0, 0, 4}};
  EXPECT_TRUE(errors::IsPermissionDenied(Finish(PushParts(client_, parts, options_))));
  EXPECT_TRUE(Says(Cache::RegisterRegion(client_, "", nullptr, 8).status(), "NULL"));
}

TEST_P(KvPartsTest, OneBadPartMovesNothing) {
  const TransferPart good{&local_, {0}, &remote_, {1}, {S::Index(0)}, {S::Index(0)}};
  auto refusal = [&](TransferPart bad) {
    return Finish(PullParts(client_, {good, bad}, options_));
  };
  EXPECT_EQ(refusal({}), errors::InvalidArgument("part 1 has no local cache"));
  EXPECT_TRUE(errors::IsInvalidArgument(refusal({&local_, {0}})));
  EXPECT_TRUE(Says(refusal(good), "parts 0 and 1 both write"));
  EXPECT_TRUE(Says(refusal({&local_, {0}, &remote_, {1}, {S::Index(1)}}), "sliced block shape"));
  options_.layers = {0, 1};
  EXPECT_TRUE(Says(Finish(PullParts(client_, {good}, options_)), "the options have layers"));
  EXPECT_EQ(ours_, Values(12));
}

TEST_P(KvPartsTest, AHoldOfTwoCachesIsPulledInPart) {
  ASSERT_OK(PublishHoldAll(server_, "r", {{&served_, {0, 1, 2}}, {&states_, {1, 0}}}, 10min));
  EXPECT_EQ(*PendingClaim::Start(peer_, "r", options_)->Result(), (std::vector<size_t>{3, 2}));
  TransferPart states{&local_states_, {0, 1}}, last{&local_, {0}}, none{&local_};
  last.positions = {2};
  none.positions.emplace();
  last.held_cache = none.held_cache = 0;
  states.held_cache = SIZE_MAX;
  EXPECT_TRUE(Says(Finish(PullHeldParts(peer_, "r", {states}, options_)), "only 2 caches"));
  states.held_cache = 1;
  ASSERT_OK(Finish(PullHeldParts(peer_, "r", {states, last, none}, options_)));
  EXPECT_EQ(inbox_, (Values{8, 7}));
  EXPECT_EQ(ours_, (Values{24, 26, 28, 25, 27, 29, 30, 32, 34, 31, 33, 35}));
  EXPECT_EQ(NextRelease(), Release("r", Reason::kPulled));
  EXPECT_TRUE(NoEvent());
  EXPECT_TRUE(Says(PublishHoldAll(server_, "r", {{&served_}, {}}, 1min), "cache 1 of the hold"));
}

TEST_P(KvPartsTest, ReadersMayComeEarlyAndShareAHold) {
  options_.readers = 3;
  EXPECT_TRUE(errors::IsNotFound(Finish(StartDeclineHold(peer_, "r", options_))));
  options_.early = true;
  ASSERT_OK(Finish(StartDeclineHold(peer_, "r", options_)));
  Transfer pull = *PullHeld(peer_, "r", local_states_, {1}, options_);
  EXPECT_EQ(*pull.Poll(20ms), TransferState::kRunning);
  ASSERT_OK(PublishHold("r", states_, {0}, 10min));
  ASSERT_OK(pull.Wait());
  EXPECT_EQ(inbox_, (Values{0, 7}));
  EXPECT_TRUE(NoEvent());
  ASSERT_OK(Finish(PullHeldParts(peer_, "r", {}, options_)));
  EXPECT_EQ(NextRelease(), Release("r", Reason::kDeclined));
}

TEST_P(KvPartsTest, ARenewedHoldOutlastsItsLease) {
  // On a busy machine the renewal may come too late for a short lease.
  for (auto lease : {50ms, 500ms, 5000ms}) {
    ASSERT_OK(PublishHold("r", states_, {0}, lease));
    ASSERT_OK(Finish(RenewHolds(peer_, {"absent", "r"}, 10min, options_)));
    ASSERT_OK(PublishHold("clock", states_, {0}, lease + 20ms));
    if (NextRelease().first == "clock") break;
    ASSERT_EQ(NextRelease().first, "clock");
  }
  EXPECT_TRUE(*WithdrawHold(server_, "r"));
  EXPECT_TRUE(Says(RenewHolds(peer_, {std::string("r\0", 2)}, 1min).status(), "NUL"));
  EXPECT_TRUE(Says(RenewHolds(peer_, {"r"}, 0s).status(), "lease"));
}

TEST_P(KvPartsTest, OneQueueTellsOfLinksAndClaims) {
  Node stranger = Open();
  options_.early = true;
  PendingLink link = *PendingLink::Start(stranger, server_.address(), options_);
  PendingClaim claim = *PendingClaim::Start(peer_, "r", options_);
  PendingClaim cancelled = *PendingClaim::Start(peer_, "r", options_);
  TransferQueue queue = *TransferQueue::Create();
  ASSERT_OK(queue.Watch(link));
  ASSERT_OK(queue.Watch(claim));
  EXPECT_EQ(*queue.Take(1min), std::vector{link.handle()});
  EXPECT_EQ(*cancelled.Cancel(), TransferState::kFailed);
  EXPECT_TRUE(errors::IsCancelled(cancelled.Result().status()));

  ASSERT_OK(PublishHold("r", states_, {0, 1}, 10min));
  EXPECT_EQ(*queue.Take(1min), std::vector{claim.handle()});
  EXPECT_EQ(*claim.Result(), std::vector<size_t>{2});
  Peer linked = *link.Result();
  ASSERT_OK(DeclineHold(linked, "r", 1min));
  StatusOr<PendingLink> bad = PendingLink::Start(stranger, "no port");
  EXPECT_TRUE(Says(bad.ok() ? bad->Result().status() : bad.status(), "no port"));
}

}  // namespace
}  // namespace podlink
