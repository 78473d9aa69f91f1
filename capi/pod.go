package main

// #include "podlink/pod.h"
import "C"

import (
	"cmp"
	"unsafe"

	"podlink/engine/pod"
)

var (
	pods     = newHandles("pod", (*pod.Pod).Close)
	podTurns = newHandles("turn to compile", (*pod.Turn).Abandon)
)

//export goPodlinkPodHost
func goPodlinkPodHost(node C.PodlinkNode, counts *C.int32_t, hosts C.size_t, options *C.PodlinkPodOptions, out *C.PodlinkPod, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "pod")
		budget := cmp.Or(int64(optionsInput(options, "options").cache_bytes), pod.DefaultCacheBytes)
		p, err := nodes.get(node).Pod().Host(deviceCounts(counts, hosts), budget)
		if err == nil {
			*out = pods.add(p)
		}
		return err
	})
}

//export goPodlinkPodJoin
func goPodlinkPodJoin(node C.PodlinkNode, address *C.char, options *C.PodlinkPodOptions, timeout C.int64_t, cancel C.PodlinkCancellation, out *C.PodlinkPod, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "pod")
		options := optionsInput(options, "options")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		budget := cmp.Or(int64(options.cache_bytes), pod.DefaultCopyBytes)
		p, err := nodes.get(node).Pod().Join(ctx, text(address, "address"), budget, duration(options.host_timeout_us))
		if err == nil {
			*out = pods.add(p)
		}
		return err
	})
}

//export goPodlinkPodBegin
func goPodlinkPodBegin(handle C.PodlinkPod, key unsafe.Pointer, size C.size_t, timeout C.int64_t, cancel C.PodlinkCancellation,
	outProgram *C.PodlinkBytes, outTurn *C.PodlinkPodTurn, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		output(outProgram, "program")
		output(outTurn, "turn")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		program, turn, err := pods.get(handle).Begin(ctx, keyBytes(key, size, "the key", pod.MaxKeyBytes))
		if turn != nil {
			*outTurn = podTurns.add(turn)
		} else if err == nil {
			*outProgram = exportBuffer(program)
		}
		return err
	})
}

//export goPodlinkPodComplete
func goPodlinkPodComplete(turn C.PodlinkPodTurn, program unsafe.Pointer, size C.size_t, timeout C.int64_t, cancel C.PodlinkCancellation,
	accepted *C.bool, winner *C.PodlinkBytes, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		output(accepted, "accepted")
		output(winner, "winner")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		outcome, err := podTurns.get(turn).Complete(ctx, hostBytes(program, size, "program"))
		if *accepted = C.bool(outcome.Accepted); err == nil && !outcome.Accepted {
			*winner = exportBuffer(outcome.Program)
		}
		return err
	})
}

//export goPodlinkPodFail
func goPodlinkPodFail(turn C.PodlinkPodTurn, failure *C.PodlinkError, timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		return podTurns.get(turn).Fail(ctx, importFailure(failure))
	})
}

//export goPodlinkPodStats
func goPodlinkPodStats(handle C.PodlinkPod, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "json")
		*out = exportJSON(pods.get(handle).Stats())
		return nil
	})
}
