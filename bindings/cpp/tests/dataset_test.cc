#include "podlink/dataset.hpp"

#include <sys/wait.h>

#include <atomic>
#include <future>
#include <stdexcept>

#include "expect.hpp"

namespace podlink::dataset {
namespace {

using namespace std::chrono_literals;
using Numbers = std::vector<int64_t>;

#define EXPECT_FAILURE(call, wanted, part)                          \
  do {                                                              \
    Status got = (call);                                            \
    EXPECT_EQ(got.code(), StatusCode::wanted) << got;               \
    EXPECT_PRED_FORMAT2(testing::IsSubstring, part, got.message()); \
  } while (false)

Batch Number(int64_t value) { return Batch({Tensor(value)}); }
int64_t NumberOf(const std::vector<Tensor> &batch) { return batch.at(0).scalar<int64_t>()(); }
Batch EpochAndIndex(const Request &request) { return Number(100 * request.epoch + request.index); }

Numbers Take(const Reader &pass, size_t most = SIZE_MAX) {
  Numbers numbers;
  for (const auto &batch : pass) {
    EXPECT_OK(batch.status());
    if (batch.ok()) numbers.push_back(NumberOf(*batch));
    if (numbers.size() == most) break;
  }
  return numbers;
}

Status Next(const Reader &pass, Within within = {}) {
  Batch batch;
  bool end = false;
  return pass.GetNext(batch, end, within);
}

std::atomic<int> open_splits;

// Counts up from `first`, and then ends or throws.
class Counter : public TaskIterator {
 public:
  Counter(int64_t first, int64_t count, bool throws = false)
      : next_(first), end_(first + count), throws_(throws) {
    open_splits++;
  }
  ~Counter() override { open_splits--; }

  Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    if (next_ == end_ && throws_) throw std::runtime_error("the disk is gone");
    if (!(end_of_sequence = next_ == end_)) element.emplace_back(next_++);
    return {};
  }
  int64_t Cardinality() const override { return kUnknownCardinality; }
  std::vector<std::string> TensorNames() const override { return {"n"}; }

 private:
  int64_t next_, end_;
  bool throws_;
};

// Split s has s + 1 batches.
auto Growing(const Request &request) {
  return std::make_unique<Counter>(100 * request.epoch + 10 * request.index, request.index + 1);
}
auto Endless(const Request &) { return std::make_unique<Counter>(0, INT64_MAX); }

class DatasetTest : public testing::TestWithParam<const char *> {
 protected:
  static Node Listen() {
    NodeOptions options;
    options.listen = "127.0.0.1:0";
    options.fabric = GetParam();
    return *Node::Create(options);
  }
  Worker Batches(int64_t length, BatchFunction make, const WorkerOptions &options = {}) {
    return *Worker::ServeBatches(node_, "train", length, std::move(make), options);
  }
  Worker Splits(int64_t splits, SplitFunction open, const WorkerOptions &options = {}) {
    return *Worker::ServeSplits(node_, "train", splits, std::move(open), options);
  }
  Dataset Open(const Options &options = {}) {
    return *Dataset::Open(trainer_, "train", {node_.address()}, options);
  }
  static Options Rank(int32_t rank, int32_t world_size, Remainder remainder = Remainder::kDrop) {
    Options options;
    options.rank = rank, options.world_size = world_size, options.remainder = remainder;
    return options;
  }

  Node node_ = Listen(), trainer_ = Listen();
};

TEST_P(DatasetTest, OnlyAWholePassAdvancesTheEpoch) {
  Worker worker = Batches(3, EpochAndIndex, {"v1", false, 3});
  Dataset data = Open();
  EXPECT_EQ(*data.Length(), 3);
  EXPECT_EQ(*data.Describe(), R"({"length":3,"splits":null,"version":"v1","keyed":false})");
  EXPECT_EQ(Take(data.Pass(), 2), (Numbers{0, 1}));
  EXPECT_EQ(Take(data.Pass()), (Numbers{0, 1, 2}));
  EXPECT_EQ(*data.Epoch(), 1);
  EXPECT_OK(data.SetEpoch(7));
  EXPECT_EQ(Take(data.Pass()), (Numbers{700, 701, 702}));
  EXPECT_OK(data.Seek(4, 2));
  EXPECT_EQ(Take(data.Pass()), (Numbers{402}));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, R"("taken":9)", *data.Stats());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, R"("failed":0)", *worker.Stats());
}

