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
		return publishHold(node, key, []C.PodlinkHeldBlocks{{cache: cache, blocks: blocks, count: count}}, lease, options)
	})
}

//export goPodlinkHoldPublishAll
func goPodlinkHoldPublishAll(node C.PodlinkNode, key *C.char, held *C.PodlinkHeldBlocks, count C.size_t, lease C.int64_t, options *C.PodlinkHoldOptions, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if count > kvcache.MaxParts {
			refuse("a hold has 1 to %d caches, not %d", kvcache.MaxParts, count)
		}
		return publishHold(node, key, array(held, count, "held"), lease, options)
	})
}

func publishHold(node C.PodlinkNode, key *C.char, in []C.PodlinkHeldBlocks, lease C.int64_t, options *C.PodlinkHoldOptions) error {
	var peer *rpc.Peer
	if options = optionsInput(options, "options"); options.peer != 0 {
		peer = peers.get(options.peer)
	}
	service, name, held := nodes.get(node).Caches(), text(key, "key"), make([]kvcache.Held, len(in))
	for i := range in {
		held[i] = kvcache.Held{Cache: caches.get(in[i].cache), Blocks: hostBlocks(in[i].blocks, in[i].count, "blocks")}
	}
	return service.HoldAll(importStream(options.stream), name, held, duration(lease), peer)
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
		part := kvcache.Part{Local: caches.get(destination), LocalBlocks: hostBlocks(to, count, "destination_blocks")}
		return startTransfer(part, options, out, func(part kvcache.Part, options kvcache.Options) (*kvcache.Transfer, error) {
			return nodes.get(node).Caches().PullHeldParts(peers.get(peer), text(key, "key"), []kvcache.Part{part}, options)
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
