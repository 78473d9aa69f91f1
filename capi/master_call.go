package main

// #include "podlink/master.h"
import "C"

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"podlink/engine/master"
	"podlink/engine/status"
)

// calleeCall is one run of a callback, as the callback sees it. Like an owner, it
// keeps its slot in the table, and each use is a new generation of its handle.
type calleeCall struct {
	handle C.PodlinkCall // the latest
	ctx    context.Context
	read   replyReader // nil if the callback has no response
	room   recordRoom

	// live is the handle while the callback runs. Setting it publishes the fields above.
	live  atomic.Uint64
	mu    sync.Mutex
	reply any
	ended chan struct{} // made by the first wait
}

var (
	calleeCalls = newHandles[*calleeCall]("call", nil)
	// spareCalls never has more than once ran together. Its last needs no lock.
	spareCalls struct {
		last atomic.Pointer[calleeCall]
		sync.Mutex
		others []*calleeCall
	}
)

func init() {
	kinds[calleeCalls.kind].release = func(handle C.PodlinkHandle) error {
		call := lockCall(handle)
		defer call.mu.Unlock()
		call.end()
		return nil
	}
}

func beginCall(ctx context.Context, read replyReader) *calleeCall {
	call := spareCalls.last.Swap(nil)
	if call == nil {
		call = anotherCall()
	}
	call.handle, call.ctx, call.read = nextGeneration(call.handle), ctx, read
	call.live.Store(uint64(call.handle))
	return call
}

func anotherCall() *calleeCall {
	spareCalls.Lock()
	defer spareCalls.Unlock()
	if last := len(spareCalls.others) - 1; last >= 0 {
		call := spareCalls.others[last]
		spareCalls.others = spareCalls.others[:last]
		return call
	}
	call := new(calleeCall)
	call.handle = calleeCalls.add(call)
	return call
}

// lockCall returns a running call with its lock held, or refuses.
func lockCall(handle C.PodlinkCall) *calleeCall {
	if slot := calleeCalls.slot(handle); handle != 0 && slot != nil && slot.Load() != nil {
		call := slot.Load().value
		call.mu.Lock()
		if call.live.Load() == uint64(handle) {
			return call
		}
		call.mu.Unlock()
	}
	calleeCalls.refuse(handle)
	return nil
}

func viewCall(handle C.PodlinkCall) (context.Context, replyReader) {
	call := lockCall(handle)
	defer call.mu.Unlock()
	return call.ctx, call.read
}

// end needs the lock.
func (c *calleeCall) end() {
	c.live.Store(0)
	if c.ended != nil {
		close(c.ended)
		c.ended = nil
	}
}

// finish gives the call up for another use.
func (c *calleeCall) finish() (reply any) {
	c.mu.Lock()
	c.end()
	reply, c.reply, c.ctx = c.reply, nil, nil
	c.mu.Unlock()
	c.room.release()
	if !spareCalls.last.CompareAndSwap(nil, c) {
		spareCalls.Lock()
		defer spareCalls.Unlock()
		spareCalls.others = append(spareCalls.others, c)
	}
	return reply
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
	if result, holdsValues := reply.(master.Result); holdsValues {
		master.ReleaseAll(result.Values)
	}
}

func acceptReply(handle C.PodlinkCall, reply any) {
	accepted := false
	defer func() {
		if !accepted {
			dropReply(reply)
		}
	}()
	call := lockCall(handle)
	defer call.mu.Unlock()
	if call.reply != nil {
		check(status.Errorf(status.FailedPrecondition, "the call has been answered already"))
	}
	call.reply, accepted = reply, true
}

func whenCallEnds(handle C.PodlinkCall) <-chan struct{} {
	call := lockCall(handle)
	defer call.mu.Unlock()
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
