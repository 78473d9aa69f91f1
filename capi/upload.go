package main

// #include "podlink/upload.h"
import "C"

import (
	"podlink/engine/feed"
	"podlink/engine/memory"
	"podlink/engine/status"
)

var uploads = newHandles("upload", (*feed.Upload).Close)

// The addresses come as integers, for the reason that hostContext gives.
//
//export goPodlinkUploadStart
func goPodlinkUploadStart(in *C.PodlinkBatch, kind C.int32_t, destinations *C.uintptr_t, stream C.PodlinkStream, out *C.PodlinkUpload, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		batch := importBatch(in, nil)
		defer batch.Release()
		output(out, "upload")
		to := make([]memory.Region, len(batch.Tensors))
		for i, address := range array(destinations, in.count, "destinations") {
			if size := batch.Tensors[i].Data.Len(); size > 0 {
				device, err := findDevice(kind, memory.DeviceAddress(address), size)
				check(status.Annotate(err, "upload tensor %d", i))
				to[i] = memory.DeviceRegion(device, memory.DeviceAddress(address), size)
			}
		}
		u, err := feed.StartUpload(batch, to, importStream(stream))
		if err == nil {
			*out = uploads.add(u)
		}
		return err
	})
}

//export goPodlinkUploadWait
func goPodlinkUploadWait(handle C.PodlinkUpload, timeout C.int64_t, cancellation C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		return uploads.get(handle).Wait(ctx)
	})
}
