// The names of CANN's link handler and of LLM-DataDist's C++ interface that podlink also has,
// declared by us for the tests.
#ifndef PODLINK_TESTS_CANN_NAMES_HPP
#define PODLINK_TESTS_CANN_NAMES_HPP

#include "flow_func/meta_multi_func.h"

namespace FlowFunc {

#pragma pack(push, 1)
struct IpInfo {
  uint32_t local_ip;
  uint16_t local_port;
  uint32_t remote_ip;
  uint16_t remote_port;
};
struct ClusterInfo {
  uint64_t local_cluster_id, remote_cluster_id;
  uint32_t ip_num;
  __extension__ IpInfo ip_infos[0];
};
struct UpdateLinkReqInfo {
  uint32_t operator_type, cluster_num;
  uint64_t timeout;
  uint32_t force_flag;
  __extension__ char cluster_infos[0];
};
#pragma pack(pop)

constexpr size_t kUpdateLinkMaxCount = 16;
enum class LinkReqType : uint32_t { kLink = 1 };
enum class FsmStatus : int32_t { kFsmSuccess = 0 };
class LinkReqHandler {};
class StatisticManager {};

}  // namespace FlowFunc

namespace llm_datadist {

using Status = uint32_t;
enum DataType { DT_FLOAT = 0, DT_INT8 = 2, DT_INT32 = 3, DT_UINT8 = 4, DT_UINT64 = 10 };
struct Cache {};
struct IpInfo {};
struct ClusterInfo {};

}  // namespace llm_datadist

#endif