TEST_P(DatasetTest, RanksShareTheIndexesAndResumeOnAnotherWorldSize) {
  Worker worker = Batches(5, EpochAndIndex);
  EXPECT_EQ(Take(Open(Rank(0, 2)).Pass()), (Numbers{0, 2}));
  EXPECT_EQ(Take(Open(Rank(0, 2, Remainder::kUneven)).Pass()), (Numbers{0, 2, 4}));
  EXPECT_EQ(Take(Open(Rank(1, 2, Remainder::kPad)).Pass()), (Numbers{1, 3, 0}));
  Dataset before = Open(Rank(1, 2)), after = Open();
  EXPECT_EQ(Take(before.Pass(), 1), (Numbers{1}));
  EXPECT_OK(after.LoadState(*before.State()));
  EXPECT_EQ(Take(after.Pass()), (Numbers{2, 3, 4}));

  EXPECT_OK(worker.Close());
  worker = Batches(6, EpochAndIndex);
  EXPECT_FAILURE(Open().LoadState(*after.State()), kFailedPrecondition, "length 5");
}

TEST_P(DatasetTest, SplitsTakeTurnsAndResumeFromAllStates) {
  Worker worker = Splits(3, Growing, {"", false, 2});
  Options options;
  options.interleave = 1, options.steps = 7;
  EXPECT_EQ(Take(Open(options).Pass()), (Numbers{0, 10, 11, 20, 21, 22, 0}));
  Dataset data = Open(), first = Open(Rank(0, 2)), second = Open(Rank(1, 2));
  EXPECT_FAILURE(data.Length().status(), kFailedPrecondition, "no length");
  EXPECT_EQ(Take(data.Pass()), (Numbers{0, 10, 20, 11, 21, 22}));
  EXPECT_EQ(Take(first.Pass(), 1), (Numbers{0}));
  EXPECT_EQ(Take(second.Pass(), 1), (Numbers{10}));
  EXPECT_OK(data.LoadStates({*first.State(), *second.State()}));
  Numbers rest = Take(data.Pass());
  std::sort(rest.begin(), rest.end());
  EXPECT_EQ(rest, (Numbers{11, 20, 21, 22}));
}

TEST_P(DatasetTest, AFailureComesInItsTurnAndIsTriedAgain) {
  std::atomic<int> mode = 0;
  Worker worker = Batches(3, [&](const Request &request) -> StatusOr<Batch> {
    if (request.index != 1 || mode == 3) return EpochAndIndex(request);
    if (mode == 0) throw std::runtime_error("the disk is gone");
    if (mode == 1) return errors::OutOfRange("bad record");
    return Batch({Tensor()});
  });
  Dataset data = Open();
  Reader pass = data.Pass();
  EXPECT_EQ(Take(pass, 1), (Numbers{0}));
  EXPECT_FAILURE(Next(pass), kUnknown, "the disk is gone");
  mode++;
  EXPECT_FAILURE(Next(pass), kOutOfRange, "bad record");
  mode++;
  EXPECT_FAILURE(Next(pass), kInvalidArgument, "data type");
  mode++;
  EXPECT_EQ(Take(pass), (Numbers{1, 2}));
}

TEST_P(DatasetTest, ASplitFailsAfterItsBatchesOrAsItOpens) {
  Worker worker = Splits(1, [](const Request &request) -> std::unique_ptr<Counter> {
    if (request.epoch == 1) throw std::runtime_error("no such file");
    return request.epoch == 0 ? std::make_unique<Counter>(0, 2, true) : nullptr;
  });
  Dataset data = Open();
  Reader pass = data.Pass();
  EXPECT_EQ(Take(pass, 2), (Numbers{0, 1}));
  EXPECT_FAILURE(Next(pass), kUnknown, "the disk is gone");
  EXPECT_TRUE(Eventually([] { return open_splits == 0; }));
  EXPECT_OK(data.SetEpoch(1));
  EXPECT_FAILURE(Next(data.Pass()), kUnknown, "no such file");
  EXPECT_OK(data.SetEpoch(2));
  EXPECT_FAILURE(Next(data.Pass()), kInvalidArgument, "iterator is null");
}

