// Lets a FlowFunc UDF of Huawei's CANN answer LLM-DataDist's requests with podlink.
//
// It needs C++14, CANN's flow_func headers and libpodlink.so, and works with either
// _GLIBCXX_USE_CXX11_ABI. Link the UDF with -z nodelete: the executor unloads UDFs, and the Go
// runtime cannot be unloaded. docs/flowfunc.md says where a UDF may run.
#ifndef PODLINK_FLOWFUNC_HPP
#define PODLINK_FLOWFUNC_HPP

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "flow_func/meta_multi_func.h"
#include "podlink/datadist.h"
#include "podlink/link_req_handler.hpp"

namespace podlink {
namespace flowfunc {

// The vendor's FLOW_FUNC_ codes are found this way whether they are macros or constants.
using namespace FlowFunc;

using Msg = std::shared_ptr<FlowFunc::FlowMsg>;

// The procs that answer. Each value is the proc's slot in the attribute `output_indices`.
enum class Proc {
  kUpdateLink = 0,
  kUnlink = 1,
  kAllocate = 2,
  kDeallocate = 3,
  kGet = 4,
  kCopy = 6,
  kRemoveIndex = 7,
  kPull = 8,
  kSwitchRole = 9,
  kPush = 10,
  kInitialize = 11,
  kCheckLink = 12,
};

struct Settings {
  int32_t role = PODLINK_ROLE_DECODER;
  // Which address pair of a link request is this node's.
  int64_t device_index = 0;
  // Where a prompt node listens. The IP is in network order.
  uint32_t ip = 0;
  uint16_t port = 0;
  // The output of each Proc, or -1. Only Adapter::Run reads it.
  std::vector<int64_t> output_indices;
  // Empty means $PODLINK_FABRIC; else "hccl" if the vendor's library is named or loads; else
  // "auto".
  std::string fabric;
  // Lets a prompt node listen beyond loopback with no secret, as on hccl it must. So does
  // PODLINK_INSECURE=1.
  bool insecure = false;
  // "DEVICE_IP=HOST_IP,...", for fabrics other than hccl. Empty means $PODLINK_DEVICE_HOSTS.
  std::string device_hosts = {};
};

namespace internal {

// Keeps the messages that caches live in, from Allocate until the library lets go of each.
class CacheMemory {
 public:
  template <class Context>
  int32_t Allocate(PodlinkNode node, Context &context, const void *request, size_t bytes,
                   uint64_t *addresses, size_t count, PodlinkError *error) {
    std::lock_guard<std::mutex> one_at_a_time(allocating_);
    source_ = [&context](const std::vector<int64_t> &shape, FlowFunc::TensorDataType type) {
      return context.AllocTensorMsgWithAlign(shape, type, PODLINK_DATADIST_ALIGNMENT);
    };
    const PodlinkDataDistAllocator allocator{sizeof allocator, Take, Drop, this};
    return PodlinkDataDistAllocate(node, request, bytes, &allocator, addresses, count, error);
  }

  Msg Find(void *data) {
    std::lock_guard<std::mutex> lock(mutex_);
    auto found = held_.find(data);
    return found == held_.end() ? nullptr : found->second;
  }

 private:
  static void *Take(void *user_data, int32_t type, const int64_t *shape, int32_t rank,
                    size_t bytes) noexcept try {
    auto &self = *static_cast<CacheMemory *>(user_data);
    Msg message = self.source_({shape, shape + rank}, static_cast<FlowFunc::TensorDataType>(type));
    auto *tensor = message ? message->GetTensor() : nullptr;
    if (!tensor || !tensor->GetData() || tensor->GetDataSize() < bytes) return nullptr;
    std::lock_guard<std::mutex> lock(self.mutex_);
    return self.held_.emplace(tensor->GetData(), message).first->first;
  } catch (...) {
    return nullptr;
  }

  static void Drop(void *user_data, void *data) noexcept {
    auto &self = *static_cast<CacheMemory *>(user_data);
    const Msg last = self.Find(data);  // ends after the lock does
    std::lock_guard<std::mutex> lock(self.mutex_);
    self.held_.erase(data);
  }

  std::mutex allocating_;
  std::function<Msg(const std::vector<int64_t> &, FlowFunc::TensorDataType)> source_;
  std::mutex mutex_;
  std::unordered_map<void *, Msg> held_;
};

// The packed request in a message. It is empty, and so of the wrong length, if there is none.
struct Request {
  explicit Request(const Msg &input) {
    auto *tensor = input && input->GetRetCode() == 0 ? input->GetTensor() : nullptr;
    if (tensor && tensor->GetData() &&
        tensor->GetDataType() == FlowFunc::TensorDataType::DT_UINT8) {
      data = static_cast<const char *>(tensor->GetData());
      bytes = tensor->GetDataSize();
    }
  }

