// The C++ interface of podlink: C++17, header-only, over the C interface.
//
// Include podlink/dataset.hpp beside it for data sets. Its `dataset` is a common name, and would
// become ambiguous in programs that say `using namespace podlink`.
#ifndef PODLINK_PODLINK_HPP
#define PODLINK_PODLINK_HPP

#include "podlink/batch.hpp"
#include "podlink/compilation_cache.hpp"
#include "podlink/datadist.hpp"
#include "podlink/device.hpp"
#include "podlink/feed.hpp"
#include "podlink/handle.hpp"
#include "podlink/kv.hpp"
#include "podlink/kv_hold.hpp"
#include "podlink/kv_parts.hpp"
#include "podlink/kv_pending.hpp"
#include "podlink/link.hpp"
#include "podlink/master.hpp"
#include "podlink/node.hpp"
#include "podlink/pod.hpp"
#include "podlink/pod_state.hpp"
#include "podlink/resource_mgr.hpp"
#include "podlink/response_cache.hpp"
#include "podlink/source.hpp"
#include "podlink/status.hpp"
#include "podlink/task_runner.hpp"
#include "podlink/tensor.hpp"
#include "podlink/upload.hpp"

#endif