TEST_P(DatasetTest, SplitsCloseWithTheirPassOrTheirNode) {
  Worker worker = Splits(2, Endless);
  Dataset data = Open();
  EXPECT_EQ(Take(data.Pass(), 2), (Numbers{0, 0}));
  EXPECT_TRUE(Eventually([] { return open_splits == 0; }));
  Reader pass = data.Pass();
  EXPECT_EQ(Take(pass, 2), (Numbers{0, 0}));
  EXPECT_GE(open_splits, 2);
  node_ = Listen();
  EXPECT_TRUE(Eventually([] { return open_splits == 0; }));
}

// Blocks until it is cancelled, and then claims to have ended.
class Stuck : public TaskIterator {
 public:
  explicit Stuck(std::atomic<bool> &reading) : reading_(reading) {}
  Status GetNext(std::vector<Tensor> &, bool &end_of_sequence) override {
    reading_ = true;
    end_of_sequence = Eventually([&] { return cancelled_.load(); });
    EXPECT_TRUE(end_of_sequence);
    return {};
  }
  int64_t Cardinality() const override { return kUnknownCardinality; }
  void OnCancel() noexcept override { cancelled_ = true; }

 private:
  std::atomic<bool> &reading_, cancelled_ = false;
};

TEST_P(DatasetTest, DestroyingAWorkerCancelsItsSplitAndAnotherMakesIt) {
  std::atomic<bool> reading = false;
  std::optional<Worker> worker =
      Splits(1, [&](const Request &) { return std::make_unique<Stuck>(reading); });
  Dataset data = Open();
  auto numbers = std::async(std::launch::async, [&] { return Take(data.Pass()); });
  EXPECT_TRUE(Eventually([&] { return reading.load(); }));
  worker.reset();
  worker = Splits(1, Growing);
  EXPECT_EQ(numbers.get(), (Numbers{0}));
}

TEST_P(DatasetTest, APassGoesOnWithOtherWorkers) {
  Worker leaving = Batches(50, EpochAndIndex);
  Options options;
  options.prefetch = 1;
  Dataset data = Open(options);
  Reader pass = data.Pass();
  Numbers numbers = Take(pass, 3);
  EXPECT_OK(leaving.Drain());

  Node other = Listen(), supervisor = Listen();
  Worker joining = *Worker::ServeBatches(other, "train", 50, EpochAndIndex);
  auto port = std::stoi(other.address().substr(other.address().rfind(':') + 1));
  EXPECT_OK(Delegate(supervisor, "train", {static_cast<uint16_t>(port)}));
  EXPECT_OK(data.SetAddresses({supervisor.address()}));
  for (int64_t number : Take(pass)) numbers.push_back(number);
  ASSERT_EQ(numbers.size(), 50U);
  for (size_t i = 0; i < numbers.size(); i++) EXPECT_EQ(numbers[i], static_cast<int64_t>(i));

  EXPECT_OK(Delegate(supervisor, "train", {}));
  EXPECT_FAILURE(Worker::ServeBatches(supervisor, "train", 1, EpochAndIndex).status(),
                 kAlreadyExists, "train");
  EXPECT_OK(StopDelegating(supervisor, "train"));
  EXPECT_OK(Worker::ServeBatches(supervisor, "train", 1, EpochAndIndex).status());
}

