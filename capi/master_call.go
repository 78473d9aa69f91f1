package main

// #include "podlink/master.h"
import "C"

import (
	"context"
	"sync"
	"time"
	"unsafe"

	"podlink/engine/master"
	"podlink/engine/status"
)

// calleeCall is one run of a callback, as the callback sees it.
type calleeCall struct {
	ctx  context.Context
	read replyReader // nil if the callback has no response
	room recordRoom

	mu    sync.Mutex
	reply any
	over  bool
	ended chan struct{} // made by the first wait
}

var calleeCalls = newHandles("call", func(c *calleeCall) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.over = true; c.ended != nil {
		close(c.ended)
	}
	return nil
})

// replyReader imports one type of response.
type replyReader func(ctx context.Context, response unsafe.Pointer) any

func responseAs[T any](response unsafe.Pointer) *T { return sizedInput((*T)(response), "response") }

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
	if result, holdsValues := reply.(master.Result); holdsValues {
		master.ReleaseAll(result.Values)
	}
}

func (c *calleeCall) accept(reply any) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.over || c.reply != nil {
		return false
	}
	c.reply = reply
	return true
}

// finalReply follows the release of the call's handle.
func (c *calleeCall) finalReply() any {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.reply
}

func (c *calleeCall) whenEnded() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended == nil {
		if c.ended = make(chan struct{}); c.over {
			close(c.ended)
		}
	}
	return c.ended
}

//export goPodlinkCallReply
func goPodlinkCallReply(handle C.PodlinkCall, response unsafe.Pointer, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		call := calleeCalls.get(handle)
		if call.read == nil {
			refuse("this callback has no response")
		}
		if reply := call.read(call.ctx, response); !call.accept(reply) {
			dropReply(reply)
			check(status.Errorf(status.FailedPrecondition, "the call has been answered already"))
		}
		return nil
	})
}

//export goPodlinkCallWait
func goPodlinkCallWait(handle C.PodlinkCall, timeout C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		call := calleeCalls.get(handle)
		if timeout != 0 {
			waiting, stop := callContext(timeout, 0)
			defer stop()
			select {
			case <-call.ctx.Done():
			case <-waiting.Done():
			case <-call.whenEnded():
				return status.Errorf(status.Cancelled, "the callback has returned")
			}
		}
		if call.ctx.Err() != nil {
			return status.FromContext(call.ctx)
		}
		return nil
	})
}

//export goPodlinkCallTimeLeft
func goPodlinkCallTimeLeft(handle C.PodlinkCall, out *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		*output(out, "left_us") = -1
		if deadline, limited := calleeCalls.get(handle).ctx.Deadline(); limited {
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
