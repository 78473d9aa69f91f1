package main

// #include "podlink/kv.h"
import "C"

import "podlink/engine/kvcache"

// startErrand always gives a handle, since the result is reached through that.
func startErrand(in *C.PodlinkTransferOptions, out *C.PodlinkTransfer, start func(kvcache.Options) (*kvcache.Transfer, error)) error {
	output(out, "transfer")
	t, err := start(importOptions(optionsInput(in, "options")))
	if err == nil {
		*out = transfers.add(t)
	}
	return err
}

//export goPodlinkNodeStartLink
func goPodlinkNodeStartLink(node C.PodlinkNode, address *C.char, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startErrand(options, out, func(o kvcache.Options) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().StartLink(text(address, "address"), o.Timeout)
		})
	})
}

//export goPodlinkTransferPeer
func goPodlinkTransferPeer(transfer C.PodlinkTransfer, out *C.PodlinkPeer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "peer")
		peer, err := transfers.get(transfer).Peer()
		if err == nil {
			*out = peers.add(peer)
		}
		return err
	})
}

//export goPodlinkHoldStartClaim
func goPodlinkHoldStartClaim(node C.PodlinkNode, peer C.PodlinkPeer, key *C.char, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startErrand(options, out, func(o kvcache.Options) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().StartClaim(peers.get(peer), text(key, "key"), o)
		})
	})
}

//export goPodlinkTransferHeldBlocks
func goPodlinkTransferHeldBlocks(transfer C.PodlinkTransfer, blocks *C.size_t, capacity C.size_t, count *C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(count, "count")
		room := array(blocks, capacity, "blocks")
		held, err := transfers.get(transfer).HeldBlocks()
		for i := range min(len(held), len(room)) {
			room[i] = C.size_t(held[i])
		}
		*count = C.size_t(len(held))
		return err
	})
}

//export goPodlinkHoldStartDecline
func goPodlinkHoldStartDecline(node C.PodlinkNode, peer C.PodlinkPeer, key *C.char, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startErrand(options, out, func(o kvcache.Options) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().StartDecline(peers.get(peer), text(key, "key"), o)
		})
	})
}

//export goPodlinkHoldRenew
func goPodlinkHoldRenew(node C.PodlinkNode, peer C.PodlinkPeer, keys **C.char, count C.size_t, lease C.int64_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return startErrand(options, out, func(o kvcache.Options) (*kvcache.Transfer, error) {
			if count > kvcache.MaxEvents {
				refuse("there are %d keys, but the limit is %d", count, kvcache.MaxEvents)
			}
			names := make([]string, count)
			for i, key := range array(keys, count, "keys") {
				names[i] = text(key, "a key")
			}
			return nodes.get(node).Caches().Renew(peers.get(peer), names, duration(lease), o.Timeout)
		})
	})
}
