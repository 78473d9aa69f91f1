package main

// #include "podlink/kv.h"
import "C"

import (
	"math"
	"unsafe"

	"podlink/engine/kvcache"
	"podlink/engine/status"
)

type transferQueue = kvcache.Queue[C.PodlinkTransfer]

var (
	transfers      = newHandles[*kvcache.Transfer]("transfer", nil)
	transferQueues = newHandles("transfer queue", func(q *transferQueue) {
		q.Close(status.Errorf(status.Cancelled, "the transfer queue is closed"))
	})
)

func hostBlocks(blocks *C.int64_t, count C.size_t, name string) []int64 {
	return array((*int64)(unsafe.Pointer(blocks)), count, name)
}

// startTransfer completes a request from the options, and starts it.
func startTransfer(request kvcache.Request, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, start func(kvcache.Request) (*kvcache.Transfer, error)) error {
	output(out, "transfer")
	options = optionsInput(options, "options")
	request.Tag, request.Stream = C.GoString(options.tag), importStream(options.stream)
	if options.timeout_us != 0 {
		request.Timeout = duration(options.timeout_us)
	}
	request.Layers = kvcache.Layers{First: int(options.first_layer), End: int(options.end_layer)}
	request.RemoteLayers = kvcache.Layers{First: int(options.remote_first_layer), End: int(options.remote_end_layer)}
	t, err := start(request)
	if err == nil && (!bool(options.no_handle_if_done) || stateOf(t) != C.PODLINK_TRANSFER_SUCCEEDED) {
		*out = transfers.add(t)
	}
	return err
}

//export goPodlinkPull
func goPodlinkPull(source C.PodlinkRemoteCache, from *C.int64_t, destination C.PodlinkCache, to *C.int64_t, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		request := kvcache.NewRequest(caches.get(destination), hostBlocks(to, count, "destination_blocks"), hostBlocks(from, count, "source_blocks"))
		return startTransfer(request, options, out, remoteCaches.get(source).Pull)
	})
}

//export goPodlinkPush
func goPodlinkPush(source C.PodlinkCache, from *C.int64_t, destination C.PodlinkRemoteCache, to *C.int64_t, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		request := kvcache.NewRequest(caches.get(source), hostBlocks(from, count, "source_blocks"), hostBlocks(to, count, "destination_blocks"))
		return startTransfer(request, options, out, remoteCaches.get(destination).Push)
	})
}

func rangeRequest(local C.PodlinkCache, ranges *C.PodlinkByteRange, count C.size_t) kvcache.Request {
	request := kvcache.NewRequest(caches.get(local), nil, nil)
	if request.Ranges = array((*kvcache.Range)(unsafe.Pointer(ranges)), count, "ranges"); count == 0 {
		request.Ranges = []kvcache.Range{}
	}
	return request
}

//export goPodlinkPullRanges
func goPodlinkPullRanges(source C.PodlinkRemoteCache, destination C.PodlinkCache, ranges *C.PodlinkByteRange, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startTransfer(rangeRequest(destination, ranges, count), options, out, remoteCaches.get(source).Pull)
	})
}

//export goPodlinkPushRanges
func goPodlinkPushRanges(source C.PodlinkCache, destination C.PodlinkRemoteCache, ranges *C.PodlinkByteRange, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startTransfer(rangeRequest(source, ranges, count), options, out, remoteCaches.get(destination).Push)
	})
}

func stateOf(t *kvcache.Transfer) C.int32_t {
	switch {
	case !t.IsDone():
		return C.PODLINK_TRANSFER_RUNNING
	case t.Err() == nil:
		return C.PODLINK_TRANSFER_SUCCEEDED
	case t.Fenced():
		return C.PODLINK_TRANSFER_FAILED
	default:
		return C.PODLINK_TRANSFER_UNFENCED
	}
}

func pollTransfer(t *kvcache.Transfer, timeout C.int64_t, cancel C.PodlinkCancellation, state *C.int32_t) error {
	ctx, stop := callContext(timeout, cancel)
	defer stop()
	select {
	case <-t.Done():
	case <-ctx.Done():
	}
	if *state = stateOf(t); *state == C.PODLINK_TRANSFER_RUNNING && status.CodeOf(ctx.Err()) == status.Cancelled {
		return status.Annotate(status.FromContext(ctx), "wait for a transfer, which goes on")
	}
	return nil
}

//export goPodlinkTransferWait
func goPodlinkTransferWait(transfer C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return transfers.get(transfer).Err() })
}

//export goPodlinkTransferPoll
func goPodlinkTransferPoll(transfer C.PodlinkTransfer, timeout C.int64_t, cancel C.PodlinkCancellation, state *C.int32_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return pollTransfer(transfers.get(transfer), timeout, cancel, output(state, "state")) })
}

//export goPodlinkTransferCancel
func goPodlinkTransferCancel(transfer C.PodlinkTransfer, timeout C.int64_t, cancel C.PodlinkCancellation, state *C.int32_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(state, "state")
		t := transfers.get(transfer)
		t.Cancel()
		return pollTransfer(t, timeout, cancel, state)
	})
}

//export goPodlinkTransferQueueCreate
func goPodlinkTransferQueueCreate(out *C.PodlinkTransferQueue, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "queue")
		*out = transferQueues.add(new(transferQueue))
		return nil
	})
}

//export goPodlinkTransferQueueWatch
func goPodlinkTransferQueueWatch(queue C.PodlinkTransferQueue, transfer C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		q := transferQueues.get(queue)
		transfers.get(transfer).OnDone(func() { q.Put(transfer) })
		return nil
	})
}

//export goPodlinkTransferQueueTake
func goPodlinkTransferQueueTake(queue C.PodlinkTransferQueue, timeout C.int64_t, cancel C.PodlinkCancellation, ended *C.PodlinkTransfer, capacity C.size_t, count *C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(count, "count")
		if capacity == 0 || capacity > math.MaxInt32 {
			refuse("capacity is %d, but must be from 1 to %d", capacity, math.MaxInt32)
		}
		room := array(ended, capacity, "ended")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		taken, err := transferQueues.get(queue).Take(ctx, len(room))
		*count = C.size_t(copy(room, taken))
		return status.Annotate(err, "wait for a transfer to end")
	})
}
