package main

/*
#include "bridge.h"
#include "response_cache_callback.h"

// The tensor comes in pieces, since cgo would search a struct for Go pointers.
static inline void callFinish(uintptr_t callback, uintptr_t user_data, char *data, size_t data_bytes, const int64_t *shape, int32_t rank,
                              PodlinkDType dtype, PodlinkHandle owner, bool is_dead, const PodlinkError *status) {
  PodlinkTensor tensor = {data, data_bytes, shape, rank, dtype, owner, NULL, NULL};
  CALL_HOST(podlink_answer(callback, user_data, dtype.bits ? &tensor : NULL, is_dead, status));
}
*/
import "C"

import "podlink/engine/respcache"

// shareFromBytes is the size from which copying a tensor costs more than giving
// it an owner.
const shareFromBytes = 4 << 10

// showResponse runs a PodlinkFinishResponseCallback, given with its user_data.
func showResponse(callback respcache.Context, response respcache.TensorResponse, err error) {
	if response.Bytes() >= shareFromBytes {
		shareResponse(callback, response, err)
		return
	}
	callFinish(callback, viewTensor(response.Tensor), response.IsDead, err)
}

// shareResponse is showResponse with an owner, through which the host can keep
// the tensor without a copy.
func shareResponse(callback respcache.Context, response respcache.TensorResponse, err error) {
	view := viewTensor(response.Tensor)
	// If no handle can be had, the tensor is shown all the same.
	_ = attempt(func() error {
		view.owner = own(response.Tensor.Data.Retain())
		return nil
	})
	callFinish(callback, view, response.IsDead, err)
	releaseLent(view.owner)
}

func callFinish(callback respcache.Context, view C.PodlinkTensor, isDead bool, err error) {
	call := func(status *C.PodlinkError) {
		C.callFinish(C.uintptr_t(callback.Function), C.uintptr_t(callback.Data), (*C.char)(view.data), view.data_bytes, view.shape, view.rank,
			view.dtype, view.owner, C.bool(isDead), status)
	}
	if err == nil {
		call(nil)
	} else {
		showError(err, call)
	}
}

// canShowAsGiven reports whether a callback may see the host's own description
// of a tensor. That must stay valid if the entry is erased, so the tensor must not be
// lent. It must also be as cheap to retain as the cache's: small, or with an owner.
func canShowAsGiven(in *C.PodlinkTensor) bool {
	return in == nil || in.release == nil && (in.owner != 0 || in.data_bytes < shareFromBytes)
}
