package main

// #include "podlink/kv.h"
import "C"

import (
	"unsafe"

	"podlink/engine/kvcache"
)

// importParts views the host's lists in place. Its parts lie as far apart as the first says it is long.
func importParts(first *C.PodlinkTransferPart, count C.size_t) []kvcache.Part {
	if count > kvcache.MaxParts {
		refuse("a transfer has %d parts, but the limit is %d", count, kvcache.MaxParts)
	}
	parts := make([]kvcache.Part, count)
	for i := range parts {
		size := len(sizedBytes(first, "parts"))
		if i > 0 && size%int(unsafe.Alignof(*first)) != 0 {
			refuse("parts has struct_size %d, which the items of an array cannot have", size)
		}
		in := (*C.PodlinkTransferPart)(unsafe.Add(unsafe.Pointer(first), i*size))
		if in.struct_size != first.struct_size {
			refuse("part %d has struct_size %d, but part 0 has %d; start each from PODLINK_INIT", i, in.struct_size, size)
		}
		parts[i] = importPart(sizedInput(&in, "parts"))
	}
	return parts
}

func importPart(in *C.PodlinkTransferPart) kvcache.Part {
	p := kvcache.Part{
		Local:        caches.get(in.local),
		LocalBlocks:  hostBlocks(in.local_blocks, in.local_block_count, "local_blocks"),
		RemoteBlocks: hostBlocks(in.remote_blocks, in.remote_block_count, "remote_blocks"),
		LocalSlice:   hostSlices(in.local_slice, in.local_slice_count, "local_slice"),
		RemoteSlice:  hostSlices(in.remote_slice, in.remote_slice_count, "remote_slice"),
		Layers:       kvcache.Layers{First: int(in.first_layer), End: int(in.end_layer)},
		RemoteLayers: kvcache.Layers{First: int(in.remote_first_layer), End: int(in.remote_end_layer)},
		HeldCache:    int(in.held_cache),
	}
	if in.remote != 0 {
		p.Remote = remoteCaches.get(in.remote)
	}
	if in.ranges != nil || in.range_count > 0 {
		p.Ranges = hostRanges(in.ranges, in.range_count)
	}
	if in.positions != nil || in.position_count > 0 {
		if p.Select = hostBlocks(in.positions, in.position_count, "positions"); p.Select == nil {
			p.Select = []int64{}
		}
	}
	return p
}

func hostSlices(slices *C.PodlinkSlice, count C.size_t, name string) []kvcache.Slice {
	if count > C.PODLINK_MAX_RANK {
		refuse("%s has %d axes, but the limit is %d", name, count, C.PODLINK_MAX_RANK)
	}
	return array((*kvcache.Slice)(unsafe.Pointer(slices)), count, name)
}

// importOptions is for a call whose layers, if it has any, are in its parts.
func importOptions(in *C.PodlinkTransferOptions) kvcache.Options {
	if in.first_layer|in.end_layer|in.remote_first_layer|in.remote_end_layer != 0 {
		refuse("the options have layers, which this call takes only in its parts, if at all")
	}
	return transferOptions(in)
}

func startParts(in *C.PodlinkTransferOptions, out *C.PodlinkTransfer, start func(kvcache.Options) (*kvcache.Transfer, error)) error {
	output(out, "transfer")
	in = optionsInput(in, "options")
	t, err := start(importOptions(in))
	if err == nil {
		exportTransfer(t, in, out)
	}
	return err
}

//export goPodlinkPullParts
func goPodlinkPullParts(node C.PodlinkNode, parts *C.PodlinkTransferPart, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startParts(options, out, func(o kvcache.Options) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().PullParts(importParts(parts, count), o)
		})
	})
}

//export goPodlinkPushParts
func goPodlinkPushParts(node C.PodlinkNode, parts *C.PodlinkTransferPart, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startParts(options, out, func(o kvcache.Options) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().PushParts(importParts(parts, count), o)
		})
	})
}

//export goPodlinkPullHeldParts
func goPodlinkPullHeldParts(node C.PodlinkNode, peer C.PodlinkPeer, key *C.char, parts *C.PodlinkTransferPart, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startParts(options, out, func(o kvcache.Options) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().PullHeldParts(peers.get(peer), text(key, "key"), importParts(parts, count), o)
		})
	})
}
