// Callers in the style of TensorFlow's own, with `tensorflow` renamed and TensorFlow absent.
#include <atomic>
#include <functional>

#include "expect.hpp"
#include "podlink/podlink.hpp"

namespace podlink {
namespace data {
namespace {

// podlink has a Source too, which this one hides.
class Source : public TaskIterator {
 public:
  Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    end_of_sequence = next_ == Cardinality();
    if (end_of_sequence) return OkStatus();
    line_.flat<tstring>()(1) = string(5000 * next_, 'x');
    element = {Tensor("first"), line_, Tensor(int64{next_++})};
    return OkStatus();
  }
  int64_t Cardinality() const override { return 3; }

 private:
  Tensor line_{DT_STRING, TensorShape({2})};
  int64 next_ = 0;
};

void ExpectElement(const std::vector<Tensor> &element, int64 index) {
  ASSERT_EQ(element.size(), 3U);
  EXPECT_EQ(element[0].scalar<tstring>()(), "first");
  EXPECT_EQ(element[1].vec<tstring>()(1), string(5000 * index, 'x'));
  EXPECT_EQ(element[2].unaligned_flat<int64>()(0), index);
}

TEST(Ported, ARunnerGivesStrings) {
  experimental::WorkerConfig config;
  std::unique_ptr<TaskIterator> iterator = std::make_unique<Source>();
  std::unique_ptr<TaskRunner> runner;
  ASSERT_OK(TaskRunner::Create(config, TaskDef(), std::move(iterator), runner));
  for (int64 i = 0; i < 3; i++) {
    GetElementResult result;
    ASSERT_OK(runner->GetNext(GetElementRequest(), result));
    ExpectElement(result.components, i);
    EXPECT_EQ(result.EstimatedMemoryUsageBytes(), 10U + 3 * 32 + 13 + 16 + 5000 * i + 8);
  }
}

TEST(Ported, AFeedCarriesStrings) {
  for (const char *fabric : {"tcp", "shm"}) {
    NodeOptions options;
    options.fabric = fabric;
    Node trainer = *Node::Create(options);
    options.listen = "127.0.0.1:0";
    Node worker = *Node::Create(options);
    Feed feed = *Feed::Serve(worker, "text", std::make_unique<Source>());
    Reader reader = *Reader::Open(trainer, "text", {worker.address()});
    std::vector<PeekedBatch> line;
    ASSERT_OK(reader.PeekAhead(line, 1));
    ExpectElement(line.at(0).batch.tensors(), 0);
    int64 count = 0;
    for (const auto &batch : reader) ExpectElement(*batch, count++);
    EXPECT_EQ(count, 3);
    EXPECT_TRUE(errors::IsInvalidArgument(Cache::Register(worker, "kv", {Tensor("a")}).status()));
  }
}

TEST(Ported, AnOptionalIndexOfZeroIsPresent) {
  GetElementRequest request;
  request.set_consumer_index(0);
  EXPECT_EQ(request.optional_consumer_index_case(), GetElementRequest::kConsumerIndex);
  EXPECT_EQ(request.optional_round_index_case(), GetElementRequest::OPTIONAL_ROUND_INDEX_NOT_SET);
  request.set_round_index(0);
  EXPECT_EQ(request.optional_round_index_case(), GetElementRequest::kRoundIndex);
}

}  // namespace
}  // namespace data

namespace {

TEST(Ported, TheResponseCacheKeepsStrings) {
  RpcResponseCache cache;
  std::vector<tstring> answers;
  auto note = [&](const Tensor &tensor, bool, const Status &) {
    answers.push_back(tensor.scalar<tstring>()());
  };
  Tensor reply("pong");
  EXPECT_FALSE(cache.QueueRequest(1, 1, note));
  cache.RequestFinished(1, reply, false, OkStatus());
  reply.scalar<tstring>()() = "changed";
  EXPECT_TRUE(cache.QueueRequest(1, 1, note));
  EXPECT_EQ(answers, (std::vector<tstring>{"pong", "pong"}));
}

class PortedMaster : public testing::Test {
 protected:
  void SetUp() override {
    MasterEnv env;
    env.functions["shout"] = [](auto &, const std::vector<Tensor> &in, std::vector<Tensor> *out) {
      out->emplace_back(in.at(0).scalar<tstring>()() + "!");
      return OkStatus();
    };
    env.functions["wait"] = [](const CallContext &call, auto &, auto *) { return call.Wait(); };
    master_ = std::make_unique<Master>(&env, 0.0);
    create_.set_graph_def(StringPiece("input x\ny = shout(x)\nwait: wait()"));
    create_.mutable_config()->set_operation_timeout_in_ms(5);
    LocalMaster::Register("grpc://ported", master_.get(), 0);
    client_ = LocalMaster::Lookup("grpc://ported");
    ASSERT_OK(client_->CreateSession(&options_, &create_, &session_));
  }

