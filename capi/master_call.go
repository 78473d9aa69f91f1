package main

// #include "podlink/master.h"
import "C"

import (
	"context"
	"time"
	"unsafe"

	"podlink/capi/internal/handle"
	"podlink/engine/master"
	"podlink/engine/status"
)

// calleeCall is one run of a host's callback, as the callback sees it.
type calleeCall struct {
	ctx   context.Context
	read  replyReader // nil if the callback has no response
	reply any
	ended chan struct{} // made by the first wait
	// room needs no lock, since only the goroutine that began the call uses it.
	room recordRoom
}

type callEntry = handle.Entry[calleeCall]

// A host that releases a call only ends its handle. The callback may still be
// running, so the entry is left for finishCall to recycle.
var calleeCalls = handle.NewTable("call", func(e *callEntry) {
	e.Value.wakeWaiters()
	e.Unlock()
})

func beginCall(ctx context.Context, read replyReader) (*callEntry, C.PodlinkCall, error) {
	e, err := calleeCalls.Reserve()
	if err != nil {
		return nil, 0, err
	}
	e.Value.ctx, e.Value.read = ctx, read
	return e, C.PodlinkCall(e.Publish()), nil
}

// finishCall ends a call whose callback has returned, and gives its reply.
func finishCall(e *callEntry) (reply any) {
	call := &e.Value
	e.Lock()
	e.Retire()
	call.wakeWaiters()
	reply, call.reply, call.ctx = call.reply, nil, nil
	e.Unlock()
	call.room.release()
	e.Recycle()
	return reply
}

// wakeWaiters needs the lock.
func (c *calleeCall) wakeWaiters() {
	if c.ended != nil {
		close(c.ended)
		c.ended = nil
	}
}

func viewCall(h C.PodlinkCall) (context.Context, replyReader) {
	e := lockEntry(calleeCalls, h)
	defer e.Unlock()
	return e.Value.ctx, e.Value.read
}

// replyReader imports one type of response.
type replyReader func(ctx context.Context, response unsafe.Pointer) any

func responseAs[T any](response unsafe.Pointer) *T {
	in := (*T)(response)
	return sizedInput(&in, "response")
}

func readStepResult(ctx context.Context, response unsafe.Pointer) any {
	return importStepResult(responseAs[C.PodlinkStepResult](response), master.ReplyPool(ctx))
}

func readDevices(_ context.Context, response unsafe.Pointer) any {
	in := responseAs[C.PodlinkListDevicesResponse](response)
	return master.Devices{
		Local:  importDevices(in.local_devices, in.local_count, "local_devices"),
		Remote: importDevices(in.remote_devices, in.remote_count, "remote_devices"),
	}
}

func dropReply(reply any) {
	if result, hasValues := reply.(master.Result); hasValues {
		master.ReleaseAll(result.Values)
	}
}

func acceptReply(h C.PodlinkCall, reply any) {
	accepted := false
	defer func() {
		if !accepted {
			dropReply(reply)
		}
	}()
	e := lockEntry(calleeCalls, h)
	defer e.Unlock()
	call := &e.Value
	if call.reply != nil {
		check(status.Errorf(status.FailedPrecondition, "the call has been answered already"))
	}
	call.reply, accepted = reply, true
}

func whenCallEnds(h C.PodlinkCall) <-chan struct{} {
	e := lockEntry(calleeCalls, h)
	defer e.Unlock()
	call := &e.Value
	if call.ended == nil {
		call.ended = make(chan struct{})
	}
	return call.ended
}

//export goPodlinkCallReply
func goPodlinkCallReply(call C.PodlinkCall, response unsafe.Pointer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, read := viewCall(call)
		if read == nil {
			refuse("this callback has no response")
		}
		acceptReply(call, read(ctx, response))
		return nil
	})
}

//export goPodlinkCallWait
func goPodlinkCallWait(call C.PodlinkCall, timeout C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, _ := viewCall(call)
		if timeout != 0 {
			waiting, stop := callContext(timeout, 0)
			defer stop()
			select {
			case <-ctx.Done():
			case <-waiting.Done():
			case <-whenCallEnds(call):
				return status.Errorf(status.Cancelled, "the callback has returned")
			}
		}
		if ctx.Err() != nil {
			return status.FromContext(ctx)
		}
		return nil
	})
}

//export goPodlinkCallTimeLeft
func goPodlinkCallTimeLeft(call C.PodlinkCall, out *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		*output(out, "left_us") = -1
		ctx, _ := viewCall(call)
		if deadline, limited := ctx.Deadline(); limited {
			*out = C.int64_t(max(time.Until(deadline), 0).Microseconds())
		}
		return nil
	})
}

//export goPodlinkDispatcherCreate
func goPodlinkDispatcherCreate(out *C.PodlinkDispatcher, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "dispatcher")
		*out = dispatchers.add(master.NewDispatcher())
		return nil
	})
}

//export goPodlinkDispatcherRun
func goPodlinkDispatcherRun(dispatcher C.PodlinkDispatcher, timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		return dispatchers.get(dispatcher).Run(ctx)
	})
}
