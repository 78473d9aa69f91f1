#include "podlink/master.hpp"

#include <atomic>
#include <future>
#include <stdexcept>

#include "expect.hpp"

namespace podlink {
namespace {

using Tensors = std::vector<Tensor>;
constexpr std::chrono::seconds kTimeout(60);

int64_t NumberOf(const Tensor &tensor) { return tensor.scalar<int64_t>()(); }

Status Add(const CallContext &, const Tensors &inputs, Tensors *outputs) {
  outputs->emplace_back(NumberOf(inputs.at(0)) + NumberOf(inputs.at(1)));
  return {};
}

Handle OpenNode() {
  auto options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  options.fabric = "tcp";
  Handle node;
  EXPECT_OK(internal::Call(PodlinkNodeCreate, &options, node.out()));
  return node;
}

std::string AddressOf(const Handle &node) {
  return *internal::FetchString(PodlinkNodeAddress, node.get());
}

// The parameter says whether the master is reached through a link.
class LocalMasterTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    MasterEnv env;
    env.functions["add"] = Add;
    env.functions["identity"] = [](auto &, const Tensors &inputs, Tensors *outputs) {
      *outputs = inputs;
      return OkStatus();
    };
    env.functions["wait"] = [waiting = waiting_](const CallContext &call, auto &, auto *) {
      ++*waiting;
      return call.Wait();
    };
    env.functions["throw"] = [](auto &, auto &, auto *) -> Status {
      throw std::runtime_error("no good");
    };
    master_ = std::make_unique<Master>(&env, 0);
    ASSERT_OK(master_->Serve(server_.get()));
    auto connected = LocalMaster::Connect(
        caller_.get(), (GetParam() ? "grpc://" : "") + AddressOf(server_), kTimeout);
    ASSERT_OK(connected.status());
    client_ = *std::move(connected);

    CreateSessionRequest request;
    request.set_graph_def(
        "input a, b\nsum = add(a, b)\nsame = identity(a)\nwait: wait()\nthrow: throw()");
    CreateSessionResponse response;
    ASSERT_OK(client_->CreateSession(&options_, &request, &response));
    session_ = response.session_handle();
  }

  template <typename Request>
  Request InSession() {
    Request request;
    request.set_session_handle(session_);
    return request;
  }

  Status RunTarget(CallOptions *options, const std::string &name) {
    auto request = InSession<RunStepRequest>();
    request.add_target(name);
    request.set_store_errors_in_response_body(true);
    request.mutable_options()->set_timeout_in_ms(1);
    RunStepResponse response;
    return client_->RunStep(options, &request, &response);
  }

  Handle server_ = OpenNode(), caller_ = OpenNode();
  std::shared_ptr<std::atomic<int>> waiting_ = std::make_shared<std::atomic<int>>(0);
  std::unique_ptr<Master> master_;
  std::unique_ptr<MasterInterface> client_;
  CallOptions options_;
  std::string session_;
};

INSTANTIATE_TEST_SUITE_P(LocalAndRemote, LocalMasterTest, testing::Bool());

TEST_P(LocalMasterTest, RunsAStepThroughWrappers) {
  std::unique_ptr<MutableRunStepRequestWrapper> request(client_->CreateRunStepRequest());
  std::unique_ptr<MutableRunStepResponseWrapper> response(client_->CreateRunStepResponse());
  Tensor a(int64_t{2}), sum, same;
  request->set_session_handle(session_);
  request->add_feed("b", Tensor(int64_t{40}));
  request->add_feed("a", a);
  request->add_fetch("sum");
  request->add_fetch("same");
  EXPECT_EQ(request->request_id(), 0);
  for (int i = 0; i < 2; i++) ASSERT_OK(client_->RunStep(&options_, request.get(), response.get()));
  ASSERT_EQ(response->num_tensors(), 2U);
  EXPECT_EQ(response->tensor_name(1), "same");
  ASSERT_OK(response->TensorValue(0, &sum));
  ASSERT_OK(response->TensorValue(1, &same));
  EXPECT_TRUE(errors::IsInvalidArgument(response->TensorValue(2, &same)));
  master_.reset();
  EXPECT_EQ(NumberOf(sum), 42);
  EXPECT_EQ(same.SharesBufferWith(a), !GetParam());
}

