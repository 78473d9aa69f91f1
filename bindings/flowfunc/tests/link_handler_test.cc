// Calls the link handler as code for CANN's does, alone and beside an Adapter.
#include <arpa/inet.h>
#include <sys/mman.h>

#include <atomic>

#include "cann_names.hpp"
#include "check.h"
#include "podlink/flowfunc.hpp"

// Where the original's callers have `namespace FlowFunc`.
namespace podlink {
namespace cann {
namespace {

using Results = std::vector<int32_t>;
using Texts = std::vector<std::string>;

constexpr int32_t kUnwritten = -1;

static_assert(sizeof(UpdateLinkReqInfo) == 20 && sizeof(ClusterInfo) == 20 && sizeof(IpInfo) == 12,
              "the structs are packed");
static_assert(!std::is_default_constructible<LinkReqHandler>::value &&
                  !std::is_move_constructible<LinkReqHandler>::value &&
                  std::has_virtual_destructor<LinkReqHandler>::value,
              "there is one handler");

// A request whose memory ends where it does, so that reading further is a crash. Each peer has the
// given number of address pairs, and only its last pair leads to the port.
class Request {
 public:
  Request(LinkReqType type, const std::vector<std::pair<uint64_t, uint32_t>> &peers, uint16_t port,
          const char *ip = "127.0.0.1") {
    size_t bytes = sizeof(UpdateLinkReqInfo);
    for (const auto &peer : peers) bytes += sizeof(ClusterInfo) + peer.second * sizeof(IpInfo);
    CHECK(pages_ != MAP_FAILED && !mprotect(pages_ + page_, page_, PROT_NONE));
    info = reinterpret_cast<UpdateLinkReqInfo *>(pages_ + page_ - bytes);
    info->operator_type = static_cast<uint32_t>(type);
    info->cluster_num = static_cast<uint32_t>(peers.size());
    info->timeout = TIMEOUT_US;
    info->force_flag = 0;
    ClusterInfo *cluster = info->cluster_infos;
    for (const auto &peer : peers) {
      cluster->local_cluster_id = 7;
      cluster->remote_cluster_id = peer.first;
      cluster->ip_num = peer.second;
      for (uint32_t i = 0; i < peer.second; i++) {
        IpInfo &pair = cluster->ip_infos[i];
        pair.local_ip = pair.remote_ip = inet_addr(ip);
        pair.local_port = 0;
        pair.remote_port = i + 1 == peer.second ? port : 0;
      }
      cluster = reinterpret_cast<ClusterInfo *>(cluster->ip_infos + peer.second);
    }
  }
  Request(const Request &) = delete;
  ~Request() { munmap(pages_, 2 * page_); }

  void Set(int64_t device_index = 0) {
    results.assign(kUpdateLinkMaxCount, kUnwritten);
    LinkReqHandler::GetInstance().SetUpdateLinkReqInfo(info, results.data(), device_index);
  }

  FsmStatus Run(int64_t device_index = 0) {
    Set(device_index);
    return LinkReqHandler::GetInstance().HandleReqWithReasons(Now(), reasons);
  }

  bool Got(Results want) const {
    want.resize(kUpdateLinkMaxCount, kUnwritten);
    return results == want;
  }

  static uint64_t Now() { return StatisticManager::GetInstance().GetCpuTick(); }

  UpdateLinkReqInfo *info;
  Results results;
  Texts reasons;

