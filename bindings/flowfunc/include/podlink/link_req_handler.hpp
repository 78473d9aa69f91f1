// The link handler of CANN's LLM-DataDist, with namespace FlowFunc renamed to podlink::cann.
//
// It needs C++14 and libpodlink.so, but none of CANN's headers, and works with either
// _GLIBCXX_USE_CXX11_ABI. docs/link-handler.md lists what a ported caller has to edit.
#ifndef PODLINK_LINK_REQ_HANDLER_HPP
#define PODLINK_LINK_REQ_HANDLER_HPP

#include <time.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

// Not link.h: its global UpdateLinkReqInfo would clash with ours after `using namespace`.
#include "podlink/node.h"

namespace podlink {
namespace cann {

constexpr size_t kUpdateLinkMaxCount = PODLINK_MAX_LINK_ENTRIES;
// A request has no length, so an ip_num above this is taken for a fault, and not followed.
constexpr uint32_t kUpdateLinkMaxDevices = 1024;

enum class LinkReqType : uint32_t { kUnlink = 0, kLink = 1, kServerUnlink = 2 };

enum class FsmStatus : int32_t {
  kFsmSuccess = 0,
  kFsmTimeout = 1,
  kFsmKvNotExist = 2,
  kFsmRepeatRequest = 3,
  kFsmParamInvalid = 5,
  kFsmNotLink = 7,
  kFsmAlreadyLinked = 8,
  kFsmLinkFailed = 9,
  kFsmUnlinkFailed = 10,
  kFsmNotifyPromptUnlinkFailed = 11,
  kFsmReqOverLimit = 12,
  kFsmOutOfMemory = 14,
  kFsmPrefixAlreadyExist = 15,
  kFsmPrefixNotExist = 16,
  kFsmCacheIncompatible = 20,
  kFsmCacheKeyAlreadyExist = 21,
  kFsmCopyKvFailed = 22,
  kFsmCacheIdAlreadyExist = 23,
  kFsmExistLink = 24,
  kFsmLinkBusy = 27,
  kFsmFailed = 1000,
  kFsmHcclFailed = 1001,
  kFsmMbufFailed = 1002,
  kFsmDrvFailed = 1003,
  kFsmKeepState = 1004,
  kFsmEstablishLinkSuc = 1005,
  kFsmIgnore = 1006,
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic"  // for the arrays without a size
#pragma pack(push, 1)

// The IPs are in network order, and the ports are not.
struct IpInfo {
  uint32_t local_ip;
  uint16_t local_port;
  uint32_t remote_ip;
  uint16_t remote_port;
};

struct ClusterInfo {
  uint64_t local_cluster_id;
  uint64_t remote_cluster_id;
  uint32_t ip_num;  // the same in every cluster of a request
  IpInfo ip_infos[0];
};

struct UpdateLinkReqInfo {
  uint32_t operator_type;  // a LinkReqType
  uint32_t cluster_num;
  uint64_t timeout;  // in microseconds; 0 means 3 s
  uint32_t force_flag;
  // Each follows the ip_infos of the one before, so only index 0 is right.
  ClusterInfo cluster_infos[0];
};

#pragma pack(pop)
#pragma GCC diagnostic pop

// Hears the reason for a failure, on the thread that met it.
using Report = std::function<void(const char *)>;

namespace internal {

// The ticks are CANN's, so that a caller may go on taking them from there.
#ifdef __aarch64__
inline uint64_t Tick() {
  uint64_t tick;
  __asm__ __volatile__("mrs %0, cntvct_el0" : "=r"(tick));
  return tick;
}

inline uint64_t TicksPerSecond() {
  uint64_t rate;
  __asm__("mrs %0, cntfrq_el0" : "=r"(rate));
  return rate;
}
#else
inline uint64_t Tick() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<uint64_t>(now.tv_sec) * 1000000 + static_cast<uint64_t>(now.tv_nsec) / 1000;
}

inline uint64_t TicksPerSecond() { return 1000000; }
#endif

inline int64_t MicrosSince(uint64_t tick) {
  const uint64_t now = Tick(), ticks = now - std::min(tick, now), rate = TicksPerSecond();
  return static_cast<int64_t>(ticks / rate * 1000000 + ticks % rate * 1000000 / rate);
}

// Takes any declaration of the original's struct, such as CANN's own.
template <class Info>
const void *Packed(const Info *request) {
  static_assert(sizeof(Info) == sizeof(UpdateLinkReqInfo) &&
                    offsetof(Info, cluster_num) == offsetof(UpdateLinkReqInfo, cluster_num),
                "a link request is a packed UpdateLinkReqInfo");
  return request;
}

inline uint32_t NumberAt(const void *request, size_t offset) {
  uint32_t number;
  std::memcpy(&number, static_cast<const char *>(request) + offset, sizeof number);
  return number;
}

// How many bytes a request says that it has. It ends at the first count that cannot be right,
// since nothing tells where the rest lies. The library then refuses what is missing.
inline size_t RequestBytes(const void *request) {
  if (!request) return 0;
  const uint32_t type = NumberAt(request, offsetof(UpdateLinkReqInfo, operator_type));
  const uint32_t clusters = NumberAt(request, offsetof(UpdateLinkReqInfo, cluster_num));
  size_t end = sizeof(UpdateLinkReqInfo);
  if (type > static_cast<uint32_t>(LinkReqType::kServerUnlink) || clusters > kUpdateLinkMaxCount)
    return end;
  for (uint32_t i = 0, first = 0; i < clusters; i++) {
    const uint32_t devices = NumberAt(request, end + offsetof(ClusterInfo, ip_num));
    if (i == 0) first = devices;
    end += sizeof(ClusterInfo);
    if (devices != first || devices > kUpdateLinkMaxDevices) break;
    end += devices * sizeof(IpInfo);
  }
  return end;
}

struct LinkCall {
  const void *request;
  int32_t *results;
  int64_t device_index;

