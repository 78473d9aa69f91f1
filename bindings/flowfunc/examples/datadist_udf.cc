// A UDF that offers LLM-DataDist's 13 procs under their own names. `make flowfunc` builds it.
#include <cstdio>

#include "podlink/flowfunc.hpp"

namespace FlowFunc {

using podlink::flowfunc::Adapter;
using podlink::flowfunc::Msg;
using podlink::flowfunc::Proc;

class PodlinkDataDist : public MetaMultiFunc {
 public:
  int32_t Init(const std::shared_ptr<MetaParams> &params) override {
    return adapter_.Init(*params);
  }

  template <Proc proc>
  int32_t Run(const std::shared_ptr<MetaRunContext> &context, const std::vector<Msg> &inputs) {
    return adapter_.Run(proc, *context, inputs);
  }

  int32_t Idle(const std::shared_ptr<MetaRunContext> &, const std::vector<Msg> &) {
    return Adapter::Idle();
  }

 private:
  Adapter adapter_{[](const char *why) { std::fprintf(stderr, "podlink: %s\n", why); }};
};

FLOW_FUNC_REGISTRAR(PodlinkDataDist)
    .RegProcFunc("_BuiltIn_initialize_func", &PodlinkDataDist::Run<Proc::kInitialize>)
    .RegProcFunc("_BuiltIn_cluster_update_link_func", &PodlinkDataDist::Run<Proc::kUpdateLink>)
    .RegProcFunc("_BuiltIn_cluster_unlink_func", &PodlinkDataDist::Run<Proc::kUnlink>)
    .RegProcFunc("_BuiltIn_check_link_func", &PodlinkDataDist::Run<Proc::kCheckLink>)
    .RegProcFunc("_BuiltIn_cluster_kv_data_sync_func", &PodlinkDataDist::Idle)
    .RegProcFunc("_BuiltIn_cache_allocate_func", &PodlinkDataDist::Run<Proc::kAllocate>)
    .RegProcFunc("_BuiltIn_cache_deallocate_func", &PodlinkDataDist::Run<Proc::kDeallocate>)
    .RegProcFunc("_BuiltIn_cache_get_func", &PodlinkDataDist::Run<Proc::kGet>)
    .RegProcFunc("_BuiltIn_cache_copy_func", &PodlinkDataDist::Run<Proc::kCopy>)
    .RegProcFunc("_BuiltIn_cache_remove_index_func", &PodlinkDataDist::Run<Proc::kRemoveIndex>)
    .RegProcFunc("_BuiltIn_cache_pull_func", &PodlinkDataDist::Run<Proc::kPull>)
    .RegProcFunc("_BuiltIn_cache_transfer_func", &PodlinkDataDist::Run<Proc::kPush>)
    .RegProcFunc("_BuiltIn_switch_role_func", &PodlinkDataDist::Run<Proc::kSwitchRole>);

}  // namespace FlowFunc
