package main

// #include "podlink/feed.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"podlink/engine/dataset"
	"podlink/engine/feed"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// batchReader is the reader of a feed, or a pass over a data set.
type batchReader interface {
	Next(ctx context.Context) (tensor.Batch, error)
	Peek(ctx context.Context) ([]tensor.Batch, error)
	Take() bool
	PeekAhead(ctx context.Context, count int, known []feed.BatchID) ([]feed.BatchID, []tensor.Batch, error)
	TakeID(id feed.BatchID) bool
	Losses() int
	Close()
}

func isEnd(err error) bool { return errors.Is(err, feed.ErrEnd) || errors.Is(err, dataset.ErrEnd) }

var (
	feeds   = newHandles("feed", (*feed.Feed).Close)
	readers = newHandles("reader", batchReader.Close)
)

//export goPodlinkNodeServe
func goPodlinkNodeServe(node C.PodlinkNode, name *C.char, source C.PodlinkSource, options *C.PodlinkServeOptions, out *C.PodlinkFeed, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "feed")
		service, feedName, s, in := nodes.get(node).Feeds(), text(name, "name"), sources.get(source), optionsInput(options, "options")
		f, err := service.Serve(feedName, s.Source, feed.ServeOptions{
			Consumers: int(in.consumers), CacheBytes: int64(in.cache_bytes),
			PrefetchElements: int(in.prefetch_elements), PrefetchBytes: int64(in.prefetch_bytes),
		})
		if err == nil {
			*out = feeds.add(f)
		}
		return err
	})
}

//export goPodlinkFeedWait
func goPodlinkFeedWait(handle C.PodlinkFeed, readerCount C.int32_t, timeout C.int64_t, cancellation C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		return feeds.get(handle).Wait(ctx, int(readerCount))
	})
}

//export goPodlinkFeedClose
func goPodlinkFeedClose(handle C.PodlinkFeed, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		feeds.get(handle).Close()
		return nil
	})
}

//export goPodlinkFeedStats
func goPodlinkFeedStats(handle C.PodlinkFeed, json *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(json, "json")
		*json = exportJSON(feeds.get(handle).Stats())
		return nil
	})
}

func importReadOptions(in *C.PodlinkReadOptions) feed.ReadOptions {
	options := feed.ReadOptions{
		Trainer: C.GoString(in.trainer), ConnectTimeout: duration(in.connect_timeout_us), AllowLostWorkers: bool(in.allow_lost_workers),
	}
	if in.trainer != nil && options.Trainer == "" {
		refuse("the trainer's id is empty; give each trainer its own")
	}
	if in.has_consumer {
		consumer := int(in.consumer)
		options.Consumer = &consumer
	}
	return options
}

func importAddresses(addresses **C.char, count C.size_t) (workers []string) {
	for _, address := range array(addresses, count, "addresses") {
		workers = append(workers, text(address, "an address"))
	}
	return workers
}

//export goPodlinkNodeRead
func goPodlinkNodeRead(node C.PodlinkNode, name *C.char, addresses **C.char, count C.size_t, options *C.PodlinkReadOptions, out *C.PodlinkReader, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "reader")
		service, in := nodes.get(node).Feeds(), importReadOptions(optionsInput(options, "options"))
		r, err := service.Read(text(name, "name"), importAddresses(addresses, count), in)
		if err == nil {
			*out = readers.add(r)
		}
		return err
	})
}

//export goPodlinkReaderNext
func goPodlinkReaderNext(handle C.PodlinkReader, timeout C.int64_t, cancellation C.PodlinkCancellation, out *C.PodlinkBatch, end *C.bool, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "batch")
		output(end, "end")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		batch, err := readers.get(handle).Next(ctx)
		switch {
		case err == nil:
			*out = exportBatch(batch)
		case isEnd(err):
			*end, err = true, nil
		}
		return err
	})
}

//export goPodlinkReaderPeek
func goPodlinkReaderPeek(handle C.PodlinkReader, timeout C.int64_t, cancellation C.PodlinkCancellation, out *C.PodlinkBatchList, losses *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "batches")
		output(losses, "losses")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		r := readers.get(handle)
		batches, err := r.Peek(ctx)
		*out, *losses = exportBatchList(batches), C.int64_t(r.Losses())
		if isEnd(err) {
			return nil
		}
		return err
	})
}

var errNothingShown = &status.Error{Code: status.Aborted, Message: "take a batch: none of those shown is left; peek again"}

//export goPodlinkReaderTake
func goPodlinkReaderTake(handle C.PodlinkReader, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if !readers.get(handle).Take() {
			return errNothingShown
		}
		return nil
	})
}

func batchIDs(ids *C.uint64_t, count C.size_t, name string) []feed.BatchID {
	if count == 0 || count > feed.MaxAhead {
		refuse("count is %d, but must be from 1 to %d", count, feed.MaxAhead)
	}
	return array((*feed.BatchID)(unsafe.Pointer(ids)), count, name)
}

//export goPodlinkReaderPeekAhead
func goPodlinkReaderPeekAhead(handle C.PodlinkReader, timeout C.int64_t, cancellation C.PodlinkCancellation, known, ids *C.uint64_t, count C.size_t, out *C.PodlinkBatchList, losses *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "fresh")
		output(losses, "losses")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		r, room := readers.get(handle), batchIDs(ids, count, "ids")
		line, fresh, err := r.PeekAhead(ctx, len(room), batchIDs(known, count, "known"))
		clear(room[copy(room, line):])
		*out, *losses = exportBatchList(fresh), C.int64_t(r.Losses())
		if isEnd(err) {
			return nil
		}
		return err
	})
}

var errNotFirst = &status.Error{Code: status.Aborted, Message: "take a batch: it is not the first in line; peek again"}

//export goPodlinkReaderTakeId
func goPodlinkReaderTakeId(handle C.PodlinkReader, id C.uint64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if !readers.get(handle).TakeID(feed.BatchID(id)) {
			return errNotFirst
		}
		return nil
	})
}

//export goPodlinkReaderStats
func goPodlinkReaderStats(handle C.PodlinkReader, json *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(json, "json")
		switch r := readers.get(handle).(type) {
		case *feed.Reader:
			*json = exportJSON(r.Stats())
		case *dataset.Pass:
			*json = exportJSON(r.Dataset().Stats())
		}
		return nil
	})
}
