// A program with both podlink and TensorFlow in it, whose classes have the same names.
// tests/frameworks/test_tensorflow_host.py builds it with tensorflow_ported.cc and plain_file.cc.
#include "podlink/podlink.h"
#include "podlink/podlink.hpp"

#include "tensorflow/core/distributed_runtime/request_id.h"
#include "tensorflow/core/framework/tensor_util.h"

#include "podlink/tensorflow.hpp"

#include "expect.hpp"
#include "plain_file.hpp"

using namespace tensorflow;

// The real one is in a library that takes long to load.
int64_t tensorflow::GetUniqueRequestId() { return 0; }

namespace {

TEST(Names, AnUnqualifiedRequestIdIsTensorFlows) {
  EXPECT_EQ(GetUniqueRequestId(), 0);
  EXPECT_NE(::GetUniqueRequestId(), 0);
  int64_t (*ours)() = podlink::GetUniqueRequestId;
  EXPECT_NE(ours(), 0);
  using namespace podlink;
  EXPECT_EQ(GetUniqueRequestId(), 0);
}

TEST(Statuses, ConvertBothWays) {
  for (int code = 0; code <= 16; code++) {
    absl::Status theirs(static_cast<absl::StatusCode>(code), "why"), back;
    podlink::Status ours = theirs;
    back = ours;
    EXPECT_EQ(back, theirs);
    EXPECT_EQ(ours, theirs);
    EXPECT_EQ(ours.code(), theirs.code());
    EXPECT_EQ(ours.code(), static_cast<error::Code>(code));
    EXPECT_EQ(ours.ToString(), theirs.ToString(absl::StatusToStringMode::kWithNoExtraData));
  }
  podlink::StatusOr<std::unique_ptr<int>> ours =
      absl::StatusOr<std::unique_ptr<int>>(std::make_unique<int>(4));
  absl::StatusOr<std::shared_ptr<int>> theirs = std::move(ours);
  EXPECT_EQ(**theirs, 4);
  ours = absl::NotFoundError("gone");
  theirs = std::move(ours);
  EXPECT_EQ(theirs.status(), absl::NotFoundError("gone"));
  theirs = podlink::errors::Aborted("stop");
  EXPECT_EQ(podlink::StatusOr<std::shared_ptr<int>>(theirs).status(), absl::AbortedError("stop"));
  const podlink::StatusOr<bool> no = false;
  EXPECT_FALSE(*absl::StatusOr<bool>(no));
}

TEST(Tensors, EachSharedTypeCrossesWithoutACopy) {
  int shared = 0;
  for (int number = 1; number < 100; number++) {
    auto type = static_cast<DataType>(number);
    if (!DataType_IsValid(number) || type == DT_STRING) continue;
    SCOPED_TRACE(DataTypeString(type));
    Tensor theirs(type, {2, 3});
    podlink::Tensor ours = theirs;
    if (!ours.IsInitialized()) {
      EXPECT_EQ(ours.status().message(),
                "podlink has no type for TensorFlow's " + DataTypeString(type));
      continue;
    }
    shared++;
    EXPECT_EQ(podlink::DataTypeString(ours.dtype()), DataTypeString(type));
    EXPECT_TRUE(ours.dtype() == type && ours.shape() == theirs.shape());
    EXPECT_EQ(ours.data(), theirs.data());
    podlink::Tensor fresh(ours.dtype(), theirs.shape());
    Tensor back = fresh;
    EXPECT_EQ(back.dtype(), type);
    EXPECT_EQ(back.data(), fresh.data());
    EXPECT_EQ(Tensor(podlink::Tensor(Tensor(type, {0, 3}))).shape(), TensorShape({0, 3}));
  }
  EXPECT_EQ(shared, 20);
}

TEST(Tensors, MemoryLivesAsLongAsEitherSide) {
  Tensor theirs(DT_FLOAT, {4});
  podlink::Tensor ours = theirs;
  EXPECT_FALSE(theirs.RefCountIsOne());
  Tensor back = ours;
  EXPECT_FALSE(back.RefCountIsOne()) << "a kernel could take it for its output";
  ours = podlink::Tensor();
  EXPECT_FALSE(theirs.RefCountIsOne());
  back = Tensor();
  EXPECT_TRUE(theirs.RefCountIsOne());
}

TEST(Tensors, WhatTensorFlowCannotUseInPlaceIsCopied) {
  Tensor whole(DT_INT32, {4});
  whole.flat<int32_t>().setValues({1, 2, 3, 4});
  podlink::Tensor unaligned = whole.Slice(1, 3);
  EXPECT_EQ(unaligned.data(), &whole.flat<int32_t>()(1));
  Tensor aligned = unaligned;
  EXPECT_TRUE(aligned.IsAligned());
  EXPECT_EQ(aligned.flat<int32_t>()(1), 3);

  podlink::Tensor read_only = ReadOnlySeven();
  Tensor writable = read_only;
  EXPECT_EQ(writable.scalar<int32_t>()()++, 7);
  EXPECT_EQ(read_only.scalar<int32_t>()(), 7);

  Tensor words(DT_STRING, {3, 1});
  words.flat<tstring>().setValues({"a", tstring("b\0c", 3), tstring(100, 'd')});
  podlink::Tensor copied = words.Slice(1, 3);
  EXPECT_EQ(copied.matrix<podlink::tstring>()(0, 0), std::string("b\0c", 3));
  EXPECT_EQ(Tensor(copied).DebugString(), words.Slice(1, 3).DebugString());
}

TEST(Tensors, DebugStringsAgree) {
  std::vector<Tensor> all = {
      Tensor(true), Tensor(int8_t{-3}), Tensor(~uint64_t{0}),        Tensor(1 / 3.F),
      Tensor(1e-9), Tensor(1 / 3.),     Tensor("a\t'\\\x7f\xc3\xa9")};
  for (float value : {-1.7F, 1e-6F, 0.F, INFINITY}) {
    all.emplace_back(Eigen::half(value));
    all.emplace_back(bfloat16(value));
  }
  for (const TensorShape &shape : {TensorShape{0}, {5}, {3, 2}, {2, 2, 2}, {2, 1, 4}, {2, 3, 1}}) {
    auto items = all.emplace_back(DT_INT64, shape).flat<int64_t>();
    for (int i = 0; i < items.size(); i++) items(i) = i;
  }
  for (const Tensor &tensor : all)
    for (int shown : {1, 2, 3, 4, 100})
      EXPECT_EQ(podlink::Tensor(tensor).DebugString(shown), tensor.DebugString(shown));
  EXPECT_EQ(podlink::Tensor(Eigen::half(2)).scalar<Eigen::half>()(), Eigen::half(2));
}

// Says that its memory is a device's.
class DeviceAllocator : public Allocator {
 public:
  std::string Name() override { return "device"; }
  void *AllocateRaw(size_t alignment, size_t bytes) override {
    return cpu_allocator()->AllocateRaw(alignment, bytes);
  }
  void DeallocateRaw(void *data) override { cpu_allocator()->DeallocateRaw(data); }
  AllocatorMemoryType GetMemoryType() const override { return AllocatorMemoryType::kDevice; }
};

class Once : public podlink::TensorFlowTaskIterator {
 public:
  explicit Once(Tensor tensor) : tensor_(std::move(tensor)) {}

