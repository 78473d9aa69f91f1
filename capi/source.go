package main

// #include "podlink/source.h"
import "C"

import (
	"cmp"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// hostSource is a source whose elements come from the host.
type hostSource struct {
	*taskrunner.Source
	pulled bool
}

var sources = newHandles("source", func(s *hostSource) {
	if !s.CloseUnused() && !s.pulled {
		s.Fail(status.Errorf(status.Aborted, "the producer released its source without ending it"))
	}
})

func pushSource(handle C.PodlinkSource) *hostSource {
	s := sources.get(handle)
	if s.pulled {
		refuse("the source pulls from an iterator; make one to push to with PodlinkSourceCreate")
	}
	return s
}

func importCardinality(cardinality C.int64_t) int64 {
	if cardinality < taskrunner.UnknownCardinality {
		refuse("cardinality %d is not a count, -1 (infinite) or -2 (unknown)", cardinality)
	}
	return int64(cardinality)
}

//export goPodlinkSourceFromIterator
func goPodlinkSourceFromIterator(table *C.PodlinkIterator, cardinality C.int64_t, out *C.PodlinkSource, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "source")
		it := importIterator(table)
		it.source = taskrunner.Pull(it, importCardinality(cardinality))
		*out = sources.add(&hostSource{Source: it.source, pulled: true})
		return nil
	})
}

//export goPodlinkSourceCreate
func goPodlinkSourceCreate(cardinality C.int64_t, out *C.PodlinkSource, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "source")
		*out = sources.add(&hostSource{Source: taskrunner.Push(importCardinality(cardinality))})
		return nil
	})
}

//export goPodlinkSourcePut
func goPodlinkSourcePut(handle C.PodlinkSource, elements *C.PodlinkBatchList, timeout C.int64_t, cancellation C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		var pool *memory.Pool
		if s, ok := sources.find(handle); ok { // a bad handle is refused later, so that lent tensors are still released
			pool = s.Pool()
		}
		batches := importBatchList(elements, pool)
		defer func() { releaseBatches(batches) }()
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		err := pushSource(handle).Put(ctx, batches...)
		if err == nil {
			batches = nil
		}
		return err
	})
}

//export goPodlinkSourcePutError
func goPodlinkSourcePutError(handle C.PodlinkSource, failure *C.PodlinkError, timeout C.int64_t, cancellation C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if required(failure, "failure").code == C.PODLINK_OK {
			refuse("the failure has the code OK")
		}
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		return pushSource(handle).PutError(ctx, importError(failure))
	})
}

//export goPodlinkSourceEnd
func goPodlinkSourceEnd(handle C.PodlinkSource, failure, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		pushSource(handle).Fail(cmp.Or(importError(failure), taskrunner.ErrEnd))
		return nil
	})
}