  std::unique_ptr<Master> master_;
  std::unique_ptr<LocalMaster> client_;
  CallOptions options_;
  CreateSessionRequest create_;
  CreateSessionResponse session_;
};

TEST_F(PortedMaster, OnlyTheInMemoryRequestSharesItsFeeds) {
  InMemoryRunStepRequest sharing;
  MutableProtoRunStepRequest copying;
  Tensor word("early");
  for (MutableRunStepRequestWrapper *request :
       {static_cast<MutableRunStepRequestWrapper *>(&sharing),
        static_cast<MutableRunStepRequestWrapper *>(&copying)}) {
    request->set_session_handle(session_.session_handle());
    request->add_feed("x", word);
    request->add_fetch("y");
  }
  word.scalar<tstring>()() = "late";

  InMemoryRunStepResponse in_memory;
  ASSERT_OK(client_->RunStep(&options_, &sharing, &in_memory));
  ASSERT_OK(in_memory.TensorValue(0, &word));
  EXPECT_EQ(word.scalar<tstring>()(), "late!");

  RunStepResponse message;
  NonOwnedProtoRunStepResponse borrowing(&message);
  ASSERT_OK(client_->RunStep(&options_, &copying, &borrowing));
  ASSERT_TRUE(word.FromProto(message.tensor(0).tensor()));
  EXPECT_EQ(word.scalar<tstring>()(), "early!");
}

TEST_F(PortedMaster, AMessageIsClearedAndTheConfigsLimitPassedOn) {
  RunStepRequest request;
  RunStepResponse response;
  request.add_fetch("absent");
  request.Clear();
  request.set_session_handle(session_.session_handle());
  NamedTensorProto *feed = request.add_feed();
  feed->set_name("x");
  Tensor(int32{1}).AsProtoTensorContent(feed->mutable_tensor());
  request.add_fetch("y");
  EXPECT_EQ(client_->RunStep(&options_, &request, &response),
            errors::Unknown("run step: node \"y\", function \"shout\": ",
                            "the tensor's items are int32, but the accessor asks for string"));

  request.clear_fetch();
  request.add_target("wait");
  options_.SetTimeout(create_.config().operation_timeout_in_ms());
  EXPECT_EQ(client_->RunStep(&options_, &request, &response).code(), error::DEADLINE_EXCEEDED);
}

TEST(Ported, AMutableListHasProtobufsMembers) {
  ResetRequest request;
  std::vector<string> names = {"b", "c"};
  auto *list = request.mutable_container();
  list->Reserve(4);
  *list->Add() = "a";
  list->Add(names.begin(), names.end());
  list->Add("d");
  *list->Mutable(1) += list->Get(0);
  list->Swap(&names);
  EXPECT_EQ(names, (std::vector<string>{"a", "ba", "c", "d"}));
  EXPECT_EQ(request.container(1), "c");
  list->CopyFrom(names);
  EXPECT_EQ(request.container(), names);
  list->Clear();
  EXPECT_EQ(request.container_size(), 0);
}

class Counter : public ResourceBase {
 public:
  string DebugString() const override { return "a counter"; }
  int64_t MemoryUsed() const override { return sizeof count; }
  std::atomic<int> count{0};
};

TEST(Ported, LookupOrCreateMakesOneResource) {
  ResourceMgr manager;
  Counter *counter = nullptr;
  auto get = [&](std::function<Status(Counter **)> creator) {
    return manager.LookupOrCreate<Counter>("step", "n", &counter, creator);
  };
  EXPECT_EQ(get([](Counter **) { return errors::DataLoss("torn"); }), errors::DataLoss("torn"));
  EXPECT_EQ(get([](Counter **) -> Status { throw std::runtime_error("no"); }),
            errors::Unknown("no"));
  EXPECT_TRUE(errors::IsInternal(get([](Counter **) { return OkStatus(); })));

  std::vector<std::thread> threads(4);
  for (auto &thread : threads) {
    thread = std::thread([&] {
      Counter *mine = nullptr;
      ASSERT_OK(manager.LookupOrCreate("step", "n", &mine, [](Counter **made) {
        *made = new Counter;
        return OkStatus();
      }));
      core::ScopedUnref unref(mine);
      mine->count++;
    });
  }
  for (auto &thread : threads) thread.join();

  ASSERT_OK(manager.Lookup("step", "n", &counter));
  core::RefCountPtr<Counter> owned(counter);
  EXPECT_EQ(owned->count, 4);
  ASSERT_OK(manager.Create("kept", "n", owned.GetNewRef().release()));
  EXPECT_EQ(owned->RefCount(), 3);
  ASSERT_OK(manager.Cleanup("step"));
  EXPECT_EQ(owned->RefCount(), 2);
  manager.Clear();
  EXPECT_TRUE(owned->RefCountIsOne());
}

}  // namespace
}  // namespace podlink

// The spellings of the first release name the same things, with both namespaces open.
using namespace podlink;
using namespace podlink::data;
static_assert(std::is_same_v<podlink::data::TaskIterator, TaskIterator>);
static_assert(std::is_same_v<podlink::data::Tensor, Tensor>);
static_assert(
    std::is_same_v<podlink::data::experimental::WorkerConfig, experimental::WorkerConfig>);
static_assert(std::is_same_v<decltype(GetUniqueRequestId), int64_t()>);
