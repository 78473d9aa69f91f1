// A caller of CANN's link handler, ported: only the include and the namespace have changed. It
// links to a prompt node and unlinks again, and needs no CANN.
#include <arpa/inet.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include <podlink/link_req_handler.hpp>

using namespace podlink::cann;

bool Update(LinkReqType type, uint16_t port) {
  std::vector<uint8_t> buffer(sizeof(UpdateLinkReqInfo) + sizeof(ClusterInfo) + sizeof(IpInfo));
  auto *request = reinterpret_cast<UpdateLinkReqInfo *>(buffer.data());
  request->operator_type = static_cast<uint32_t>(type);
  request->cluster_num = 1;
  request->timeout = 60 * 1000 * 1000;
  ClusterInfo &cluster = request->cluster_infos[0];
  cluster.local_cluster_id = 2;
  cluster.remote_cluster_id = 1;
  cluster.ip_num = 1;
  cluster.ip_infos[0] = {inet_addr("127.0.0.1"), 0, inet_addr("127.0.0.1"), port};

  const uint64_t start_tick = StatisticManager::GetInstance().GetCpuTick();
  int32_t results[kUpdateLinkMaxCount] = {};
  LinkReqHandler::GetInstance().SetUpdateLinkReqInfo(request, results, 0);
  const FsmStatus status = LinkReqHandler::GetInstance().HandleReq(start_tick);
  std::printf("%s: %d\n", type == LinkReqType::kLink ? "link" : "unlink", results[0]);
  return status == FsmStatus::kFsmSuccess && results[0] == 0;
}

int main() {
  // The prompt node is usually another process.
  auto options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  PodlinkNode prompt;
  PodlinkBytes address;
  PodlinkError error;
  if (PodlinkNodeCreateForDataDist(&options, nullptr, &prompt, &error) ||
      PodlinkNodeAddress(prompt, &address, &error)) {
    std::fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  const auto port = static_cast<uint16_t>(std::atoi(std::strchr(address.data, ':') + 1));
  const bool done = Update(LinkReqType::kLink, port) && Update(LinkReqType::kUnlink, port);
  PodlinkRelease(address.owner, nullptr);
  PodlinkRelease(prompt, nullptr);
  return done ? 0 : 1;
}
