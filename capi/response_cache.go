package main

// #include "podlink/response_cache.h"
import "C"

import (
	"unsafe"

	"podlink/engine/respcache"
)

type responseCache = respcache.Cache[respcache.TensorResponse]

var (
	responseCaches   = newHandles("response cache", (*responseCache).Close)
	recentRequestIDs = newHandles[*respcache.RecentRequestIDs]("set of recent request ids", nil)
)

//export goPodlinkResponseCacheCreate
func goPodlinkResponseCacheCreate(options *C.PodlinkResponseCacheOptions, out *C.PodlinkResponseCache, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "cache")
		options := optionsInput(options, "options")
		if options.max_bytes < 0 || options.max_age_us < 0 {
			refuse("max_bytes is %d and max_age_us is %d, but neither may be negative; 0 means no limit", options.max_bytes, options.max_age_us)
		}
		*out = responseCaches.add(respcache.New[respcache.TensorResponse](respcache.Limits{MaxBytes: int64(options.max_bytes), MaxAge: duration(options.max_age_us)}))
		return nil
	})
}

//export goQueueRequest
func goQueueRequest(handle C.PodlinkResponseCache, requestID, stepID C.int64_t, callback, userData C.uintptr_t, alwaysShare C.bool) (serial C.uint64_t) {
	done, context := showResponse, respcache.Context{Function: uintptr(callback), Data: uintptr(userData)}
	if alwaysShare {
		done = shareResponse
	}
	err := attempt(func() error {
		token, _ := responseCaches.get(handle).QueueCallback(int64(requestID), int64(stepID), done, context)
		serial = C.uint64_t(token.Serial)
		return nil
	})
	if err != nil {
		done(context, respcache.TensorResponse{}, err)
	}
	return serial
}

// If only one callback waits, goPodlinkFinishRequest may put it and its user_data in
// lone. The C wrapper then calls it, which saves a call from Go into C.
//
//export goPodlinkFinishRequest
func goPodlinkFinishRequest(handle C.PodlinkResponseCache, requestID C.int64_t, serial C.uint64_t, in *C.PodlinkTensor, isDead C.bool,
	outcome *C.PodlinkError, lone *C.uintptr_t, e *C.PodlinkError,
) C.PodlinkCode {
	token := respcache.Token{RequestID: int64(requestID), Serial: uint64(serial)}
	refused := attempt(func() error {
		var response respcache.TensorResponse
		if in != nil {
			importTensorTo(&response.Tensor, in, nil)
		}
		response.IsDead = bool(isDead)
		err := importError(outcome)
		if cache, live := responseCaches.find(handle); live && canShowAsGiven(in) {
			if callback, ok := cache.HandOver(token, &response, response.Tensor.Data.Len(), err); ok {
				*(*respcache.Context)(unsafe.Pointer(lone)) = callback
				return nil
			}
		}
		finishRequest(handle, token, response, err)
		return nil
	})
	if refused == nil {
		return C.PODLINK_OK
	}
	return guard(e, func() error { // the callbacks must be answered all the same
		finishRequest(handle, token, respcache.TensorResponse{}, refused)
		return refused
	})
}

func finishRequest(handle C.PodlinkResponseCache, token respcache.Token, response respcache.TensorResponse, err error) {
	defer response.Release()
	if cache := responseCaches.get(handle); token.Serial == 0 {
		cache.FinishID(token.RequestID, response, err)
	} else {
		cache.Finish(token, response, err)
	}
}

//export goEraseRequestId
func goEraseRequestId(handle C.PodlinkResponseCache, requestID C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		responseCaches.get(handle).Erase(int64(requestID))
		return nil
	})
}

//export goCleanEntriesForStep
func goCleanEntriesForStep(handle C.PodlinkResponseCache, stepID C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		responseCaches.get(handle).CleanStep(int64(stepID))
		return nil
	})
}

//export goPodlinkResponseCacheGetStats
func goPodlinkResponseCacheGetStats(handle C.PodlinkResponseCache, out *C.PodlinkResponseCacheStats, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "stats")()
		stats := responseCaches.get(handle).Stats()
		out.size, out.bytes, out.hits, out.evictions = C.int64_t(stats.Entries), C.int64_t(stats.Bytes), C.int64_t(stats.Hits), C.int64_t(stats.Evictions)
		return nil
	})
}

//export goPodlinkRecentRequestIdsCreate
func goPodlinkRecentRequestIdsCreate(tracked C.int64_t, shards C.int32_t, out *C.PodlinkRecentRequestIds, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "recent")
		recent, err := respcache.NewRecentRequestIDs(int(tracked), int(shards))
		if err == nil {
			*out = recentRequestIDs.add(recent)
		}
		return err
	})
}

//export goTrackUnique
func goTrackUnique(handle C.PodlinkRecentRequestIds, requestID C.int64_t, method *C.char, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return recentRequestIDs.get(handle).TrackUnique(int64(requestID), C.GoString(method)) })
}

//export goGetUniqueRequestId
func goGetUniqueRequestId() C.int64_t { return C.int64_t(respcache.UniqueRequestID()) }