  // Copies the start of the request, if it is long enough.
  template <class Head>
  bool Read(Head &head) const {
    if (bytes >= sizeof head) std::memcpy(&head, data, sizeof head);
    return bytes >= sizeof head;
  }

  const char *data = nullptr;
  size_t bytes = 0;
};

// A new message of zeros. `items` is null if the context had no memory for it.
template <class Item>
struct Output {
  template <class Context>
  Output(Context &context, const std::vector<int64_t> &shape)
      : message(context.AllocTensorMsg(shape, sizeof(Item) == 8
                                                  ? FlowFunc::TensorDataType::DT_UINT64
                                                  : FlowFunc::TensorDataType::DT_INT32)) {
    if (auto *tensor = message ? message->GetTensor() : nullptr) {
      items = static_cast<Item *>(tensor->GetData());
      if (items) std::fill_n(items, shape.empty() ? 1 : shape[0], Item{});
    }
  }

  Msg message;
  Item *items = nullptr;
};

}  // namespace internal

// One node. Start it once, with Init or Start. After that any threads may answer at the same time.
// While it runs, cann::LinkReqHandler works on its node.
// A Context is a MetaRunContext, or the MetaContext of a UDF with one proc.
class Adapter {
 public:
  // `report` hears the reason for each failure, on the thread that met it.
  explicit Adapter(std::function<void(const char *)> report = nullptr)
      : report_(std::move(report)) {}

  // Ends the links, and lets go of the caches' messages.
  ~Adapter() {
    cann::LinkReqHandler::GetInstance().Detach(node_);
    PodlinkRelease(node_, nullptr);
  }

  Adapter(const Adapter &) = delete;
  Adapter &operator=(const Adapter &) = delete;

  // Starts from LLM-DataDist's attributes. Returns a FLOW_FUNC_ code, as do Start and Run.
  template <class Params>
  int32_t Init(const Params &params) {
    Settings settings;
    int32_t code = ReadRole(params, settings);
    if (!code) code = Read(params, "device_index", settings.device_index);
    if (!code) code = Read(params, "output_indices", settings.output_indices);
    if (!code) code = ExportEnvironment(params);
    return code ? code : Start(std::move(settings));
  }

  int32_t Start(Settings settings) {
    if (node_) return Fail(FLOW_FUNC_FAILED, "the adapter is started already");
    PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
    options.fabric = settings.fabric.c_str();
    options.insecure = settings.insecure;
    const PodlinkDataDistSwitchRoleRequest role{settings.role, settings.ip, settings.port};
    PodlinkError error;
    if (PodlinkNodeCreateForDataDist(&options, settings.device_hosts.c_str(), &node_, &error) ||
        PodlinkDataDistSwitchRole(node_, &role, sizeof role, &error)) {
      PodlinkRelease(std::exchange(node_, 0), nullptr);
      return Fail(FLOW_FUNC_FAILED, error.message);
    }
    settings_ = std::move(settings);
    cann::LinkReqHandler::GetInstance().Attach(node_, settings_.device_index, report_);
    return FLOW_FUNC_SUCCESS;
  }

  // Runs the request in `input`, and returns the proc's output: one message, or two for a Get that
  // succeeds. If the context has no memory for the output, nothing is run and there is none.
  template <class Context>
  std::vector<Msg> Answer(Proc proc, Context &context, const Msg &input) {
    const internal::Request request(input);
    switch (proc) {
      case Proc::kUpdateLink:
      case Proc::kUnlink:
        return AnswerLink(proc, context, request);
      case Proc::kAllocate:
        return AnswerAllocate(context, request);
      case Proc::kGet:
        return AnswerGet(context, request);
      default:
        return AnswerStatus(context, [&] { return StatusOf(proc, request); });
    }
  }

  // The whole of a proc: it answers the one input, on the output that the settings give the proc.
  // It succeeds whenever it has answered, even with an error.
  template <class Context>
  int32_t Run(Proc proc, Context &context, const std::vector<Msg> &inputs) {
    const auto slot = static_cast<size_t>(proc);
    const int64_t index =
        slot < settings_.output_indices.size() ? settings_.output_indices[slot] : -1;
    if (index < 0 || index > UINT32_MAX) {
      return Fail(FLOW_FUNC_ERR_PARAM_INVALID,
                  "output_indices has no output for slot " + std::to_string(slot));
    }
    const std::vector<Msg> outputs =
        Answer(proc, context, inputs.size() == 1 ? inputs[0] : nullptr);
    if (outputs.empty()) return Fail(FLOW_FUNC_FAILED, "the context has no memory for an answer");
    for (const Msg &output : outputs) {
      if (const int32_t code = context.SetOutput(static_cast<uint32_t>(index), output)) {
        return Fail(code, "the context refused output " + std::to_string(index));
      }
    }
    return FLOW_FUNC_SUCCESS;
  }

