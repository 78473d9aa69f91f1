package main

// #include "podlink/kv.h"
import "C"

import (
	"podlink/engine/kvcache"
	"podlink/engine/rpc"
)

//export goPodlinkHoldPublish
func goPodlinkHoldPublish(node C.PodlinkNode, key *C.char, cache C.PodlinkCache, blocks *C.int64_t, count C.size_t, lease C.int64_t, options *C.PodlinkHoldOptions, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		var peer *rpc.Peer
		options := optionsInput(options, "options")
		if options.peer != 0 {
			peer = peers.get(options.peer)
		}
		return nodes.get(node).Caches().HoldAfter(importStream(options.stream), text(key, "key"), caches.get(cache), hostBlocks(blocks, count, "blocks"), duration(lease), peer)
	})
}

//export goPodlinkHoldWithdraw
func goPodlinkHoldWithdraw(node C.PodlinkNode, key *C.char, stood *C.bool, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(stood, "stood")
		*stood = C.bool(nodes.get(node).Caches().Withdraw(text(key, "key")))
		return nil
	})
}

//export goPodlinkHoldClaim
func goPodlinkHoldClaim(node C.PodlinkNode, peer C.PodlinkPeer, key *C.char, timeout C.int64_t, cancel C.PodlinkCancellation, count *C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(count, "count")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		blocks, err := nodes.get(node).Caches().Claim(ctx, peers.get(peer), text(key, "key"))
		*count = C.size_t(blocks)
		return err
	})
}

//export goPodlinkHoldDecline
func goPodlinkHoldDecline(node C.PodlinkNode, peer C.PodlinkPeer, key *C.char, timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		return nodes.get(node).Caches().Decline(ctx, peers.get(peer), text(key, "key"))
	})
}

//export goPodlinkPullHeld
func goPodlinkPullHeld(node C.PodlinkNode, peer C.PodlinkPeer, key *C.char, destination C.PodlinkCache, to *C.int64_t, count C.size_t, options *C.PodlinkTransferOptions, out *C.PodlinkTransfer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		keep := bool(optionsInput(options, "options").keep_hold)
		request := kvcache.NewRequest(caches.get(destination), hostBlocks(to, count, "destination_blocks"), nil)
		return startTransfer(request, options, out, func(request kvcache.Request) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().PullHeld(peers.get(peer), text(key, "key"), request, keep)
		})
	})
}

//export goPodlinkCacheWaitForEvent
func goPodlinkCacheWaitForEvent(node C.PodlinkNode, timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		return nodes.get(node).Caches().WaitForEvent(ctx)
	})
}
