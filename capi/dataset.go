package main

// #include "podlink/dataset.h"
import "C"

import (
	"unsafe"

	"podlink/engine/dataset"
)

var datasets = newHandles("data set", (*dataset.Dataset).Close)

//export goPodlinkNodeOpenDataset
func goPodlinkNodeOpenDataset(node C.PodlinkNode, name *C.char, addresses **C.char, count C.size_t, options *C.PodlinkDatasetOptions, out *C.PodlinkDataset, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "dataset")
		service, in := nodes.get(node).Datasets(), optionsInput(options, "options")
		d, err := service.Open(text(name, "name"), importAddresses(addresses, count), dataset.Options{
			Rank: int(in.rank), WorldSize: int(in.world_size), Remainder: dataset.Remainder(in.remainder), Steps: int64(in.steps),
			Interleave: int(in.interleave), Prefetch: int(in.prefetch), ConnectTimeout: duration(in.connect_timeout_us),
		})
		if err == nil {
			*out = datasets.add(d)
		}
		return err
	})
}

//export goPodlinkDatasetSetAddresses
func goPodlinkDatasetSetAddresses(handle C.PodlinkDataset, addresses **C.char, count C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return datasets.get(handle).SetAddresses(importAddresses(addresses, count)) })
}

//export goPodlinkDatasetBegin
func goPodlinkDatasetBegin(handle C.PodlinkDataset, out *C.PodlinkReader, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "pass")
		*out = readers.add(datasets.get(handle).Begin())
		return nil
	})
}

//export goPodlinkReaderPutKeys
func goPodlinkReaderPutKeys(handle C.PodlinkReader, first C.int64_t, list *C.PodlinkBatchList, last C.bool, timeout C.int64_t, cancellation C.PodlinkCancellation, next, wanted *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		keys := importBatchList(list, nil)
		defer func() { releaseBatches(keys) }()
		output(next, "next")
		output(wanted, "wanted")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		pass, isPass := readers.get(handle).(*dataset.Pass)
		if !isPass {
			refuse("the reader is a feed's, and takes no keys")
		}
		given := keys
		keys = nil
		following, count, err := pass.PutKeys(ctx, int64(first), given, bool(last))
		*next, *wanted = C.int64_t(following), C.int64_t(count)
		return err
	})
}

//export goPodlinkDatasetDescribe
func goPodlinkDatasetDescribe(handle C.PodlinkDataset, timeout C.int64_t, cancellation C.PodlinkCancellation, json *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(json, "json")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		spec, err := datasets.get(handle).Describe(ctx)
		if err == nil {
			*json = exportJSON(spec.Description())
		}
		return err
	})
}

//export goPodlinkDatasetLength
func goPodlinkDatasetLength(handle C.PodlinkDataset, timeout C.int64_t, cancellation C.PodlinkCancellation, out *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "steps")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		steps, err := datasets.get(handle).Len(ctx)
		*out = C.int64_t(steps)
		return err
	})
}

//export goPodlinkDatasetEpoch
func goPodlinkDatasetEpoch(handle C.PodlinkDataset, out *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "epoch")
		*out = C.int64_t(datasets.get(handle).Epoch())
		return nil
	})
}

//export goPodlinkDatasetSetEpoch
func goPodlinkDatasetSetEpoch(handle C.PodlinkDataset, epoch C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return datasets.get(handle).SetEpoch(int64(epoch)) })
}

//export goPodlinkDatasetStats
func goPodlinkDatasetStats(handle C.PodlinkDataset, json *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(json, "json")
		*json = exportJSON(datasets.get(handle).Stats())
		return nil
	})
}

//export goPodlinkDatasetSeek
func goPodlinkDatasetSeek(handle C.PodlinkDataset, epoch, step, timeout C.int64_t, cancellation C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		return datasets.get(handle).Seek(ctx, int64(epoch), int64(step))
	})
}

//export goPodlinkDatasetState
func goPodlinkDatasetState(handle C.PodlinkDataset, timeout C.int64_t, cancellation C.PodlinkCancellation, json *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(json, "json")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		state, err := datasets.get(handle).State(ctx)
		if err == nil {
			*json = exportText([]byte(state))
		}
		return err
	})
}

//export goPodlinkDatasetLoadState
func goPodlinkDatasetLoadState(handle C.PodlinkDataset, json *C.char, size C.size_t, timeout C.int64_t, cancellation C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		return datasets.get(handle).LoadState(ctx, hostBytes(unsafe.Pointer(json), size, "json"))
	})
}