  // Runs a link request that the UDF holds as CANN's UpdateLinkReqInfo, or as podlink::cann's. It
  // is ::HandleLinkReq with the settings' device index, and a length that follows from the counts.
  template <class Info>
  int32_t HandleLinkReq(const Info *request, int32_t results[PODLINK_MAX_LINK_ENTRIES]) const {
    const void *packed = cann::internal::Packed(request);
    return Link(packed, cann::internal::RequestBytes(packed), results, report_);
  }

  // The proc that the executor calls again and again so that peers are served. podlink serves them
  // on threads of its own, so this only passes the second that the executor expects it to take.
  static int32_t Idle() {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    return FLOW_FUNC_SUCCESS;
  }

  // For the rest of the C interface, such as PodlinkNodeStats. The adapter owns it.
  PodlinkNode node() const { return node_; }

 private:
  int32_t Fail(int32_t code, const std::string &why) const {
    if (report_) report_(why.c_str());
    return code;
  }

  int32_t Reported(int32_t code, const PodlinkError &error) const {
    return code ? Fail(code, error.message) : code;
  }

  template <class Params, class Value>
  int32_t Read(const Params &params, const char *name, Value &value) const {
    const int32_t code = params.GetAttr(name, value);
    return code
               ? Fail(code, std::string("the attribute ") + name + " is missing or of another type")
               : code;
  }

  static std::string Text(const FlowFunc::AscendString &text) {
    return text.GetString() ? text.GetString() : "";
  }

  template <class Params>
  int32_t ReadRole(const Params &params, Settings &settings) const {
    FlowFunc::AscendString attribute;
    if (const int32_t code = Read(params, "role", attribute)) return code;
    const std::string role = Text(attribute);
    if (role == "Decoder" || role == "Mix") {
      settings.role = role == "Mix" ? PODLINK_ROLE_MIX : PODLINK_ROLE_DECODER;
      return FLOW_FUNC_SUCCESS;
    }
    if (role != "Prompt")
      return Fail(FLOW_FUNC_ERR_PARAM_INVALID, "the role must be Prompt, Decoder or Mix");
    int64_t ip = 0, port = 0;
    if (const int32_t code = Read(params, "ip", ip)) return code;
    if (const int32_t code = Read(params, "port", port)) return code;
    if (ip < 0 || ip > UINT32_MAX || port < 0 || port > UINT16_MAX) {
      return Fail(FLOW_FUNC_ERR_PARAM_INVALID, "the ip must fit 32 bits, and the port 16");
    }
    settings.role = PODLINK_ROLE_PROMPT;
    settings.ip = static_cast<uint32_t>(ip);
    settings.port = static_cast<uint16_t>(port);
    return FLOW_FUNC_SUCCESS;
  }

  // The vendor's library reads its settings from the environment.
  template <class Params>
  int32_t ExportEnvironment(const Params &params) const {
    std::vector<FlowFunc::AscendString> names, values;
    for (const int32_t code :
         {params.GetAttr("ENV_NAMES", names), params.GetAttr("ENV_VALUES", values)}) {
      if (code && code != FLOW_FUNC_ERR_ATTR_NOT_EXITS)
        return Fail(code, "ENV_NAMES and ENV_VALUES must be lists of strings");
    }
    if (names.size() != values.size())
      return Fail(FLOW_FUNC_ERR_PARAM_INVALID, "ENV_NAMES and ENV_VALUES differ in length");
    for (size_t i = 0; i < names.size(); i++) {
      const std::string name = Text(names[i]);
      if (name.compare(0, 5, "HCCL_") == 0 && setenv(name.c_str(), Text(values[i]).c_str(), 1)) {
        return Fail(FLOW_FUNC_ERR_PARAM_INVALID, "ENV_NAMES has a name that cannot be exported");
      }
    }
    return FLOW_FUNC_SUCCESS;
  }

