package main

// #include "podlink/link.h"
import "C"

import (
	"unsafe"

	"podlink/engine/link"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

var peers = newHandles("peer", (*rpc.Peer).Release)

//export goPodlinkNodeLink
func goPodlinkNodeLink(node C.PodlinkNode, address *C.char, timeout C.int64_t, cancel C.PodlinkCancellation, out *C.PodlinkPeer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "peer")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		peer, err := nodes.get(node).Link(ctx, text(address, "address"))
		if err == nil {
			*out = peers.add(peer)
		}
		return err
	})
}

//export goPodlinkPeerCheck
func goPodlinkPeerCheck(peer C.PodlinkPeer, timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		return peers.get(peer).Link().Check(ctx)
	})
}

//export goPodlinkPeerReconnect
func goPodlinkPeerReconnect(peer C.PodlinkPeer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		peers.get(peer).Link().Reconnect()
		return nil
	})
}

//export goPodlinkPeerUnlink
func goPodlinkPeerUnlink(peer C.PodlinkPeer, force C.bool, timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		return peers.get(peer).Link().Unlink(ctx, bool(force))
	})
}

//export goPodlinkPeerStats
func goPodlinkPeerStats(peer C.PodlinkPeer, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "json")
		*out = exportJSON(peers.get(peer).Link().Stats())
		return nil
	})
}

// guardPacked is guard for an export that answers with a code of LLM-DataDist.
func guardPacked(body func() link.Code) C.int32_t {
	code := link.Failed
	err := attempt(func() error {
		code = body()
		return nil
	})
	if status.CodeOf(err) == status.InvalidArgument {
		code = link.InvalidParameter
	}
	return C.int32_t(code)
}

//export goHandleLinkReq
func goHandleLinkReq(node C.PodlinkNode, request unsafe.Pointer, requestBytes C.size_t, results *C.int32_t, deviceIndex C.int64_t) C.int32_t {
	return guardPacked(func() link.Code {
		slots := (*[link.MaxEntries]int32)(unsafe.Pointer(required(results, "results")))
		return nodes.get(node).DataDist().HandleLinkRequest(hostBytes(request, requestBytes, "req"), slots, int64(deviceIndex))
	})
}

//export goPodlinkHandleCheckLinkReq
func goPodlinkHandleCheckLinkReq(node C.PodlinkNode, request unsafe.Pointer, requestBytes C.size_t) C.int32_t {
	return guardPacked(func() link.Code {
		return nodes.get(node).Links().HandleCheck(hostBytes(request, requestBytes, "req"))
	})
}
