#include "podlink/feed.hpp"

#include <future>
#include <stdexcept>

#include "expect.hpp"

namespace podlink {
namespace {

using namespace std::chrono_literals;
using Numbers = std::vector<int64_t>;

// Gives the numbers below `end`, and then ends or throws.
class Counter : public TaskIterator {
 public:
  explicit Counter(int64_t end, bool throws = false) : end_(end), throws_(throws) {}

  Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    if (next_ == end_ && throws_) throw std::runtime_error("the disk is gone");
    if (!(end_of_sequence = next_ == end_)) element.emplace_back(next_++);
    return {};
  }
  int64_t Cardinality() const override { return kUnknownCardinality; }

 private:
  int64_t next_ = 0, end_;
  bool throws_;
};

int64_t NumberOf(const std::vector<Tensor> &batch) { return batch.at(0).scalar<int64_t>()(); }

Numbers ReadAll(const Reader &reader) {
  Numbers numbers;
  for (const auto &batch : reader) {
    EXPECT_OK(batch.status());
    if (batch.ok()) numbers.push_back(NumberOf(*batch));
  }
  return numbers;
}

class FeedTest : public testing::TestWithParam<const char *> {
 protected:
  static Node Open() {
    NodeOptions options;
    options.listen = "127.0.0.1:0";
    options.fabric = GetParam();
    return *Node::Create(options);
  }
  Feed Serve(int64_t end, const ServeOptions &options = {}) {
    return *Feed::Serve(worker_, "train", std::make_unique<Counter>(end), options);
  }
  Reader Read(ReadOptions options = {}) {
    options.connect_timeout = 1min;
    return *Reader::Open(trainer_, "train", {worker_.address()}, options);
  }

  Node worker_ = Open(), trainer_ = Open();
};

TEST_P(FeedTest, LooksAheadAndTakesEachBatchOnce) {
  Feed feed = Serve(5);
  Reader reader = Read();
  std::vector<PeekedBatch> line;
  EXPECT_EQ(reader.PeekAhead(line, 17).code(), StatusCode::kInvalidArgument);
  Numbers numbers;
  EXPECT_OK(reader.PeekAhead(line, 3));
  while (!line.empty()) {
    EXPECT_OK(reader.Take(line[0].id));
    EXPECT_EQ(reader.Take(line[0].id).code(), StatusCode::kAborted);
    numbers.push_back(NumberOf(line[0].batch.tensors()));
    ASSERT_TRUE(reader.PeekAhead(line, 3).ok());
  }
  EXPECT_EQ(numbers, (Numbers{0, 1, 2, 3, 4}));
}

TEST(UploadTest, NeedsADestinationOnADeviceForEachTensor) {
  std::vector<Tensor> batch{Tensor(int64_t{7})};
  int64_t on_host = 0;
  EXPECT_EQ(Upload::Start(batch, PODLINK_DEVICE_CUDA, {}).status().code(),
            StatusCode::kInvalidArgument);
  EXPECT_EQ(Upload::Start(batch, PODLINK_DEVICE_HOST, {&on_host}).status().code(),
            StatusCode::kInvalidArgument);
  EXPECT_OK(Upload::Start({}, PODLINK_DEVICE_CUDA, {})->Wait());
}

class NamedCounter : public Counter {
 public:
  explicit NamedCounter(std::vector<std::string> names) : Counter(1), names_(std::move(names)) {}
  std::vector<std::string> TensorNames() const override { return names_; }