  int32_t StatusOf(Proc proc, const internal::Request &r) const {
    PodlinkError e;
    switch (proc) {
      case Proc::kInitialize:
        return node_ ? PODLINK_LINK_OK : PODLINK_LINK_FAILED;
      case Proc::kCheckLink:
        return PodlinkHandleCheckLinkReq(
            node_, reinterpret_cast<const PodlinkCheckLinkRequest *>(r.data), r.bytes);
      case Proc::kDeallocate:
        return Reported(PodlinkDataDistDeallocate(node_, r.data, r.bytes, &e), e);
      case Proc::kCopy:
        return Reported(PodlinkDataDistCopy(node_, r.data, r.bytes, &e), e);
      case Proc::kRemoveIndex:
        return Reported(PodlinkDataDistRemoveIndex(node_, r.data, r.bytes, &e), e);
      case Proc::kPull:
        return Reported(PodlinkDataDistPull(node_, r.data, r.bytes, 0, &e), e);
      case Proc::kPush:
        return Reported(PodlinkDataDistPush(node_, r.data, r.bytes, 0, &e), e);
      case Proc::kSwitchRole:
        return Reported(PodlinkDataDistSwitchRole(node_, r.data, r.bytes, &e), e);
      default:
        return PODLINK_LINK_INVALID_PARAMETER;
    }
  }

  template <class Context, class Work>
  static std::vector<Msg> AnswerStatus(Context &context, Work work) {
    const internal::Output<int32_t> status(context, {});
    if (!status.items) return {};
    status.items[0] = work();
    return {status.message};
  }

  int32_t Link(const void *request, size_t bytes, int32_t *results,
               const cann::Report &report) const {
    std::vector<std::string> reasons;
    const cann::internal::LinkCall call{request, results, settings_.device_index};
    const int32_t code = call.Run(node_, bytes, 0, reasons);
    cann::internal::Tell(report, reasons);
    return code;
  }

  template <class Context>
  std::vector<Msg> AnswerLink(Proc proc, Context &context, const internal::Request &request) const {
    const internal::Output<int32_t> results(context, {PODLINK_MAX_LINK_ENTRIES});
    if (!results.items) return {};
    PodlinkLinkHead head;
    if (proc == Proc::kUnlink && request.Read(head) && head.operation == PODLINK_OP_LINK) {
      head.operation = UINT32_MAX;  // refused in every entry, as any unknown one is
      Fail(Link(&head, sizeof head, results.items, nullptr), "the unlink proc does not link");
      return {results.message};
    }
    // The overall status is not sent, so a request that gets no result must not read as success.
    const int32_t unwritten = results.items[0] = -1;
    const int32_t code = Link(request.data, request.bytes, results.items, report_);
    if (results.items[0] == unwritten) std::fill_n(results.items, PODLINK_MAX_LINK_ENTRIES, code);
    return {results.message};
  }

  template <class Context>
  std::vector<Msg> AnswerAllocate(Context &context, const internal::Request &request) {
    PodlinkDataDistAllocateRequest head;
    PodlinkError error;
    if (!request.Read(head) || (request.bytes - sizeof head) % 8 ||
        (request.bytes - sizeof head) / 8 != head.id_count ||
        head.tensor_count > PODLINK_DATADIST_MAX_TENSORS) {
      return AnswerStatus(context, [&] {
        return Fail(PODLINK_LINK_INVALID_PARAMETER,
                    "an allocate request has the wrong length, or too many tensors");
      });
    }
    const internal::Output<uint64_t> answer(context, {1 + int64_t{head.tensor_count}});
    if (!answer.items) return {};
    const int32_t code = memory_.Allocate(node_, context, request.data, request.bytes,
                                          answer.items + 1, head.tensor_count, &error);
    answer.items[0] = static_cast<uint32_t>(Reported(code, error));
    return {answer.message};
  }

  template <class Context>
  std::vector<Msg> AnswerGet(Context &context, const internal::Request &request) {
    PodlinkTensor tensor;
    PodlinkError error;
    if (const int32_t code =
            PodlinkDataDistGet(node_, request.data, request.bytes, &tensor, &error)) {
      return AnswerStatus(context, [&] { return Reported(code, error); });
    }
    const Msg held = memory_.Find(tensor.data);
    PodlinkRelease(tensor.owner, nullptr);
    if (!held)
      return AnswerStatus(context, [&] {
        return Fail(PODLINK_LINK_BUFFER_FAILED, "the cache was not allocated through the adapter");
      });
    const internal::Output<int32_t> announcement(context, {2});
    if (!announcement.items) return {};
    announcement.items[1] = 1;  // tensors that follow
    return {announcement.message, held};
  }

  std::function<void(const char *)> report_;
  Settings settings_;
  internal::CacheMemory memory_;
  PodlinkNode node_ = 0;
};

}  // namespace flowfunc
}  // namespace podlink

#endif
