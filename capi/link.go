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
func guardPacked(e *C.PodlinkError, body func() link.Result) C.int32_t {
	result := link.Result{Code: link.Failed}
	if err := attempt(func() error {
		result = body()
		return nil
	}); err != nil {
		result.Err = err
		if status.CodeOf(err) == status.InvalidArgument {
			result.Code = link.InvalidParameter
		}
	}
	report(e, result.Err)
	return C.int32_t(result.Code)
}

//export goPodlinkHandleLinkReq
func goPodlinkHandleLinkReq(node C.PodlinkNode, request unsafe.Pointer, requestBytes C.size_t, results *C.int32_t, deviceIndex, elapsed C.int64_t,
	reasons *C.PodlinkError, reasonCount C.size_t, e *C.PodlinkError,
) C.int32_t {
	return guardPacked(e, func() link.Result {
		slots := (*[link.MaxEntries]int32)(unsafe.Pointer(required(results, "results")))
		out := array(reasons, reasonCount, "reasons")
		answer := nodes.get(node).DataDist().RunLinkRequest(link.Request{
			Packed: hostBytes(request, requestBytes, "req"), DeviceIndex: int64(deviceIndex), Elapsed: duration(elapsed),
		})
		answer.CopyTo(slots)
		for i, entry := range answer.Entries[:min(len(out), len(answer.Entries))] {
			out[i].code, out[i]._type[0], out[i].message[0] = C.PODLINK_OK, 0, 0
			report(&out[i], entry.Err)
		}
		return answer.Result
	})
}

//export goPodlinkHandleCheckLinkReq
func goPodlinkHandleCheckLinkReq(node C.PodlinkNode, request unsafe.Pointer, requestBytes C.size_t) C.int32_t {
	return guardPacked(nil, func() link.Result {
		return link.Result{Code: nodes.get(node).Links().HandleCheck(hostBytes(request, requestBytes, "req"))}
	})
}
