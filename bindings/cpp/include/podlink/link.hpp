// LLM-DataDist's link handler and its packed requests. podlink/link.h has the layouts and codes.
#ifndef PODLINK_LINK_HPP
#define PODLINK_LINK_HPP

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "podlink/node.hpp"

namespace podlink {

#ifndef PODLINK_NO_GLOBAL_REQ_INFO
using ::UpdateLinkReqInfo;
#endif
using LinkEntry = PodlinkLinkEntry;
using AddressPair = PodlinkAddressPair;
using CheckLinkRequest = PodlinkCheckLinkRequest;

inline constexpr size_t kMaxLinkEntries = PODLINK_MAX_LINK_ENTRIES;

enum class LinkOperation : uint32_t {
  kUnlink = PODLINK_OP_UNLINK,
  kLink = PODLINK_OP_LINK,
  kServerUnlink = PODLINK_OP_SERVER_UNLINK,
};

// A Status that also has LLM-DataDist's own code, one of the PODLINK_LINK_ values.
class [[nodiscard]] LinkStatus : public Status {
 public:
  LinkStatus() = default;
  LinkStatus(int32_t link_code, Status status) : Status(std::move(status)), link_code_(link_code) {}

  int32_t link_code() const { return link_code_; }
  // Keeps the first failure.
  void Update(const LinkStatus &other) {
    if (ok()) *this = other;
  }

 private:
  int32_t link_code_ = PODLINK_LINK_OK;
};

// The same for a StatusOr.
template <typename T>
class [[nodiscard]] LinkStatusOr : public StatusOr<T> {
 public:
  LinkStatusOr(T value) : StatusOr<T>(std::move(value)) {}
  LinkStatusOr(const LinkStatus &failure)
      : StatusOr<T>(Status(failure)), link_code_(failure.link_code()) {}

  int32_t link_code() const { return link_code_; }

 private:
  int32_t link_code_ = PODLINK_LINK_OK;
};

// Packs two addresses such as "10.0.0.5:26000". A port that is left out is 0.
inline StatusOr<AddressPair> ParseAddressPair(const std::string &local, const std::string &remote) {
  in_addr ips[2] = {};
  uint16_t ports[2] = {};
  for (int end = 0; end < 2; end++) {
    const std::string &text = end == 0 ? local : remote;
    PODLINK_RETURN_IF_ERROR(internal::CheckText(text, "the address"));
    size_t colon = text.find(':');
    bool valid = inet_pton(AF_INET, text.substr(0, colon).c_str(), &ips[end]) == 1;
    if (valid && colon != std::string::npos) {
      const char *last = text.data() + text.size();
      auto parsed = std::from_chars(text.data() + colon + 1, last, ports[end]);
      valid = parsed.ec == std::errc() && parsed.ptr == last;
    }
    if (!valid)
      return errors::InvalidArgument('"', text, "\" is not an IPv4 address like 10.0.0.5:26000");
  }
  return AddressPair{ips[0].s_addr, ports[0], ips[1].s_addr, ports[1]};
}

// Builds a packed request. The handler checks it.
class LinkRequest {
 public:
  // A time-out of 0 or less means 3 s. Only kUnlink reads `force`.
  explicit LinkRequest(LinkOperation operation, std::chrono::microseconds timeout = {},
                       bool force = false) {
    auto timeout_us = static_cast<uint64_t>(std::max<int64_t>(timeout.count(), 0));
    Append(PodlinkLinkHead{static_cast<uint32_t>(operation), 0, timeout_us, force});
  }

  // Adds a peer, with a pair of addresses for each device.
  LinkRequest &Add(uint64_t local_cluster_id, uint64_t remote_cluster_id,
                   const std::vector<AddressPair> &pairs) {
    Append(LinkEntry{local_cluster_id, remote_cluster_id, static_cast<uint32_t>(pairs.size())});
    for (const AddressPair &pair : pairs) Append(pair);
    reinterpret_cast<PodlinkLinkHead *>(packed_.data())->count++;
    return *this;
  }

  const PodlinkLinkHead *data() const {
    return reinterpret_cast<const PodlinkLinkHead *>(packed_.data());
  }
  // In bytes.
  size_t size() const { return packed_.size(); }

 private:
  template <typename Part>
  void Append(const Part &part) {
    packed_.append(reinterpret_cast<const char *>(&part), sizeof part);
  }

  std::string packed_;
};

// Answers packed requests on a node's table of links, with the PODLINK_LINK_ codes. Calls may
// overlap. Once the node is gone they give PODLINK_LINK_INVALID_PARAMETER.
class LinkReqHandler {
 public:
  explicit LinkReqHandler(const Node &node) : node_(node.handle()) {}

  // Blocks until every entry is settled. The overall code can be 0 though entries failed, so read
  // the results.
  int32_t HandleLinkReq(const PodlinkLinkHead *req, size_t req_bytes,
                        int32_t results[kMaxLinkEntries], int64_t device_index) const {
    return ::HandleLinkReq(node_, req, req_bytes, results, device_index);
  }
  int32_t HandleLinkReq(const LinkRequest &request, int32_t results[kMaxLinkEntries],
                        int64_t device_index = 0) const {
    return HandleLinkReq(request.data(), request.size(), results, device_index);
  }

  // HandleLinkReq that gives each entry's code with its reason. If the request is refused as a
  // whole, each has that refusal. There is always at least one.
  [[nodiscard]] std::vector<LinkStatus> Run(const LinkRequest &request,
                                            int64_t device_index = 0) const {
    constexpr int32_t kUnwritten = -1;
    std::vector<int32_t> results(kMaxLinkEntries, kUnwritten);
    std::vector<PodlinkError> reasons(kMaxLinkEntries);
    PodlinkError error;
    const int32_t code =
        PodlinkHandleLinkReq(node_, request.data(), request.size(), results.data(), device_index, 0,
                             reasons.data(), reasons.size(), &error);
    std::vector<LinkStatus> entries;
    for (size_t i = 0; i < std::max<size_t>(size_t{request.data()->count}, 1); i++) {
      const bool written = i < kMaxLinkEntries && results[i] != kUnwritten;
      entries.emplace_back(written ? results[i] : code, Status(written ? reasons[i] : error));
    }
    return entries;
  }

  // 0 once the peer with that cluster id has received a message.
  [[nodiscard]] int32_t HandleCheckLinkReq(const CheckLinkRequest &request) const {
    return PodlinkHandleCheckLinkReq(node_, &request, sizeof request);
  }

 private:
  PodlinkNode node_;
};

}  // namespace podlink

#endif
