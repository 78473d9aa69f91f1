package main

// #include "podlink/response_cache.h"
import "C"

import "podlink/engine/respcache"

type responseCache = respcache.Cache[respcache.TensorResponse]

var (
	responseCaches = newHandles("response cache", func(c *responseCache) error {
		c.Close()
		return nil
	})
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
	done := respcache.Callback[respcache.TensorResponse]{Func: showResponse, Context: [2]uintptr{uintptr(callback), uintptr(userData)}}
	if alwaysShare {
		done.Func = shareResponse
	}
	err := attempt(func() error {
		token, _ := responseCaches.get(handle).QueueCallback(int64(requestID), int64(stepID), done)
		serial = C.uint64_t(token.Serial)
		return nil
	})
	if err != nil {
		done.Func(done.Context, respcache.TensorResponse{}, err)
	}
	return serial
}

//export goPodlinkFinishRequest
func goPodlinkFinishRequest(handle C.PodlinkResponseCache, requestID C.int64_t, serial C.uint64_t, in *C.PodlinkTensor, isDead C.bool, outcome, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() (invalid error) {
		response, err := respcache.TensorResponse{IsDead: bool(isDead)}, importError(outcome)
		if in != nil {
			invalid = attempt(func() error {
				response.Tensor = importTensor(in, nil)
				return nil
			})
			defer response.Release()
		}
		if invalid != nil { // the callbacks must still be answered
			response, err = respcache.TensorResponse{}, invalid
		}
		if cache := responseCaches.get(handle); serial == 0 {
			cache.FinishID(int64(requestID), response, err)
		} else {
			cache.Finish(respcache.Token{RequestID: int64(requestID), Serial: uint64(serial)}, response, err)
		}
		return invalid
	})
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
		sizedOutput(out, "stats")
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

//export goPodlinkPingCallback
func goPodlinkPingCallback(callback C.PodlinkReleaseFn, context C.uintptr_t) C.PodlinkCode {
	callWithContext(callback, context)
	return C.PODLINK_OK
}
