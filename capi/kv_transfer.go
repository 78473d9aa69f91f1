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

// hostRanges is never nil.
func hostRanges(ranges *C.PodlinkByteRange, count C.size_t) []kvcache.Range {
	if count == 0 {
		return []kvcache.Range{}
	}
	return array((*kvcache.Range)(unsafe.Pointer(ranges)), count, "ranges")
}

func transferOptions(in *C.PodlinkTransferOptions) kvcache.Options {
	options := kvcache.Options{
		Tag: C.GoString(in.tag), Timeout: kvcache.DefaultTimeout, Stream: importStream(in.stream),
		Keep: bool(in.keep_hold), Readers: int(in.readers), Early: bool(in.early),
	}
	if in.timeout_us != 0 {
		options.Timeout = duration(in.timeout_us)
	}
	return options
}

func exportTransfer(t *kvcache.Transfer, in *C.PodlinkTransferOptions, out *C.PodlinkTransfer) {
	if !bool(in.no_handle_if_done) || stateOf(t) != C.PODLINK_TRANSFER_SUCCEEDED {
		*out = transfers.add(t)
	}
}

// startTransfer completes a transfer's one part from the options, and starts it.
func startTransfer(part kvcache.Part, in *C.PodlinkTransferOptions, out *C.PodlinkTransfer, start func(kvcache.Part, kvcache.Options) (*kvcache.Transfer, error)) error {
	output(out, "transfer")
	in = optionsInput(in, "options")
	part.Layers = kvcache.Layers{First: int(in.first_layer), End: int(in.end_layer)}
	part.RemoteLayers = kvcache.Layers{First: int(in.remote_first_layer), End: int(in.remote_end_layer)}
	t, err := start(part, transferOptions(in))
	if err == nil {
		exportTransfer(t, in, out)
	}
	return err
}

func pullPart(part kvcache.Part, options kvcache.Options) (*kvcache.Transfer, error) {
	return part.Remote.Service().PullParts([]kvcache.Part{part}, options)
}

func pushPart(part kvcache.Part, options kvcache.Options) (*kvcache.Transfer, error) {
	return part.Remote.Service().PushParts([]kvcache.Part{part}, options)
}

//export goPodlinkPull
func goPodlinkPull(source C.PodlinkRemoteCache, from *C.int64_t, destination C.PodlinkCache, to *C.int64_t, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startTransfer(kvcache.Part{
			Local: caches.get(destination), LocalBlocks: hostBlocks(to, count, "destination_blocks"),
			RemoteBlocks: hostBlocks(from, count, "source_blocks"), Remote: remoteCaches.get(source),
		}, options, out, pullPart)
	})
}

//export goPodlinkPush
func goPodlinkPush(source C.PodlinkCache, from *C.int64_t, destination C.PodlinkRemoteCache, to *C.int64_t, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startTransfer(kvcache.Part{
			Local: caches.get(source), LocalBlocks: hostBlocks(from, count, "source_blocks"),
			RemoteBlocks: hostBlocks(to, count, "destination_blocks"), Remote: remoteCaches.get(destination),
		}, options, out, pushPart)
	})
}

//export goPodlinkPullRanges
func goPodlinkPullRanges(source C.PodlinkRemoteCache, destination C.PodlinkCache, ranges *C.PodlinkByteRange, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startTransfer(kvcache.Part{Local: caches.get(destination), Ranges: hostRanges(ranges, count), Remote: remoteCaches.get(source)}, options, out, pullPart)
	})
}

//export goPodlinkPushRanges
func goPodlinkPushRanges(source C.PodlinkCache, destination C.PodlinkRemoteCache, ranges *C.PodlinkByteRange, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startTransfer(kvcache.Part{Local: caches.get(source), Ranges: hostRanges(ranges, count), Remote: remoteCaches.get(destination)}, options, out, pushPart)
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