  absl::Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    end_of_sequence = std::exchange(done_, true);
    element = {Tensor("label"), tensor_};
    return absl::OkStatus();
  }
  int64_t Cardinality() const override { return 1; }
  absl::StatusOr<std::vector<Tensor>> Save() override { return std::vector{Tensor(done_)}; }

 private:
  Tensor tensor_;
  bool done_ = false;
};

TEST(Tensors, OneOnADeviceIsAnErrorWhereverItGoes) {
  static DeviceAllocator device;
  Tensor whole(&device, DT_FLOAT, {32}), far = whole.Slice(16, 32);
  const std::string why = "TensorFlow's tensor is on a device; copy it to host memory first";
  const absl::Status refusal = absl::InvalidArgumentError(why);
  EXPECT_EQ(podlink::Convert<podlink::Tensor>(whole).status(), refusal);
  EXPECT_EQ(Complaint([&] { podlink::Tensor(far).flat<float>(); }), why);
  EXPECT_EQ(podlink::Source::Create()->Put({far}), refusal);

  podlink::FirstComeFirstServedTaskRunner runner(std::make_unique<Once>(far));
  podlink::GetElementResult result;
  EXPECT_EQ(runner.GetNext(result), absl::InvalidArgumentError("tensor 1: " + why));

  podlink::RpcResponseCache cache;
  absl::Status answer;
  cache.QueueRequest(1, 1, [&](const Tensor &, bool, const absl::Status &s) { answer = s; });
  cache.RequestFinished(1, far, false, absl::OkStatus());
  EXPECT_EQ(answer, refusal);

  podlink::MasterEnv env;
  podlink::InMemoryRunStepRequest request;
  podlink::InMemoryRunStepResponse response;
  request.add_feed("x", far);
  answer = absl::OkStatus();
  podlink::Master(&env, 0).RunStep(nullptr, &request, &response,
                                   [&](const absl::Status &s) { answer = s; });
  EXPECT_EQ(answer, refusal);
}