 private:
  const size_t page_ = static_cast<size_t>(getpagesize());
  char *const pages_ = static_cast<char *>(
      mmap(nullptr, 2 * page_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

struct Prompt {
  Prompt() {
    auto options = PODLINK_INIT(PodlinkNodeOptions);
    options.listen = "127.0.0.1:0";
    PodlinkBytes address;
    CHECK_OK(PodlinkNodeCreate(&options, &node, ERROR));
    CHECK_OK(PodlinkNodeAddress(node, &address, ERROR));
    port = static_cast<uint16_t>(atoi(strchr(address.data, ':') + 1));
    PodlinkRelease(address.owner, nullptr);
  }
  ~Prompt() { PodlinkRelease(node, nullptr); }

  PodlinkNode node = 0;
  uint16_t port = 0;
};

bool IsLinked(PodlinkNode node, uint64_t cluster_id) {
  const PodlinkCheckLinkRequest check{cluster_id, TIMEOUT_US};
  return PodlinkHandleCheckLinkReq(node, &check, sizeof check) == PODLINK_LINK_OK;
}

void ItNeedsARequestAndANode() {
  LinkReqHandler &handler = LinkReqHandler::GetInstance();
  CHECK(handler.HandleReq(Request::Now()) == FsmStatus::kFsmParamInvalid);
  Request request(LinkReqType::kUnlink, {{1, 1}}, 0);
  handler.SetUpdateLinkReqInfo(request.info, nullptr, 0);
  CHECK(handler.HandleReq(Request::Now()) == FsmStatus::kFsmParamInvalid);

  setenv("PODLINK_FABRIC", "pigeon", 1);
  CHECK(request.Run() == FsmStatus::kFsmFailed && request.Got({1000}));
  CHECK_CONTAINS(request.reasons.at(0).c_str(), "pigeon");
  setenv("PODLINK_FABRIC", "auto", 1);
}

void AloneItLinksAndUnlinks() {
  Prompt prompt;
  LinkReqHandler &handler = LinkReqHandler::GetInstance();
  Request request(LinkReqType::kLink, {{1, 2}, {2, 2}, {1, 2}}, prompt.port);
  request.Set(1);
  CHECK(handler.HandleReq(Request::Now()) == FsmStatus::kFsmSuccess && request.Got({0, 0, 3}));
  CHECK(IsLinked(handler.node(), 2));
  CHECK(handler.HandleReq(Request::Now()) == FsmStatus::kFsmParamInvalid && request.Got({8, 8, 8}));

  request.info->operator_type = static_cast<uint32_t>(LinkReqType::kUnlink);
  CHECK(request.Run(1) == FsmStatus::kFsmSuccess && request.Got({0, 0, 3}));
  CHECK(request.reasons.size() == 3 && request.reasons[1].empty());
  CHECK_CONTAINS(request.reasons[2].c_str(), "entry 0 has the same id");
  CHECK(!IsLinked(handler.node(), 2));
}

void CountsThatCannotBeRightAreNotFollowed() {
  Request bare(LinkReqType::kLink, {}, 0);
  for (const uint32_t count : {0U, 17U, UINT32_MAX}) {
    bare.info->cluster_num = count;
    CHECK(bare.Run() == FsmStatus::kFsmReqOverLimit && bare.Got(Results(16, 12)));
  }
  bare.info->cluster_num = 2;
  bare.info->operator_type = 3;
  CHECK(bare.Run() == FsmStatus::kFsmParamInvalid && bare.Got({5, 5}));

  Request uneven(LinkReqType::kUnlink, {{1, 4}, {2, 0}, {3, 0}}, 0);
  CHECK(uneven.Run() == FsmStatus::kFsmParamInvalid && uneven.Got({7, 5, 5}));
  CHECK_CONTAINS(uneven.reasons[1].c_str(), "0 address pairs, but the first entry has 4");
  uneven.info->cluster_infos[0].ip_num = kUpdateLinkMaxDevices + 1;
  CHECK(uneven.Run() == FsmStatus::kFsmParamInvalid && uneven.Got({5, 5, 5}));
}

void TheTimeoutCountsFromTheStartTick() {
  Request request(LinkReqType::kLink, {{1, 1}}, Prompt().port);  // where nobody listens any more
  request.info->timeout = internal::MicrosSince(0);              // since the host started
  request.Set();
  CHECK(LinkReqHandler::GetInstance().HandleReq(0) == FsmStatus::kFsmTimeout && request.Got({1}));

  const uint64_t start = Request::Now();
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  CHECK(internal::MicrosSince(start) >= 9999 && internal::MicrosSince(UINT64_MAX) == 0);
}

void EachThreadRunsItsOwnRequest() {
  std::atomic<int> set{0};
  std::vector<std::thread> threads;
  for (uint64_t id = 0; id < 4; id++) {
    threads.emplace_back([id, &set] {
      Request request(LinkReqType::kUnlink, {{id, 1}}, 0);
      request.Set();
      set++;
      CHECK_EVENTUALLY(set == 4);
      LinkReqHandler::GetInstance().HandleReqWithReasons(Request::Now(), request.reasons);
      CHECK(request.Got({7}));
      CHECK_CONTAINS(request.reasons.at(0).c_str(), ("cluster " + std::to_string(id)).c_str());
    });
  }
  for (std::thread &thread : threads) thread.join();

  Request handed_over(LinkReqType::kUnlink, {{1, 1}}, 0), later(LinkReqType::kUnlink, {{1, 0}}, 0);
  handed_over.Set();
  std::thread([] { LinkReqHandler::GetInstance().HandleReq(Request::Now()); }).join();
  CHECK(handed_over.Got({7}));
  std::thread([&] { later.Set(); }).join();
  LinkReqHandler::GetInstance().HandleReq(Request::Now());
  CHECK(later.Got({5}));
}

void ItSharesTheNodeAndTheReportOfAnAdapter() {
  Prompt prompt;
  LinkReqHandler &handler = LinkReqHandler::GetInstance();
  const PodlinkNode own = handler.node();
  {
    Texts heard;
    flowfunc::Adapter first([&](const char *why) { heard.emplace_back(why); }), second;
    flowfunc::Settings settings;
    CHECK_EQ(first.Start(settings), FlowFunc::FLOW_FUNC_SUCCESS);
    settings.device_index = 1;
    CHECK_EQ(second.Start(settings), FlowFunc::FLOW_FUNC_SUCCESS);
    CHECK(handler.node(1) == second.node() && handler.node(5) == second.node());

    Request request(LinkReqType::kLink, {{1, 1}, {1, 1}}, prompt.port);
    CHECK(request.Run() == FsmStatus::kFsmSuccess);
    CHECK(IsLinked(first.node(), 1) && !IsLinked(second.node(), 1) && !IsLinked(own, 1));
    CHECK(heard == Texts{request.reasons.at(1)});

    auto *theirs = reinterpret_cast<FlowFunc::UpdateLinkReqInfo *>(request.info);
    theirs->operator_type = PODLINK_OP_UNLINK;
    CHECK_EQ(first.HandleLinkReq(theirs, request.results.data()), PODLINK_LINK_OK);
    CHECK(request.Got({0, 3}) && heard.size() == 2 && !IsLinked(first.node(), 1));
    theirs->cluster_num = 17;
    handler.SetUpdateLinkReqInfo(theirs, request.results.data(), 0);
    CHECK(handler.HandleReq(Request::Now()) == FsmStatus::kFsmReqOverLimit && heard.size() == 3);
    CHECK_CONTAINS(heard[2].c_str(), "17 entries");
  }
  CHECK_EQ(handler.node(), own);
}

void AnAdapterTakesItsHostsFromItsSettings() {
  Prompt prompt;
  flowfunc::Adapter adapter;
  flowfunc::Settings settings;
  settings.device_hosts = "198.51.100.1=127.0.0.1";
  CHECK_EQ(adapter.Start(settings), FlowFunc::FLOW_FUNC_SUCCESS);
  Request request(LinkReqType::kLink, {{1, 1}, {1, 1}}, prompt.port, "198.51.100.1");
  CHECK(request.Run() == FsmStatus::kFsmSuccess && request.Got({0, 3}));
  CHECK_CONTAINS(request.reasons[1].c_str(), "a device, looked for at 127.0.0.1");
}

}  // namespace
}  // namespace cann
}  // namespace podlink

int main() {
  using namespace podlink::cann;
  RUN(ItNeedsARequestAndANode);
  RUN(AloneItLinksAndUnlinks);
  RUN(CountsThatCannotBeRightAreNotFollowed);
  RUN(TheTimeoutCountsFromTheStartTick);
  RUN(EachThreadRunsItsOwnRequest);
  RUN(ItSharesTheNodeAndTheReportOfAnAdapter);
  RUN(AnAdapterTakesItsHostsFromItsSettings);
}
