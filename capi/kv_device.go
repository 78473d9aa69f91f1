package main

// #include "podlink/kv.h"
import "C"

import (
	"context"
	"slices"

	"podlink/engine/kvcache"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// wantsDevice does not refuse bad options, since the tensors must be taken in before that.
func wantsDevice(options *C.PodlinkCacheOptions) (wanted bool) {
	_ = attempt(func() error {
		wanted = optionsInput(options, "options").device != C.PODLINK_DEVICE_HOST
		return nil
	})
	return wanted
}

// registerOnDevice is PodlinkCacheRegister for tensors whose data are a device's addresses.
func registerOnDevice(node C.PodlinkNode, name *C.char, tensors []C.PodlinkTensor, options *C.PodlinkCacheOptions, out *C.PodlinkCache) error {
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
		layout, device, addresses, err := locateTensors(options.device, tensors)
		if err != nil {
			return nil, err
		}
		ready, err := memory.MarkStream(device, importStream(options.stream))
		if err == nil {
			err = ready.Wait(context.Background())
		}
		if err != nil {
			return nil, err
		}
		cache, err := kvcache.WrapDevice(layout, device, addresses, lent.Release)
		if err == nil {
			lent.Retain()
		}
		return cache, err
	})
}

// locateTensors checks that the tensors are alike, and that they lie in one device's memory.
func locateTensors(kind C.int32_t, tensors []C.PodlinkTensor) (_ kvcache.Layout, device memory.Device, _ []memory.DeviceAddress, _ error) {
	specs, addresses := make([]tensor.Tensor, len(tensors)), make([]memory.DeviceAddress, len(tensors))
	for i := range tensors {
		in := &tensors[i]
		if in.owner != 0 {
			refuse("tensor %d has an owner, so it is in host memory", i)
		}
		specs[i].DType, specs[i].Shape = importDType(in.dtype), slices.Clone(hostShape(in.shape, in.rank))
		checkDataBytes(in, specs[i].DType, specs[i].Shape)
		addresses[i] = memory.DeviceAddress(hostContext(&in.data))
	}
	layout, err := kvcache.LayoutOf(specs)
	if err != nil {
		return layout, nil, nil, err
	}
	for i, address := range addresses {
		found, err := findDevice(kind, address, layout.TensorBytes())
		if err == nil && i > 0 && found != device {
			err = status.Errorf(status.InvalidArgument, "it is on %s, but tensor 0 is on %s", found, device)
		}
		if err != nil {
			return layout, nil, nil, status.Annotate(err, "tensor %d", i)
		}
		device = found
	}
	return layout, device, addresses, nil
}