TEST(Tensors, ATypeThatTensorFlowLacksIsAnError) {
  podlink::Tensor odd(podlink::ToDataType({PODLINK_OPAQUE, 8}), {1});
  const std::string why = "TensorFlow has no type for opaque8";
  EXPECT_EQ(Complaint([&]() -> Tensor { return odd; }), why);
  podlink::RpcResponseCache cache;
  absl::Status answer;
  cache.QueueRequest(1, 1,
                     podlink::ResponseCallbackOf<Tensor>(
                         [&](const Tensor &, bool, const absl::Status &s) { answer = s; }));
  cache.RequestFinished(1, odd, false, absl::OkStatus());
  EXPECT_EQ(answer, absl::InvalidArgumentError(why));
}

TEST(Parts, TakeAndGiveTensorFlowsTypes) {
  Tensor made(DT_FLOAT, {3});
  made.flat<float>().setConstant(2.5F);
  podlink::FirstComeFirstServedTaskRunner runner(std::make_unique<Once>(made));
  podlink::GetElementResult result;
  ASSERT_OK(runner.GetNext(result));
  std::vector<Tensor> element = *podlink::Convert<Tensor>(result.components);
  EXPECT_EQ(element.at(0).scalar<tstring>()(), "label");
  EXPECT_EQ(element.at(1).data(), made.data());

  podlink::GrpcResponseCache cache;
  Tensor answer;
  cache.QueueRequest(1, 1,
                     [&](const Tensor &tensor, bool, const absl::Status &) { answer = tensor; });
  cache.OnRequestFinished(1, made, false, absl::OkStatus());
  EXPECT_EQ(answer.data(), made.data());

  podlink::Node worker = *podlink::Node::Listen("127.0.0.1:0"), trainer = *podlink::Node::Create();
  podlink::Feed feed = *podlink::Feed::Serve(worker, "train", std::make_unique<Once>(made));
  podlink::Reader reader = *podlink::Reader::Open(trainer, "train", {worker.address()});
  Tensor fed = (*reader.begin())->at(1);
  EXPECT_EQ(fed.flat<float>()(2), 2.5F);

  podlink::MasterEnv env;
  env.functions["twice"] = podlink::FunctionOf<Tensor>(
      [](const podlink::CallContext &, const std::vector<Tensor> &in, std::vector<Tensor> *out) {
        return tensor::Concat({in[0], in[0]}, &out->emplace_back());
      });
  podlink::Master master(&env, 0);
  podlink::LocalMaster::Register("here", &master, 0);
  auto client = podlink::LocalMaster::Lookup("here");
  podlink::CreateSessionRequest create;
  podlink::CreateSessionResponse session;
  create.set_graph_def("input x\ny = twice(x)");
  ASSERT_OK(client->CreateSession(nullptr, &create, &session));
  podlink::InMemoryRunStepRequest request;
  podlink::InMemoryRunStepResponse response;
  request.set_session_handle(session.session_handle());
  request.add_feed("x", made);
  request.add_fetch("y");
  ASSERT_OK(client->RunStep(nullptr, &request, &response));
  ASSERT_OK(response.TensorValue(0, &answer));
  EXPECT_EQ(answer.SummarizeValue(9), "2.5 2.5 2.5 2.5 2.5 2.5");
}

TEST(Parts, AFileWithoutTheOptionalHeadersTakesTheirObjects) {
  absl::StatusOr<Tensor> last = LastOfFirstElement(std::make_unique<Once>(Tensor(8)));
  EXPECT_EQ(last->scalar<int32_t>()(), 8);
}

}  // namespace
