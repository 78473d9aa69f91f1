package main

// #include "podlink/pod_state.h"
import "C"

import (
	"math"
	"unsafe"

	"podlink/engine"
	"podlink/engine/pod"
)

var (
	cacheServices = newHandles("cache service", (*pod.CacheService).Close)
	rpcLookups    = newHandles("client of a cache service", (*pod.Client).Close)

	// The whole process shares standalone, since GetServerAddressAndPort takes no object.
	standalone        = pod.NewStandalone(defaultPodNetwork)
	defaultPodNetwork = engine.PodNetwork(engine.Options{})
)

// optionalResourceMgr is nil for 0, for which the pod state's functions have their own answers.
func optionalResourceMgr(handle C.PodlinkResourceMgr) *pod.ResourceMgr {
	if handle == 0 {
		return nil
	}
	return resourceMgrs.get(handle)
}

func deviceCounts(counts *C.int32_t, hosts C.size_t) []int32 {
	return array((*int32)(counts), hosts, "the list of device counts")
}

//export goPodlinkPodStateConfigure
func goPodlinkPodStateConfigure(options *C.PodlinkNodeOptions, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if options == nil {
			return standalone.Configure(defaultPodNetwork)
		}
		return standalone.Configure(engine.PodNetwork(importNodeOptions(sizedInput(&options, "options"))))
	})
}

//export goGetServerAddressAndPort
func goGetServerAddressAndPort(outAddress *C.PodlinkBytes, outPort *C.int32_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(outAddress, "server_address")
		output(outPort, "serving_port")
		address, port, err := standalone.GetServerAddressAndPort()
		if err == nil {
			*outAddress, *outPort = exportText(address), C.int32_t(port)
		}
		return err
	})
}

//export goConstructTpuPodState
func goConstructTpuPodState(manager C.PodlinkResourceMgr, counts *C.int32_t, hosts C.size_t, cache C.PodlinkCompilationCache, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		required(out, "host_config")
		config, err := standalone.ConstructTpuPodState(optionalResourceMgr(manager), deviceCounts(counts, hosts), compilationCache(cache))
		if err == nil {
			exported := exportText(config)
			*output(out, "host_config") = exported
		}
		return err
	})
}

//export goGetTPUPodState
func goGetTPUPodState(manager C.PodlinkResourceMgr, out *C.PodlinkPodState, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "state")
		state, err := pod.GetTPUPodState(optionalResourceMgr(manager))
		if err == nil {
			*out = resources.add(state)
		}
		return err
	})
}

//export goHasTPUPodState
func goHasTPUPodState(manager C.PodlinkResourceMgr) (has C.bool) {
	_ = attempt(func() error { // what is not a manager has no pod state
		has = C.bool(pod.HasTPUPodState(optionalResourceMgr(manager)))
		return nil
	})
	return has
}

//export goPodlinkPodStateCreate
func goPodlinkPodStateCreate(port C.int32_t, handle C.PodlinkCacheService, out *C.PodlinkPodState, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "state")
		var service *pod.CacheService
		if handle != 0 {
			service = cacheServices.take(handle)
		}
		*out = resources.add(standalone.NewState(int(port), service))
		return nil
	})
}

//export goTpuPodStateDebugString
func goTpuPodStateDebugString(state C.PodlinkPodState, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "text")
		*out = exportText(resourceAs[*pod.State](state, "pod state").DebugString())
		return nil
	})
}

//export goPodlinkCacheServiceCreate
func goPodlinkCacheServiceCreate(cache C.PodlinkCompilationCache, out *C.PodlinkCacheService, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "service")
		service, err := standalone.NewCacheService(compilationCache(cache))
		if err == nil {
			*out = cacheServices.add(service)
		}
		return err
	})
}

//export goTpuCompilationCacheServiceStart
func goTpuCompilationCacheServiceStart(service C.PodlinkCacheService, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if out != nil {
			output(out, "server_address")
		}
		address, err := cacheServices.get(service).Start()
		if err == nil && out != nil {
			*out = exportText(address)
		}
		return err
	})
}

//export goTpuCompilationCacheServiceShutdown
func goTpuCompilationCacheServiceShutdown(service C.PodlinkCacheService, timeout C.int64_t, cancel C.PodlinkCancellation, drained *C.bool, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(drained, "drained")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		*drained = C.bool(cacheServices.get(service).Shutdown(ctx))
		return nil
	})
}

//export goTpuCompilationCacheServiceSetMemoryQuota
func goTpuCompilationCacheServiceSetMemoryQuota(service C.PodlinkCacheService, bytes C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		cacheServices.get(service).SetMemoryQuota(int64(min(bytes, math.MaxInt64)))
		return nil
	})
}

//export goPodlinkRpcLookupCreate
func goPodlinkRpcLookupCreate(address *C.char, budget C.int64_t, out *C.PodlinkRpcLookup, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "client")
		client, err := standalone.NewClient(text(address, "address"), int64(budget), pod.DefaultPatience)
		if err == nil {
			*out = rpcLookups.add(client)
		}
		return err
	})
}

func fetchProgram(client C.PodlinkRpcLookup, q pod.Query, out *C.PodlinkProgram, timeout C.int64_t, cancel C.PodlinkCancellation) error {
	ctx, stop := callContext(timeout, cancel)
	defer stop()
	program, err := rpcLookups.get(client).Lookup(ctx, q)
	if err == nil {
		exportProgram(program, out)
	}
	return err
}

//export goGetTpuProgram
func goGetTpuProgram(client C.PodlinkRpcLookup, key unsafe.Pointer, size C.size_t, out *C.PodlinkProgram, target C.PodlinkFetchTarget,
	timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "program")()
		q := pod.Query{ProtoKey: keyBytes(key, size, "proto_key", pod.MaxProtoKeyBytes), Target: pod.Target(target)}
		return fetchProgram(client, q, out, timeout, cancel)
	})
}

//export goGetTpuProgramByUid
func goGetTpuProgramByUid(client C.PodlinkRpcLookup, uid C.int64_t, index C.int32_t, out *C.PodlinkProgram, target C.PodlinkFetchTarget,
	timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "program")()
		q := pod.Query{ByUID: true, UID: int64(uid), Core: int32(index), Target: pod.Target(target)}
		return fetchProgram(client, q, out, timeout, cancel)
	})
}
