package main

// #include "podlink/kv.h"
import "C"

import (
	"context"
	"math"
	"os"
	"slices"
	"unsafe"

	"podlink/engine/kvcache"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// byAddress tells of tensors that are a device's, or not dense, and so are no tensor.Tensor. It does
// not refuse bad options, since the tensors must be taken in before that.
func byAddress(options *C.PodlinkCacheOptions) (wanted bool) {
	_ = attempt(func() error {
		options := optionsInput(options, "options")
		wanted = options.device != C.PODLINK_DEVICE_HOST || options.stride_count > 0
		return nil
	})
	return wanted
}

// registerByAddress is PodlinkCacheRegister for such tensors.
func registerByAddress(node C.PodlinkNode, name *C.char, tensors []C.PodlinkTensor, options *C.PodlinkCacheOptions, out *C.PodlinkCache) error {
	loans := make([]func(), len(tensors))
	for i := range tensors {
		loans[i] = releaseOf(&tensors[i])
	}
	lent := memory.Wrap(nil, func() {
		for _, release := range loans {
			release()
		}
	})
	defer lent.Release()
	return addCache("register", node, name, options, out, func() (*kvcache.Cache, error) {
		options := optionsInput(options, "options")
		layout, spans, err := locateTensors(tensors, options)
		if err != nil {
			return nil, err
		}
		if options.device == C.PODLINK_DEVICE_HOST {
			return wrapInHost(layout, spans, lent)
		}
		cache, err := wrapOnDevice(layout, spans, options, lent.Release)
		if err == nil {
			lent.Retain()
		}
		return cache, err
	})
}

// locateTensors checks that the tensors are alike, and finds where the span of each starts.
func locateTensors(tensors []C.PodlinkTensor, options *C.PodlinkCacheOptions) (_ kvcache.Layout, spans []uintptr, _ error) {
	specs := make([]tensor.Tensor, len(tensors))
	for i := range tensors {
		in := &tensors[i]
		if in.owner != 0 {
			refuse("tensor %d has an owner, so it is dense and in host memory", i)
		}
		specs[i].DType, specs[i].Shape = importDType(in.dtype), slices.Clone(hostShape(in.shape, in.rank))
		checkDataBytes(in, specs[i].DType, specs[i].Shape)
	}
	layout, err := kvcache.LayoutOf(specs)
	if err == nil && options.stride_count > C.PODLINK_MAX_RANK {
		refuse("there are %d strides, but the limit is %d", options.stride_count, C.PODLINK_MAX_RANK)
	}
	if err == nil {
		layout, err = layout.WithStrides(hostBlocks(options.stride_bytes, options.stride_count, "stride_bytes"))
	}
	if err != nil {
		return layout, nil, err
	}
	origin, _ := layout.Span()
	for i := range tensors {
		first := uintptr(hostContext(&tensors[i].data))
		if origin > 0 && first <= uintptr(origin) {
			refuse("with its negative strides, tensor %d starts below address 0", i)
		}
		spans = append(spans, first-uintptr(origin))
	}
	return layout, spans, nil
}

// bytesAt is hostBytes for an address that came as a number.
func bytesAt(address uintptr, size int, name string) []byte {
	if address < uintptr(os.Getpagesize()) { // Go ends the process if it finds such a pointer
		refuse("%s is NULL, or nearly", name)
	}
	return hostBytes(*(*unsafe.Pointer)(unsafe.Pointer(&address)), C.size_t(size), name)
}

// wrapInHost makes a cache that keeps a reference to lent.
func wrapInHost(layout kvcache.Layout, spans []uintptr, lent memory.Buffer) (*kvcache.Cache, error) {
	_, size := layout.Span()
	var buffers []memory.Buffer
	defer func() { memory.ReleaseAll(buffers) }()
	for _, address := range spans {
		data := bytesAt(address, size, "a tensor's data")
		buffers = append(buffers, memory.Wrap(data, lent.Retain().Release))
	}
	return kvcache.WrapStrided(layout, buffers)
}

// wrapOnDevice checks that the spans lie in one device's memory, and waits for the options' stream.
func wrapOnDevice(layout kvcache.Layout, spans []uintptr, options *C.PodlinkCacheOptions, release func()) (*kvcache.Cache, error) {
	var device memory.Device
	_, size := layout.Span()
	addresses := make([]memory.DeviceAddress, len(spans))
	for i, address := range spans {
		addresses[i] = memory.DeviceAddress(address)
		found, err := findDevice(options.device, addresses[i], size)
		if err == nil && i > 0 && found != device {
			err = status.Errorf(status.InvalidArgument, "it is on %s, but tensor 0 is on %s", found, device)
		}
		if err != nil {
			return nil, status.Annotate(err, "tensor %d", i)
		}
		device = found
	}
	ready, err := memory.MarkStream(device, importStream(options.stream))
	if err == nil {
		err = ready.Wait(context.Background())
	}
	if err != nil {
		return nil, err
	}
	return kvcache.WrapDevice(layout, device, addresses, release)
}

//export goPodlinkRegionRegister
func goPodlinkRegionRegister(node C.PodlinkNode, name *C.char, address C.uintptr_t, bytes C.size_t, options *C.PodlinkCacheOptions, out *C.PodlinkCache, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return addCache("register", node, name, options, out, func() (*kvcache.Cache, error) {
			options, size := optionsInput(options, "options"), int(min(bytes, math.MaxInt))
			switch layout, err := kvcache.RegionLayout(size); {
			case err != nil:
				return nil, err
			case options.stride_count > 0:
				return nil, status.Errorf(status.InvalidArgument, "a region is dense, and takes no strides")
			case options.device != C.PODLINK_DEVICE_HOST:
				return wrapOnDevice(layout, []uintptr{uintptr(address)}, options, nil)
			}
			return kvcache.WrapRegion(bytesAt(uintptr(address), size, "the region's address"))
		})
	})
}
