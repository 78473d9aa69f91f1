package main

// #include "podlink/kv.h"
//
// void podlink_release_nothing(void *context);
import "C"

import (
	"math"
	"unsafe"

	"podlink/engine/kvcache"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

var (
	caches       = newHandles("cache", (*kvcache.Cache).Close)
	remoteCaches = newHandles[*kvcache.Remote]("remote cache", nil)
)

// addCache checks the arguments, and only then makes the cache.
func addCache(verb string, node C.PodlinkNode, name *C.char, options *C.PodlinkCacheOptions, out *C.PodlinkCache, create func() (*kvcache.Cache, error)) error {
	output(out, "cache")
	service, access := nodes.get(node).Caches(), optionsInput(options, "options").access
	if access < C.PODLINK_CACHE_READ_WRITE || access > C.PODLINK_CACHE_IMMUTABLE {
		refuse("access is %d, which is none of PODLINK_CACHE_READ_WRITE, _READ_ONLY and _IMMUTABLE", access)
	}
	if name != nil && *name == 0 {
		refuse("the cache's name is empty")
	}
	cache, err := create()
	if err == nil {
		if err = service.Add(C.GoString(name), cache, kvcache.Access(access)); err == nil {
			*out = caches.add(cache)
		} else {
			cache.Close()
		}
	}
	return status.Annotate(err, "%s cache %.100q", verb, C.GoString(name))
}

//export goPodlinkCacheAllocate
func goPodlinkCacheAllocate(node C.PodlinkNode, name *C.char, tensors C.size_t, dtype C.PodlinkDType, shape *C.int64_t, rank C.int32_t, options *C.PodlinkCacheOptions, out *C.PodlinkCache, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return addCache("allocate", node, name, options, out, func() (*kvcache.Cache, error) {
			if device := optionsInput(options, "options").device; device != C.PODLINK_DEVICE_HOST {
				refuse("device is %d, but podlink allocates only host memory; allocate the tensors and register them", device)
			}
			if optionsInput(options, "options").stride_count > 0 {
				refuse("an allocated cache is dense, and takes no strides")
			}
			return kvcache.Allocate(kvcache.Layout{Tensors: int(min(tensors, math.MaxInt)), DType: importDType(dtype), Shape: hostShape(shape, rank)})
		})
	})
}

//export goPodlinkCacheRegister
func goPodlinkCacheRegister(node C.PodlinkNode, name *C.char, in *C.PodlinkTensor, count C.size_t, options *C.PodlinkCacheOptions, out *C.PodlinkCache, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if count > kvcache.MaxTensors {
			refuse("a cache has 1 to %d tensors, not %d", kvcache.MaxTensors, count)
		}
		tensors := array(in, count, "tensors")
		if byAddress(options) {
			return registerByAddress(node, name, tensors, options, out)
		}
		batch := importInPlace(tensors)
		defer batch.Release()
		return addCache("register", node, name, options, out, func() (*kvcache.Cache, error) { return kvcache.Wrap(batch.Tensors) })
	})
}

// importInPlace is like importBatch, but uses in place the tensors that importBatch would copy.
func importInPlace(in []C.PodlinkTensor) tensor.Batch {
	room, err := memory.Alloc(len(in) * C.sizeof_PodlinkTensor)
	if err != nil {
		for i := range in {
			giveBack(&in[i])
		}
		check(err)
	}
	defer room.Release()
	// They are copied as bytes, because a release_context need not be a pointer.
	copy(room.Bytes(), unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(in))), room.Len()))
	lent := unsafe.Slice((*C.PodlinkTensor)(address(room.Bytes())), len(in))
	for i := range lent {
		if lent[i].owner == 0 && lent[i].release == nil {
			lent[i].release = C.PodlinkReleaseFn(C.podlink_release_nothing)
		}
	}
	return importBatch(&C.PodlinkBatch{tensors: unsafe.SliceData(lent), count: C.size_t(len(lent))}, nil)
}

//export goPodlinkCacheTensors
func goPodlinkCacheTensors(cache C.PodlinkCache, out *C.PodlinkBatch, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "tensors")
		tensors, err := caches.get(cache).Tensors()
		if err == nil {
			*out = *exportInPlace([]tensor.Batch{{Tensors: tensors}}).batches
		}
		return err
	})
}

//export goPodlinkNodeAcceptedPeer
func goPodlinkNodeAcceptedPeer(node C.PodlinkNode, clusterID C.uint64_t, out *C.PodlinkPeer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "peer")
		peer, err := nodes.get(node).Caches().AcceptedPeer(uint64(clusterID))
		if err == nil {
			*out = peers.add(peer)
		}
		return err
	})
}

//export goPodlinkRemoteCacheCreate
func goPodlinkRemoteCacheCreate(node C.PodlinkNode, peer C.PodlinkPeer, name *C.char, out *C.PodlinkRemoteCache, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "remote")
		remote, err := nodes.get(node).Caches().Remote(peers.get(peer), text(name, "name"))
		if err == nil {
			*out = remoteCaches.add(remote)
		}
		return err
	})
}

//export goPodlinkRemoteCacheDescribe
func goPodlinkRemoteCacheDescribe(remote C.PodlinkRemoteCache, timeout C.int64_t, cancel C.PodlinkCancellation, out *C.PodlinkCacheInfo, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "info")()
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		described, err := remoteCaches.get(remote).Describe(ctx)
		check(err)
		out.tensors, out.rank = C.size_t(described.Tensors), C.int32_t(len(described.Shape))
		out.dtype, out.read_only = exportDType(described.DType), C.bool(described.ReadOnly)
		for i, n := range described.Shape {
			out.shape[i] = C.int64_t(n)
		}
		return nil
	})
}

//export goPodlinkCacheNextEvent
func goPodlinkCacheNextEvent(node C.PodlinkNode, timeout C.int64_t, cancel C.PodlinkCancellation, out *C.PodlinkCacheEvent, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "event")()
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		event, err := nodes.get(node).Caches().NextEvent(ctx)
		if err != nil {
			return err // not check, which is too slow for a caller that polls
		}
		all := exportText(event.Cache + "\x00" + event.Peer + "\x00" + event.Tag + "\x00" + event.Key)
		after := func(start *C.char, text string) *C.char {
			return (*C.char)(unsafe.Add(unsafe.Pointer(start), len(text)+1))
		}
		out.kind, out.reason, out.owner = C.int32_t(event.Kind), C.int32_t(event.Reason), all.owner
		out.cache = all.data
		out.peer = after(out.cache, event.Cache)
		out.tag = after(out.peer, event.Peer)
		out.key = after(out.tag, event.Tag)
		return nil
	})
}