 private:
  std::vector<std::string> names_;
};

TEST_P(FeedTest, ABatchKeepsItsNames) {
  Source source = *Source::Create();
  Feed feed = *Feed::Serve(worker_, "train", source);
  Tensor large(DT_FLOAT, {4096});  // enough for each tensor to get an owner of its own
  ASSERT_OK(source.PutBatch(*Batch::FromNamed({{"x", large}, {"meta.id", Tensor(int64_t{7})}})));
  ASSERT_OK(source.Put({large}));
  ASSERT_OK(source.End());

  Reader reader = Read();
  Batch batch;
  bool end = false;
  ASSERT_OK(reader.GetNext(batch, end));
  EXPECT_EQ(*batch.Names(), (std::vector<std::string>{"x", "meta.id"}));
  EXPECT_EQ(batch.Find("meta.id")->scalar<int64_t>()(), 7);
  EXPECT_TRUE(errors::IsNotFound(batch.Find("y").status()));
  EXPECT_TRUE(errors::IsInvalidArgument(batch.Find(std::string("x\0y", 3)).status()));
  ASSERT_OK(reader.GetNext(batch, end));
  EXPECT_EQ(*batch.Names(), std::vector<std::string>{"[0]"});
  ASSERT_OK(reader.GetNext(batch, end));
  EXPECT_TRUE(end && batch.Names()->empty());
}

TEST_P(FeedTest, AnIteratorsNamesMustFitItsElements) {
  auto serve = [&](std::vector<std::string> names) {
    return Feed::Serve(worker_, "train", std::make_unique<NamedCounter>(std::move(names)));
  };
  EXPECT_TRUE(errors::IsInvalidArgument(serve({"a", "a"}).status()));
  Feed feed = *serve({"a", "b"});
  Batch batch;
  bool end = false;
  Status status = Read().GetNext(batch, end);
  EXPECT_TRUE(errors::IsInvalidArgument(status));
  EXPECT_NE(status.ToString().find("has 2 TensorNames"), std::string::npos) << status;
}

INSTANTIATE_TEST_SUITE_P(Fabrics, FeedTest, testing::Values("auto", "tcp"));

TEST_P(FeedTest, ALoopThatIsLeftEarlyLosesNothing) {
  Feed feed = Serve(5);
  Reader reader = Read();
  for (const auto &batch : reader)
    if (NumberOf(*batch) == 1) break;
  EXPECT_EQ(ReadAll(reader), Numbers({2, 3, 4}));
  EXPECT_OK(feed.Wait(1, 1min));
  EXPECT_NE(reader.Stats()->find("\"missed\""), std::string::npos);
}

TEST_P(FeedTest, AnExceptionIsTheLastItemOfTheLoop) {
  Feed feed = *Feed::Serve(worker_, "train", std::make_unique<Counter>(2, true));
  Reader reader = Read();
  std::vector<Reader::iterator::value_type> items(reader.begin(), reader.end());
  ASSERT_EQ(items.size(), 3U);
  EXPECT_EQ(NumberOf(*items[1]), 1);
  EXPECT_TRUE(errors::IsUnknown(items[2].status()));
  EXPECT_NE(items[2].status().message().find("the disk is gone"), std::string::npos);
  EXPECT_TRUE(errors::IsUnknown(feed.Wait(1, 1min)));
}

TEST_P(FeedTest, APushedBatchOutlivesEverything) {
  std::vector<Tensor> batch;
  {
    Source source = *Source::Create();
    Feed feed = *Feed::Serve(worker_, "train", source);
    Reader reader = Read();
    bool end = true;
    EXPECT_TRUE(errors::IsDeadlineExceeded(reader.GetNext(batch, end, 1ms)));
    Cancellation cancelled;
    cancelled.Cancel();
    EXPECT_TRUE(errors::IsCancelled(reader.GetNext(batch, end, cancelled)));

    Tensor large(DT_FLOAT, {512, 512});
    std::fill(large.flat<float>().begin(), large.flat<float>().end(), 0.5F);
    ASSERT_OK(source.Put({Tensor(int64_t{9}), large}));
    ASSERT_OK(reader.GetNext(batch, end, 1min));
    EXPECT_FALSE(end);
    EXPECT_OK(feed.Close());
    EXPECT_TRUE(errors::IsCancelled(source.Put({large})));
  }
  worker_ = Open(), trainer_ = Open();
  EXPECT_EQ(NumberOf(batch), 9);
  EXPECT_EQ(batch.at(1).shape(), TensorShape({512, 512}));
  EXPECT_EQ(batch.at(1).flat<float>()(512 * 512 - 1), 0.5F);
}

TEST_P(FeedTest, ConsumersShareEachRound) {
  ServeOptions coordinated;
  coordinated.consumers = 2;
  Feed feed = Serve(6, coordinated);
  auto consume = [&](int32_t index) {
    ReadOptions options;
    options.consumer = index;
    return ReadAll(Read(options));
  };
  auto second = std::async(std::launch::async, consume, 1);
  EXPECT_EQ(consume(0), Numbers({0, 2, 4}));
  EXPECT_EQ(second.get(), Numbers({1, 3, 5}));
}

TEST_P(FeedTest, EveryTrainerReadsEveryBatch) {
  ServeOptions cached;
  cached.cache_bytes = 1 << 20;
  Feed feed = Serve(3, cached);
  ReadOptions options;
  for (const char *trainer : {"a", "b"}) {
    options.trainer = trainer;
    EXPECT_EQ(ReadAll(Read(options)), Numbers({0, 1, 2})) << trainer;
  }
}

TEST_P(FeedTest, MistakesAreReported) {
  EXPECT_TRUE(errors::IsInvalidArgument(Feed::Serve(worker_, "train", nullptr).status()));
  Feed feed = Serve(1);
  auto again = Feed::Serve(worker_, "train", std::make_unique<Counter>(1));
  EXPECT_TRUE(errors::IsAlreadyExists(again.status()));
  ReadOptions other_mode;
  other_mode.consumer = 0;
  EXPECT_TRUE(errors::IsFailedPrecondition(Read(other_mode).begin()->status()));
}

}  // namespace
}  // namespace podlink