TEST_P(DatasetTest, KeysReachTheFunctionWithTheirIndex) {
  auto sum = [](const Request &r) { return Number(NumberOf(r.key.tensors()) + r.index); };
  Worker worker = Batches(0, sum, {"", true, 2});
  Dataset data = Open();
  EXPECT_FAILURE(Next(data.Pass()), kFailedPrecondition, "keys");
  EXPECT_EQ(Take(data.Pass({Number(30), Number(10), Number(20)})), (Numbers{30, 11, 22}));
  EXPECT_EQ(Take(data.Pass({})), Numbers{});

  bool broken = true;
  auto key = [&](int64_t index) {
    if (std::exchange(broken, false)) throw std::runtime_error("no sampler");
    EXPECT_GE(index, 1000);
    return Number(index);
  };
  EXPECT_OK(data.Seek(0, 1000));
  Reader endless = data.Pass(kInfiniteCardinality, key);
  EXPECT_FAILURE(Next(endless), kUnknown, "no sampler");
  Numbers numbers = Take(endless, 500);
  ASSERT_EQ(numbers.size(), 500U);
  for (size_t i = 0; i < 500; i++) EXPECT_EQ(numbers[i], static_cast<int64_t>(2 * (1000 + i)));

  EXPECT_OK(data.Seek(0, 5));
  EXPECT_FAILURE(Next(data.Pass({Number(1)})), kOutOfRange, "keys end after 1");
  EXPECT_FAILURE(Next(data.Pass(kUnknownCardinality, key)), kInvalidArgument, "count of keys");
  EXPECT_FAILURE(Next(data.Pass(1, nullptr)), kInvalidArgument, "null");
}

TEST_P(DatasetTest, EachSplitHasAKey) {
  auto open = [](const Request &r) {
    return std::make_unique<Counter>(NumberOf(r.key.tensors()), 2);
  };
  Worker worker = Splits(2, open, {"", true});
  Dataset data = Open();
  Reader pass = data.Pass({Number(70), Number(50)});
  std::vector<PeekedBatch> line;
  ASSERT_OK(pass.PeekAhead(line, 1));
  EXPECT_EQ(line.at(0).batch.Find("n")->scalar<int64_t>()(), 70);
  EXPECT_EQ(Take(pass), (Numbers{70, 50, 71, 51}));
  EXPECT_FAILURE(Next(data.Pass({Number(1)})), kInvalidArgument, "each of the 2 splits");
}

TEST_P(DatasetTest, TheThreadsRunAtOnceAndTakeNoSignals) {
  std::atomic<int> entered = 0;
  auto meet = [&](const Request &request) {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, nullptr, &mask);
    EXPECT_TRUE(sigismember(&mask, SIGTERM) && !sigismember(&mask, SIGSEGV));
    entered++;
    EXPECT_TRUE(Eventually([&] { return entered >= 3; }));
    return EpochAndIndex(request);
  };
  Worker worker = Batches(3, meet, {"", false, 3});
  EXPECT_EQ(Take(Open().Pass()), (Numbers{0, 1, 2}));
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  EXPECT_FALSE(sigismember(&mask, SIGTERM));
}

TEST_P(DatasetTest, AForkedChildMayDestroyAWorker) {
  std::optional<Worker> worker = Batches(2, EpochAndIndex);
  pid_t child = fork();
  if (child == 0) {
    worker.reset();
    _exit(0);
  }
  int outcome = -1;
  waitpid(child, &outcome, 0);
  EXPECT_EQ(outcome, 0);
  EXPECT_EQ(Take(Open().Pass()), (Numbers{0, 1}));
}

TEST_P(DatasetTest, MisuseIsReported) {
  auto serve = [&](BatchFunction make, const WorkerOptions &options) {
    return Worker::ServeBatches(node_, "train", 1, std::move(make), options).status();
  };
  EXPECT_FAILURE(serve(nullptr, {}), kInvalidArgument, "null");
  EXPECT_FAILURE(serve(EpochAndIndex, {"", false, -1}), kInvalidArgument, "threads");
  EXPECT_FAILURE(serve(EpochAndIndex, {{"a\0b", 3}}), kInvalidArgument, "NUL");
  EXPECT_FAILURE(Dataset::Open(trainer_, "train", {node_.address()}, Rank(2, 2)).status(),
                 kInvalidArgument, "rank");
  Dataset data = Open();
  EXPECT_EQ(Next(data.Pass(), 1ms).code(), StatusCode::kDeadlineExceeded);
  Dataset moved = std::move(data);
  EXPECT_FAILURE(Next(data.Pass()), kInvalidArgument, "data set");
  Options impatient;
  impatient.connect_timeout = 1ms;
  EXPECT_FALSE(Open(impatient).Length().ok());
}

INSTANTIATE_TEST_SUITE_P(Fabrics, DatasetTest, testing::Values("auto", "shm", "tcp"));

}  // namespace
}  // namespace podlink::dataset
