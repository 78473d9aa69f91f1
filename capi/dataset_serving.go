package main

// #include "podlink/dataset.h"
import "C"

import (
	"unsafe"

	"podlink/engine/dataset"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
)

var (
	servedDatasets = newHandles("served data set", (*dataset.Served).Close)
	tasks          = newHandles("task", func(t *dataset.Task) {
		t.Finish(status.Errorf(status.Aborted, "the host released its task without finishing it"))
	})
)

//export goPodlinkNodeServeDataset
func goPodlinkNodeServeDataset(node C.PodlinkNode, name *C.char, spec *C.PodlinkDatasetSpec, out *C.PodlinkServedDataset, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "served")
		service, in := nodes.get(node).Datasets(), sizedInput(&spec, "spec")
		served, err := service.Serve(text(name, "name"), dataset.ServeOptions{
			Spec:    dataset.Spec{Count: int64(in.count), Splits: bool(in.splits), Keyed: bool(in.keyed), Version: C.GoString(in.version)},
			Threads: int(in.threads),
		})
		if err == nil {
			*out = servedDatasets.add(served)
		}
		return err
	})
}

//export goPodlinkNodeDelegateDataset
func goPodlinkNodeDelegateDataset(node C.PodlinkNode, name *C.char, ports *C.uint16_t, count C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		list := array((*uint16)(unsafe.Pointer(ports)), count, "ports")
		if ports != nil && count == 0 {
			list = []uint16{}
		}
		return nodes.get(node).Datasets().Delegate(text(name, "name"), list)
	})
}

//export goPodlinkServedDatasetNextTask
func goPodlinkServedDatasetNextTask(handle C.PodlinkServedDataset, timeout C.int64_t, cancellation C.PodlinkCancellation, out *C.PodlinkTask, info *C.PodlinkTaskInfo, keys *C.PodlinkBatchList, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "task")
		defer sizedOutput(&info, "info")()
		if keys != nil {
			output(keys, "keys")
		}
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		t, err := servedDatasets.get(handle).NextTask(ctx)
		if err != nil {
			return err
		}
		info.epoch, info.index, info.stride = C.int64_t(t.Epoch), C.int64_t(t.Index), C.int64_t(t.Stride)
		info.count, info.stream = C.int64_t(t.Count), C.uint64_t(t.Stream)
		task := tasks.add(t)
		if keys != nil && len(t.Keys) > 0 {
			if err := attempt(func() error { *keys = exportBatchList(retained(t.Keys)); return nil }); err != nil {
				tasks.take(task).Finish(err)
				return err
			}
		}
		*out = task
		return nil
	})
}

func retained(batches []tensor.Batch) []tensor.Batch {
	for _, b := range batches {
		b.Retain()
	}
	return batches
}

//export goPodlinkServedDatasetGather
func goPodlinkServedDatasetGather(handle C.PodlinkServedDataset, pieces *unsafe.Pointer, count, pieceBytes C.size_t, out *C.PodlinkTensor, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "tensor")
		pool := servedDatasets.get(handle).Pool()
		var from [][]byte
		for _, piece := range array(pieces, count, "pieces") {
			from = append(from, hostBytes(piece, pieceBytes, "a piece"))
		}
		data, err := pool.Gather(from)
		check(err)
		*out = exportTensor(tensor.Tensor{DType: tensor.Uint8, Shape: []int64{int64(data.Len())}, Data: data})
		return nil
	})
}

//export goPodlinkTaskPut
func goPodlinkTaskPut(handle C.PodlinkTask, list *C.PodlinkBatchList, more *C.bool, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		var pool *memory.Pool
		if t, ok := tasks.find(handle); ok { // a bad handle is refused later, so that lent tensors are still released
			pool = t.Pool()
		}
		batches := importBatchList(list, pool)
		defer func() { releaseBatches(batches) }()
		output(more, "more")
		t, given := tasks.get(handle), batches
		batches = nil
		wanted, err := t.Put(given...)
		*more = C.bool(wanted)
		return err
	})
}

//export goPodlinkTaskFinish
func goPodlinkTaskFinish(handle C.PodlinkTask, end C.bool, failure, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		outcome := importError(failure)
		if outcome == nil && end {
			outcome = taskrunner.ErrEnd
		}
		tasks.take(handle).Finish(outcome)
		return nil
	})
}

//export goPodlinkServedDatasetDrain
func goPodlinkServedDatasetDrain(handle C.PodlinkServedDataset, timeout C.int64_t, cancellation C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		return servedDatasets.get(handle).Drain(ctx)
	})
}

//export goPodlinkServedDatasetClose
func goPodlinkServedDatasetClose(handle C.PodlinkServedDataset, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		servedDatasets.get(handle).Close()
		return nil
	})
}

//export goPodlinkServedDatasetStats
func goPodlinkServedDatasetStats(handle C.PodlinkServedDataset, json *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(json, "json")
		*json = exportJSON(servedDatasets.get(handle).Stats())
		return nil
	})
}
