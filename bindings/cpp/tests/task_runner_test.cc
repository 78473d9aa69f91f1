#include "podlink/task_runner.hpp"

#include <atomic>
#include <functional>
#include <future>
#include <stdexcept>

#include "expect.hpp"

namespace podlink {
namespace {

using namespace std::chrono_literals;

// Counts up to `size`, or for ever. `before` may fail or block instead of giving a number.
class Range : public data::TaskIterator {
 public:
  explicit Range(int64_t size = kInfiniteCardinality, std::function<Status(int64_t)> before = {})
      : size_(size), before_(std::move(before)) {}

  Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    if (next_ == size_) {
      end_of_sequence = true;
      return OkStatus();
    }
    int64_t value = next_++;
    if (before_) PODLINK_RETURN_IF_ERROR(before_(value));
    element.emplace_back(value);
    return OkStatus();
  }
  int64_t Cardinality() const override { return size_; }

 private:
  int64_t size_, next_ = 0;
  std::function<Status(int64_t)> before_;
};

std::string Next(TaskRunner &runner, const GetElementRequest &request = {}) {
  GetElementResult result;
  result.components.emplace_back(-1);  // every field must be set
  result.end_of_sequence = result.skip = true;
  if (Status status = runner.GetNext(request, result); !status.ok())
    return PodlinkCodeName(status.raw_code());
  EXPECT_EQ(result.components.empty(), result.skip || result.end_of_sequence);
  if (result.components.empty()) return result.skip ? "skip" : "end";
  return std::to_string(result.components[0].scalar<int64_t>()());
}

GetElementRequest As(const std::string &trainer_id) {
  GetElementRequest request;
  request.set_trainer_id(trainer_id);
  return request;
}

TEST(FirstComeFirstServed, GivesOutcomesInOrder) {
  FirstComeFirstServedTaskRunner runner(std::make_unique<Range>(4, [](int64_t n) {
    if (n == 2) throw std::runtime_error("bad record");
    return n == 1 ? errors::Aborted("scripted") : OkStatus();
  }));
  EXPECT_EQ(Next(runner), "0");
  GetElementResult result;
  EXPECT_EQ(runner.GetNext(result), errors::Aborted("scripted"));
  EXPECT_EQ(runner.GetNext(result), errors::Unknown("bad record"));
  ASSERT_OK(runner.GetNext(result));
  EXPECT_EQ(result.element_index, 1);
  EXPECT_EQ(result.EstimatedMemoryUsageBytes(), 50U);
  EXPECT_TRUE(result.Copy().components[0].SharesBufferWith(result.components[0]));
  EXPECT_EQ(Next(runner), "end");
  runner.Cancel();
  EXPECT_EQ(Next(runner), "CANCELLED");
}

TEST(FirstComeFirstServed, GivesEachElementToOneThread) {
  FirstComeFirstServedTaskRunner runner(std::make_unique<Range>(1000));
  std::vector<std::atomic<int>> seen(1000);
  std::vector<std::thread> threads(10);
  for (auto &thread : threads) {
    thread = std::thread([&] {
      for (std::string got; (got = Next(runner)) != "end";) seen.at(std::stoul(got))++;
    });
  }
  for (auto &thread : threads) thread.join();
  EXPECT_EQ(std::count(seen.begin(), seen.end(), 1), 1000);
}

TEST(FirstComeFirstServed, TellsABlockedIteratorToStop) {
  static std::atomic<int> waiting, destroyed;
  struct Blocked : Range {
    std::promise<void> cancelled;
    Status GetNext(std::vector<Tensor> &, bool &) override {
      waiting++;
      cancelled.get_future().wait();
      return errors::Cancelled("told to stop");
    }
    void OnCancel() noexcept override { cancelled.set_value(); }
    ~Blocked() override { destroyed++; }
  };
  {
    FirstComeFirstServedTaskRunner runner(std::make_unique<Blocked>());
    GetElementResult result;
    EXPECT_TRUE(errors::IsDeadlineExceeded(runner.GetNext({}, result, 1ms)));
    Cancellation cancellation;
    cancellation.Cancel();
    EXPECT_TRUE(errors::IsCancelled(runner.GetNext({}, result, {1h, cancellation})));
    GetElementRequest may_skip;
    may_skip.set_allow_skip(true);
    EXPECT_EQ(Next(runner, may_skip), "skip");
    ASSERT_TRUE(Eventually([] { return waiting == 1; }));
  }
  EXPECT_TRUE(Eventually([] { return destroyed == 1; }));
}

TEST(Caching, ASlowTrainerResumesAtTheOldest) {
  CachingTaskRunner runner(std::make_unique<Range>(), 150);
  for (int i = 0; i < 10; i++) EXPECT_EQ(Next(runner, As("fast")), std::to_string(i));
  EXPECT_EQ(Next(runner, As("slow")), "7");
  EXPECT_EQ(Next(runner, As("")), "INVALID_ARGUMENT");
  EXPECT_EQ(Next(runner, As({"slow\0er", 7})), "INVALID_ARGUMENT");
  EXPECT_NE(runner.Stats()->find("\"hits\":1,"), std::string::npos);

  CachingTaskRunner tiny(std::make_unique<Range>(), 0), huge(std::make_unique<Range>(), SIZE_MAX);
  EXPECT_EQ(Next(tiny, As("a")), "INVALID_ARGUMENT");
  EXPECT_EQ(Next(huge, As("a")), "0");
}

TEST(RoundRobin, DealsInOrderUntilTheSourceEnds) {
  RoundRobinTaskRunner runner(std::make_unique<Range>(302), 3, "worker");
  std::vector<std::thread> threads;
  for (int consumer = 0; consumer < 3; consumer++) {
    threads.emplace_back([&, consumer] {
      GetElementRequest request;
      request.set_consumer_index(consumer);
      for (int round = 0; round <= 100; round++) {
        request.set_round_index(round);
        EXPECT_EQ(Next(runner, request),
                  round < 100 ? std::to_string(3 * round + consumer) : "FAILED_PRECONDITION");
      }
    });
  }
  for (auto &thread : threads) thread.join();
}

TEST(Create, ChoosesAndRefuses) {
  TaskDef task;
  std::unique_ptr<TaskRunner> runner;
  auto create = [&](int64_t size) {
    return TaskRunner::Create({}, task, std::make_unique<Range>(size), runner);
  };
  ASSERT_OK(create(3));
  EXPECT_TRUE(dynamic_cast<FirstComeFirstServedTaskRunner *>(runner.get()));
  task.set_use_cross_trainer_cache(true);
  ASSERT_OK(create(3));
  EXPECT_TRUE(dynamic_cast<CachingTaskRunner *>(runner.get()));
  task.set_num_consumers(1);
  EXPECT_EQ(task.optional_num_consumers_case(), TaskDef::kNumConsumers);
  ASSERT_OK(create(kUnknownCardinality));
  EXPECT_TRUE(dynamic_cast<RoundRobinTaskRunner *>(runner.get()));
  EXPECT_TRUE(errors::IsFailedPrecondition(create(3)));
  task.set_num_consumers(0);
  EXPECT_TRUE(errors::IsInvalidArgument(create(kInfiniteCardinality)));
  EXPECT_TRUE(errors::IsInvalidArgument(TaskRunner::Create({}, {}, nullptr, runner)));
  EXPECT_EQ(Next(*runner), "0");

  RoundRobinTaskRunner broken(std::make_unique<Range>(), -1, "worker");
  EXPECT_EQ(Next(broken), "INVALID_ARGUMENT");
}

TEST(Source, CanBePushedTo) {
  Source source = *Source::Create();
  BasicTaskRunner runner({}, {}, source);
  EXPECT_OK(source.Put({Tensor(int64_t{5})}));
  EXPECT_OK(source.PutError(errors::DataLoss("torn")));
  EXPECT_OK(source.End());
  for (const char *want : {"5", "DATA_LOSS", "end"}) EXPECT_EQ(Next(runner), want);
}

}  // namespace
}  // namespace podlink
