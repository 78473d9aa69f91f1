package main

// #include "podlink/device.h"
import "C"

import (
	"podlink/engine/cuda"
	"podlink/engine/memory"
	"podlink/engine/status"
)

func requireCUDA(kind C.int32_t) {
	if kind != C.PODLINK_DEVICE_CUDA {
		refuse("the kind of device is %d, but the only one is PODLINK_DEVICE_CUDA", kind)
	}
}

// findDevice returns the device in whose memory size bytes at an address lie.
func findDevice(kind C.int32_t, address memory.DeviceAddress, size int) (memory.Device, error) {
	requireCUDA(kind)
	return cuda.DeviceOf(address, size)
}

func importStream(stream C.PodlinkStream) memory.DeviceStream { return memory.DeviceStream(stream) }

//export goPodlinkDeviceCheck
func goPodlinkDeviceCheck(kind, index C.int32_t, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "description")
		requireCUDA(kind)
		device, err := cuda.Open(int(index))
		if err != nil {
			return err
		}
		description, err := device.Check()
		if err == nil {
			*out = exportText(description)
		}
		return status.Annotate(err, "check %s", device)
	})
}