  // `reasons` gets an item for each result that is written, or else one for the whole request.
  int32_t Run(PodlinkNode node, size_t bytes, int64_t elapsed_us,
              std::vector<std::string> &reasons) const {
    constexpr PodlinkCode kUnwritten = -1;
    std::vector<PodlinkError> errors(kUpdateLinkMaxCount, PodlinkError{kUnwritten, "", ""});
    PodlinkError whole;
    const int32_t code = PodlinkHandleLinkReq(node, request, bytes, results, device_index,
                                              elapsed_us, errors.data(), errors.size(), &whole);
    reasons.clear();
    for (const PodlinkError &error : errors) {
      if (error.code != kUnwritten) reasons.emplace_back(error.message);
    }
    if (reasons.empty()) reasons.emplace_back(whole.message);
    return code;
  }
};

// A request that is refused as a whole has one reason in every slot, which is told once.
inline void Tell(const Report &report, const std::vector<std::string> &reasons) {
  for (size_t i = 0; report && i < reasons.size(); i++) {
    if (!reasons[i].empty() && (i == 0 || reasons[i] != reasons[i - 1])) report(reasons[i].c_str());
  }
}

}  // namespace internal

// Only its clock. PodlinkNodeStats has the statistics.
class StatisticManager {
 public:
  static StatisticManager &GetInstance() {
    static StatisticManager instance;
    return instance;
  }

  uint64_t GetCpuTick() const { return internal::Tick(); }
};

// The process's one handler. It works on the node of a flowfunc::Adapter, or on another that is
// attached. While there is none it opens its own, which only dials, and keeps that until exit.
class LinkReqHandler {
 public:
  static LinkReqHandler &GetInstance() {
    static auto *instance = new LinkReqHandler;  // outlives the static objects that detach from it
    return *instance;
  }

  LinkReqHandler(const LinkReqHandler &) = delete;
  LinkReqHandler &operator=(const LinkReqHandler &) = delete;
  virtual ~LinkReqHandler() = default;

  // Keeps both pointers for HandleReq. There must be kUpdateLinkMaxCount results.
  void SetUpdateLinkReqInfo(UpdateLinkReqInfo *link_req, int32_t *update_link_ret,
                            int64_t device_index) {
    Set({link_req, update_link_ret, device_index});
  }
  // The same for CANN's own struct.
  template <class Info>
  void SetUpdateLinkReqInfo(const Info *link_req, int32_t *update_link_ret, int64_t device_index) {
    Set({internal::Packed(link_req), update_link_ret, device_index});
  }

