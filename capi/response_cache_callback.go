package main

/*
#include "bridge.h"
#include "podlink/response_cache.h"

static inline void callFinish(uintptr_t callback, uintptr_t user_data, PodlinkTensor tensor, bool is_dead, const PodlinkError *status) {
  static const PodlinkError ok;
  if (callback) CALL_HOST(((PodlinkFinishResponseCallback)callback)(tensor.dtype.bits ? &tensor : NULL, is_dead, status ? status : &ok, (void *)user_data));
}
*/
import "C"

import "podlink/engine/respcache"

// shareFromBytes is the size from which copying a tensor costs more than giving
// it an owner.
const shareFromBytes = 4 << 10

// showResponse runs a PodlinkFinishResponseCallback, given with its user_data.
func showResponse(callback [2]uintptr, response respcache.TensorResponse, err error) {
	if response.Bytes() >= shareFromBytes {
		shareResponse(callback, response, err)
		return
	}
	callFinish(callback, viewTensor(response.Tensor), response.IsDead, err)
}

// shareResponse is showResponse with an owner, through which the host can keep
// the tensor without a copy.
func shareResponse(callback [2]uintptr, response respcache.TensorResponse, err error) {
	view := viewTensor(response.Tensor)
	// If no handle can be had, the tensor is shown all the same.
	_ = attempt(func() error {
		view.owner = own(response.Tensor.Data.Retain())
		return nil
	})
	callFinish(callback, view, response.IsDead, err)
	goPodlinkRelease(view.owner, nil)
}

func callFinish(callback [2]uintptr, view C.PodlinkTensor, isDead bool, err error) {
	function, userData := C.uintptr_t(callback[0]), C.uintptr_t(callback[1])
	if err == nil {
		C.callFinish(function, userData, view, C.bool(isDead), nil)
		return
	}
	showError(err, func(status *C.PodlinkError) { C.callFinish(function, userData, view, C.bool(isDead), status) })
}
