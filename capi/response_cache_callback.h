#ifndef PODLINK_CAPI_RESPONSE_CACHE_CALLBACK_H
#define PODLINK_CAPI_RESPONSE_CACHE_CALLBACK_H

#include "podlink/response_cache.h"

/* Runs a PodlinkFinishResponseCallback, unless it is 0. NULL for `status` means OK. */
static inline void podlink_answer(uintptr_t callback, uintptr_t user_data,
                                  const PodlinkTensor *tensor, bool is_dead,
                                  const PodlinkError *status) {
  static const PodlinkError ok;
  if (!callback) return;
  ((PodlinkFinishResponseCallback)callback)(
      tensor, is_dead, status && status->code != PODLINK_OK ? status : &ok, (void *)user_data);
}

#endif