TEST_P(LocalMasterTest, ExtendsAndRunsACallable) {
  auto extend = InSession<ExtendSessionRequest>();
  extend.set_graph_def("more = add(sum, a)");
  ExtendSessionResponse extended;
  ASSERT_OK(client_->ExtendSession(&options_, &extend, &extended));
  EXPECT_EQ(extended.new_graph_version(), 1);

  auto make = InSession<MakeCallableRequest>();
  *make.mutable_options()->mutable_feed() = {"b", "a"};
  make.mutable_options()->add_fetch("more");
  MakeCallableResponse made;
  for (int i = 0; i < 2; i++) ASSERT_OK(client_->MakeCallable(&options_, &make, &made));
  auto run = InSession<RunCallableRequest>();
  run.set_handle(made.handle());
  *run.mutable_feed() = {Tensor(int64_t{100}), Tensor(int64_t{1})};
  RunCallableResponse result;
  ASSERT_OK(client_->RunCallable(&options_, &run, &result));
  EXPECT_EQ(NumberOf(result.fetch(0)), 102);

  auto release = InSession<ReleaseCallableRequest>();
  release.set_handle(1);
  ReleaseCallableResponse released;
  ASSERT_OK(client_->ReleaseCallable(&options_, &release, &released));
  EXPECT_TRUE(errors::IsInvalidArgument(client_->RunCallable(&options_, &run, &result)));
}

TEST_P(LocalMasterTest, RunsAStepInParts) {
  auto setup = InSession<PartialRunSetupRequest>();
  setup.add_feed("a");
  setup.add_fetch("same");
  setup.set_request_id(9);
  PartialRunSetupResponse run;
  ASSERT_OK(client_->PartialRunSetup(&options_, &setup, &run));
  EXPECT_TRUE(errors::IsAborted(client_->PartialRunSetup(&options_, &setup, &run)));
  auto feed = InSession<RunStepRequest>(), fetch = feed;
  feed.set_partial_run_handle(run.partial_run_handle());
  fetch.set_partial_run_handle(run.partial_run_handle());
  NamedTensorProto *a = feed.add_feed();
  a->set_name("a");
  a->set_tensor(Tensor(int64_t{5}));
  fetch.add_fetch("same");
  RunStepResponse response;
  ASSERT_OK(client_->RunStep(&options_, &feed, &response));
  ASSERT_OK(client_->RunStep(&options_, &fetch, &response));
  EXPECT_EQ(NumberOf(response.tensor(0).tensor()), 5);
}

TEST_P(LocalMasterTest, ListsDevicesResetsAndCloses) {
  auto list = InSession<ListDevicesRequest>();
  ListDevicesResponse devices;
  ASSERT_OK(client_->ListDevices(nullptr, &list, &devices));
  EXPECT_EQ(devices.local_device(0).device_type(), "CPU");
  ResetRequest reset, malformed;
  malformed.add_device_filters("job");
  ResetResponse was_reset;
  EXPECT_TRUE(errors::IsInvalidArgument(client_->Reset(&options_, &malformed, &was_reset)));
  ASSERT_OK(client_->Reset(&options_, &reset, &was_reset));
  auto close = InSession<CloseSessionRequest>();
  CloseSessionResponse closed;
  EXPECT_TRUE(errors::IsAborted(client_->CloseSession(&options_, &close, &closed)));
  master_.reset();
  EXPECT_TRUE(errors::IsUnavailable(client_->CloseSession(&options_, &close, &closed)));
}

TEST_P(LocalMasterTest, ReturnsErrorsAndExceptionsDirectly) {
  Status status = RunTarget(&options_, "throw");
  EXPECT_TRUE(errors::IsUnknown(status));
  EXPECT_NE(status.message().find("no good"), std::string::npos) << status;
  EXPECT_TRUE(errors::IsInvalidArgument(RunTarget(&options_, std::string("wait\0x", 6))));
}