  // Runs the request that this thread has set and not yet run, or else the latest of any thread.
  // It blocks, and the time-out counts from `start_tick`. Entries may have failed though it
  // succeeds, so read the results.
  FsmStatus HandleReq(uint64_t start_tick) {
    std::vector<std::string> reasons;
    return HandleReqWithReasons(start_tick, reasons);
  }

  // The rest is podlink's own.

  // reasons[i] says why result i is a failure, or is empty. If no result is written, the one
  // reason is that of the whole request.
  FsmStatus HandleReqWithReasons(uint64_t start_tick, std::vector<std::string> &reasons) {
    const internal::LinkCall call = Take();
    Attached target;
    PodlinkError error;
    if (!call.request || !call.results) {
      reasons = {"HandleReq needs a request and its results from SetUpdateLinkReqInfo"};
      return FsmStatus::kFsmParamInvalid;
    }
    if (Find(call.device_index, target, &error)) {
      // No result may be left to read as a success.
      const size_t count =
          internal::NumberAt(call.request, offsetof(UpdateLinkReqInfo, cluster_num));
      const size_t slots = count >= 1 && count <= kUpdateLinkMaxCount ? count : kUpdateLinkMaxCount;
      std::fill_n(call.results, slots, static_cast<int32_t>(FsmStatus::kFsmFailed));
      reasons.assign(slots, error.message);
      return FsmStatus::kFsmFailed;
    }
    const int32_t code = call.Run(target.node, internal::RequestBytes(call.request),
                                  internal::MicrosSince(start_tick), reasons);
    internal::Tell(target.report, reasons);
    return static_cast<FsmStatus>(code);
  }

  // Lends the handler a node until Detach. Of several, a request takes the latest with its device
  // index, or else the latest of all.
  void Attach(PodlinkNode node, int64_t device_index = 0, Report report = nullptr) {
    std::lock_guard<std::mutex> lock(mutex_);
    attached_.insert(attached_.begin(), {node, device_index, std::move(report)});
  }

  void Detach(PodlinkNode node) {
    std::lock_guard<std::mutex> lock(mutex_);
    attached_.erase(std::remove_if(attached_.begin(), attached_.end(),
                                   [node](const Attached &one) { return one.node == node; }),
                    attached_.end());
  }

  // The node that a request would run on, for the rest of the C interface. Do not release it. It
  // is 0 if the handler cannot open one, and `error` then says why.
  PodlinkNode node(int64_t device_index = 0, PodlinkError *error = nullptr) {
    Attached target;
    Find(device_index, target, error);
    return target.node;
  }

 private:
  struct Attached {
    PodlinkNode node = 0;
    int64_t device_index = 0;
    Report report;
  };

  LinkReqHandler() = default;

  void Set(const internal::LinkCall &call) {
    std::lock_guard<std::mutex> lock(mutex_);
    latest_thread_ = std::this_thread::get_id();
    latest_ = waiting_[latest_thread_] = call;
  }

  internal::LinkCall Take() {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto own = waiting_.find(std::this_thread::get_id());
    if (own == waiting_.end()) {
      waiting_.erase(latest_thread_);
      return latest_;
    }
    const internal::LinkCall call = own->second;
    waiting_.erase(own);
    return call;
  }

  PodlinkCode Find(int64_t device_index, Attached &found, PodlinkError *error) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (attached_.empty()) {
      const PodlinkCode code =
          own_node_ ? PODLINK_OK
                    : PodlinkNodeCreateForDataDist(nullptr, nullptr, &own_node_, error);
      found.node = own_node_;
      return code;
    }
    const auto same = std::find_if(attached_.begin(), attached_.end(), [&](const Attached &one) {
      return one.device_index == device_index;
    });
    found = same == attached_.end() ? attached_.front() : *same;
    return PODLINK_OK;
  }

  // Libraries of both ABIs may share the instance, so no member is a std::string or std::list.
  std::mutex mutex_;
  std::map<std::thread::id, internal::LinkCall> waiting_;
  internal::LinkCall latest_{};
  std::thread::id latest_thread_;
  std::vector<Attached> attached_;  // latest first
  PodlinkNode own_node_ = 0;
};

}  // namespace cann
}  // namespace podlink

#endif
