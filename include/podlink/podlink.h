/* The whole C interface of podlink. core.h states the rules that every part follows. */
#ifndef PODLINK_PODLINK_H
#define PODLINK_PODLINK_H

#include "podlink/compilation_cache.h"
#include "podlink/core.h"
#include "podlink/datadist.h"
#include "podlink/dataset.h"
#include "podlink/device.h"
#include "podlink/feed.h"
#include "podlink/kv.h"
#include "podlink/link.h"
#include "podlink/log.h"
#include "podlink/master.h"
#include "podlink/node.h"
#include "podlink/pod.h"
#include "podlink/pod_state.h"
#include "podlink/response_cache.h"
#include "podlink/source.h"
#include "podlink/task_runner.h"
#include "podlink/tensor.h"
#include "podlink/upload.h"

#endif