TEST_P(LocalMasterTest, OnlyCallOptionsEndAStep) {
  auto step = std::async(std::launch::async, [&] { return RunTarget(&options_, "wait"); });
  ASSERT_TRUE(Eventually([&] { return *waiting_ == 1; }));
  EXPECT_EQ(step.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  options_.StartCancel();
  EXPECT_TRUE(errors::IsCancelled(step.get()));
  EXPECT_TRUE(errors::IsCancelled(RunTarget(&options_, "wait")));
  EXPECT_EQ(*waiting_, 1);

  CallOptions limited;
  limited.SetTimeout(20);
  EXPECT_TRUE(errors::IsDeadlineExceeded(RunTarget(&limited, "wait")));
}

TEST(CallOptionsTest, ACallbackRunsOnceEvenIfItComesLate) {
  CallOptions options;
  std::string ran;
  options.SetCancelCallback([&] { ran += "cleared "; });
  options.ClearCancelCallback();
  options.SetCancelCallback([&] { ran += "early "; });
  options.StartCancel();
  options.StartCancel();
  options.SetCancelCallback([&] { ran += "late"; });
  EXPECT_EQ(ran, "early late");
}

TEST(MasterTest, IsRegisteredWithItsDefaultTimeoutUntilItIsDestroyed) {
  auto captured = std::make_shared<int>();
  {
    MasterEnv env{
        {{"wait", [captured](const CallContext &call, auto &, auto *) { return call.Wait(); }}}};
    Master master(&env, 0), second(&env, 0);
    LocalMaster::Register("grpc://host:1", &master, 20);
    LocalMaster::Register("grpc://host:1", &second, 0);
    EXPECT_EQ(LocalMaster::Lookup("host:1"), nullptr);

    CreateSessionRequest create;
    create.set_graph_def("n: wait()");
    CreateSessionResponse created;
    Status status = errors::Internal("done was not called");
    master.CreateSession(&create, &created, [&](const Status &outcome) { status = outcome; });
    ASSERT_OK(status);
    MutableRunStepRequestWrapper request;
    request.set_session_handle(created.session_handle());
    request.add_target("n");
    MutableRunStepResponseWrapper response;
    CallOptions options;
    EXPECT_TRUE(errors::IsDeadlineExceeded(
        LocalMaster::Lookup("grpc://host:1")->RunStep(&options, &request, &response)));
    second.RunStep(&options, &request, &response, [&](const Status &outcome) { status = outcome; });
    EXPECT_TRUE(errors::IsAborted(status));
  }
  EXPECT_FALSE(LocalMaster::Unregister("grpc://host:1"));
  EXPECT_TRUE(Eventually([&] { return captured.use_count() == 1; }));
}

TEST(MasterTest, SaysWhyItCouldNotBeMade) {
  MasterEnv env{{{"two words", Add}}};
  EXPECT_TRUE(errors::IsInvalidArgument(Master(&env, 0).status()));
}

TEST(ExposeTest, APeerCallsAFunctionWhileItIsExposed) {
  Handle server = OpenNode(), caller = OpenNode(), peer;
  ASSERT_OK(internal::Call(PodlinkNodeLink, caller.get(), AddressOf(server).c_str(),
                           Within(kTimeout).timeout_us(), 0, peer.out()));
  StatusOr<Handle> exposure = Expose(server.get(), "add", Add);
  EXPECT_TRUE(errors::IsAlreadyExists(Expose(server.get(), "add", Add).status()));
  StatusOr<Tensors> sum = CallPeer(peer.get(), "add", {Tensor(int64_t{1}), Tensor(int64_t{2})});
  ASSERT_OK(sum.status());
  EXPECT_EQ(NumberOf(sum->at(0)), 3);
  exposure->reset();
  EXPECT_TRUE(errors::IsNotFound(CallPeer(peer.get(), "add", {}).status()));
}

TEST(ExposeTest, BatchesKeepTheirNamesBothWays) {
  Handle server = OpenNode(), caller = OpenNode(), peer;
  ASSERT_OK(internal::Call(PodlinkNodeLink, caller.get(), AddressOf(server).c_str(),
                           Within(kTimeout).timeout_us(), 0, peer.out()));
  auto reverse = [](const CallContext &, const std::vector<Batch> &in, std::vector<Batch> *out) {
    out->assign(in.rbegin(), in.rend());
    return OkStatus();
  };
  Handle exposure = *ExposeWithBatches(server.get(), "reverse", reverse);
  Batch named = *Batch::FromNamed({{"x", Tensor(DT_FLOAT, {4096})}, {"n", Tensor(int64_t{7})}});
  auto outputs =
      CallPeerWithBatches(peer.get(), "reverse", {named, Batch(), Batch({Tensor(int64_t{1})})});
  ASSERT_OK(outputs.status());
  EXPECT_EQ(NumberOf(*outputs->at(0).Find("[0]")), 1);
  EXPECT_TRUE(outputs->at(1).tensors().empty());
  EXPECT_EQ(NumberOf(*outputs->at(2).Find("n")), 7);
}

}  // namespace
}  // namespace podlink
