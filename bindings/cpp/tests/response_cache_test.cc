#include "podlink/response_cache.hpp"

#include <atomic>
#include <stdexcept>

#include "expect.hpp"

namespace podlink {
namespace {

struct Answers {
  std::vector<Tensor> tensors;
  std::vector<bool> dead;
  std::vector<Status> statuses;

  GrpcResponseCache::FinishResponseCB Callback() {
    return [this](const Tensor &tensor, bool is_dead, const Status &status) {
      tensors.push_back(tensor);
      dead.push_back(is_dead);
      statuses.push_back(status);
    };
  }
};

TEST(ResponseCache, DuplicatesShareTheFirstTensor) {
  for (int waiters : {1, 2}) {
    Answers answers;
    GrpcResponseCache cache;
    const Tensor value(int64_t{42});
    for (int i = 0; i < waiters; i++)
      EXPECT_EQ(cache.QueueRequest(1, 10, answers.Callback()), i > 0);
    cache.OnRequestFinished(1, value, false, OkStatus());
    cache.RequestFinished(1, Tensor(int64_t{43}), false, OkStatus());
    EXPECT_TRUE(cache.QueueRequest(1, 11, answers.Callback()));
    EXPECT_EQ(cache.size(), 1);
    cache.CleanEntriesForStep(10);
    EXPECT_EQ(cache.size(), 0);
    EXPECT_EQ(answers.statuses, std::vector<Status>(waiters + 1));
    for (const Tensor &tensor : answers.tensors) EXPECT_TRUE(tensor.SharesBufferWith(value));
  }
}

TEST(ResponseCache, FailuresAndDeadTensorsAreReplayed) {
  Answers answers;
  RpcResponseCache cache;
  cache.QueueRequest(0, 0, answers.Callback());
  cache.RequestFinished(0, Tensor(), true, errors::Internal("torn"));
  cache.QueueRequest(0, 0, answers.Callback());
  EXPECT_EQ(answers.statuses, std::vector<Status>(2, errors::Internal("torn")));
  EXPECT_EQ(answers.dead, std::vector<bool>(2, true));
  EXPECT_FALSE(answers.tensors.at(1).IsInitialized());
}

TEST(ResponseCache, RemovedRequestsAreAborted) {
  Answers answers;
  {
    RpcResponseCache cache;
    uint64_t stale = cache.Claim(1, 1, answers.Callback());
    cache.EraseRequestId(1);
    cache.QueueRequest(1, 1, [&](auto &&...) { throw cache.size(); });
    cache.QueueRequest(1, 1, answers.Callback());
    cache.RequestFinished(1, Tensor(1), false, OkStatus(), stale);
  }
  ASSERT_EQ(answers.statuses.size(), 2U);
  for (const Status &status : answers.statuses) EXPECT_TRUE(errors::IsAborted(status)) << status;
}

TEST(ResponseCache, AnExceptionReachesTheCallerAfterAllCallbacks) {
  Answers answers;
  RpcResponseCache cache;
  cache.QueueRequest(1, 1, [](auto &&...) { throw std::out_of_range("first"); });
  cache.QueueRequest(1, 1, [&](auto &&...) { cache.EraseRequestId(1); });
  cache.QueueRequest(1, 1, answers.Callback());
  EXPECT_THROW(cache.RequestFinished(1, Tensor(5), false, OkStatus()), std::out_of_range);
  EXPECT_EQ(answers.tensors.at(0).scalar<int>()(), 5);
}

TEST(ResponseCache, ThreadsComputeEachRequestOnce) {
  RpcResponseCache cache;
  std::atomic<int> computed{0}, answered{0};
  std::vector<std::thread> threads(4);
  for (auto &thread : threads) {
    thread = std::thread([&] {
      for (int64_t id = 0; id < 500; id++) {
        auto count = [&, id](const Tensor &t, auto &&...) {
          answered += t.scalar<int64_t>()() == id;
        };
        if (cache.QueueRequest(id, 0, count)) continue;
        computed++;
        cache.RequestFinished(id, Tensor(id), false, OkStatus());
      }
    });
  }
  for (auto &thread : threads) thread.join();
  EXPECT_EQ(computed, 500);
  EXPECT_EQ(answered, 2000);
}

TEST(ResponseCache, BadLimitsReachTheCallback) {
  Answers answers;
  RpcResponseCache cache(RpcResponseCache::Limits{-1});
  EXPECT_TRUE(cache.QueueRequest(1, 1, answers.Callback()));
  EXPECT_TRUE(errors::IsInvalidArgument(answers.statuses.at(0)));
}

TEST(RecentRequestIds, RefuseARepeat) {
  RecentRequestIds recent(4);
  int64_t id = GetUniqueRequestId();
  EXPECT_OK(recent.TrackUnique(id, "RecvTensor", "the request"));
  EXPECT_TRUE(errors::IsAborted(recent.TrackUnique(id, "RecvTensor")));
}

}  // namespace
}  // namespace podlink
