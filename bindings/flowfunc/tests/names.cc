// Compiles if podlink's headers can stand beside CANN's. It is built with and without each of
// CANN_FIRST and PODLINK_NO_GLOBAL_REQ_INFO.
#ifdef CANN_FIRST
#include "cann_names.hpp"
using namespace FlowFunc;
using namespace llm_datadist;
#endif

#include "podlink/flowfunc.hpp"
#include "podlink/podlink.hpp"

// Not sorted among those above.
#include "cann_names.hpp"
using namespace FlowFunc;

template <class A, class B>
constexpr bool kSame = std::is_same_v<A, B>;

// podlink has no global of these names.
static_assert(kSame<Tensor, FlowFunc::Tensor> && kSame<LinkReqHandler, FlowFunc::LinkReqHandler>);
static_assert(kSame<FsmStatus, FlowFunc::FsmStatus> && kSame<LinkReqType, FlowFunc::LinkReqType>);

#ifdef PODLINK_NO_GLOBAL_REQ_INFO
static_assert(kSame<UpdateLinkReqInfo, FlowFunc::UpdateLinkReqInfo>);
#else
static_assert(kSame<podlink::UpdateLinkReqInfo, struct ::UpdateLinkReqInfo>);
static_assert(::UpdateLinkReqInfo{PODLINK_OP_LINK, 2, 3, 4}.count == 2);
#endif

namespace FlowFunc {

int32_t Link(const podlink::flowfunc::Adapter &adapter, UpdateLinkReqInfo *request,
             int32_t *results) {
  request->operator_type = static_cast<uint32_t>(LinkReqType::kLink);
  podlink::cann::LinkReqHandler::GetInstance().SetUpdateLinkReqInfo(request, results, 0);
  return adapter.HandleLinkReq(request, results);
}

}  // namespace FlowFunc

// Where both namespaces are opened, a using-declaration settles each name that both have.
namespace opened {

using namespace llm_datadist;
using namespace podlink;
using FlowFunc::Tensor;
using llm_datadist::DT_FLOAT;
using llm_datadist::Status;
using podlink::Cache;
using podlink::LinkReqHandler;

static_assert(kSame<Status, uint32_t> && DT_FLOAT == 0 && kSame<Cache, podlink::Cache>);
static_assert(std::is_abstract_v<Tensor> && std::is_constructible_v<LinkReqHandler, Node &>);

}  // namespace opened

#ifndef CANN_FIRST  // where CANN's own two are ambiguous
using namespace podlink;
static_assert(kSame<ClusterInfo, FlowFunc::ClusterInfo> && kSame<IpInfo, FlowFunc::IpInfo>);
#endif
