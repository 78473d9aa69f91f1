package main

/*
#include "bridge.h"
#include "podlink/master.h"

// The callbacks of master.h differ only in what their request points to.
typedef PodlinkCode (*AnyCallback)(void *, PodlinkCall, const void *, PodlinkError *);

static inline PodlinkCode callCallee(AnyCallback callback, uintptr_t context, PodlinkCall call, void *request, PodlinkError *error) {
  PodlinkCode code;
  CALL_HOST(code = callback((void *)context, call, request, error));
  return code;
}
*/
import "C"

import (
	"context"
	"sync/atomic"
	"unsafe"

	"podlink/engine/cores"
	"podlink/engine/master"
	"podlink/engine/status"
)

// callee is a PodlinkCallee. It is destroyed once it is closed and its last
// callback has returned.
type callee struct {
	context    C.uintptr_t
	destroy    *[0]byte
	dispatcher *master.Dispatcher
	// state counts the running callbacks, and has calleeClosed added by close.
	state atomic.Int64
}

const calleeClosed = 1 << 62

func importCallee(in *C.PodlinkCallee) *callee {
	c := &callee{context: hostContext(&in.context), destroy: in.destroy}
	if in.dispatcher != 0 {
		c.dispatcher = dispatchers.get(in.dispatcher)
	}
	return c
}

func (c *callee) enter() bool {
	for state := c.state.Load(); state < calleeClosed; state = c.state.Load() {
		if c.state.CompareAndSwap(state, state+1) {
			return true
		}
	}
	return false
}

func (c *callee) leave(ctx context.Context) { c.destroyAt(ctx, c.state.Add(-1)) }
func (c *callee) close(ctx context.Context) { c.destroyAt(ctx, c.state.Add(calleeClosed)) }

func (c *callee) destroyAt(ctx context.Context, state int64) {
	switch {
	case state != calleeClosed || c.destroy == nil:
	case c.mayCall(ctx):
		callWithContext(c.destroy, c.context)
	default:
		_ = c.dispatcher.Do(context.Background(), func() error { // it fails only if the host has closed the dispatcher
			callWithContext(c.destroy, c.context)
			return nil
		})
	}
}

// mayCall reports whether this thread may run the host's code, without the dispatcher.
func (c *callee) mayCall(ctx context.Context) bool {
	return c.dispatcher == nil || !master.Detached(ctx)
}

var errCalleeClosed = status.Errorf(status.Unavailable, "the master has shut down, or the function was withdrawn")

// ask runs a callback with the request that describe makes, and returns its
// reply, which is nil if it gave none.
func (c *callee) ask(ctx context.Context, callback *[0]byte, read replyReader, describe func(*recordRoom) unsafe.Pointer) (reply any, err error) {
	if !c.enter() {
		return nil, errCalleeClosed
	}
	defer c.leave(ctx)
	if callback == nil {
		return nil, status.Errorf(status.Unimplemented, "the host has no callback for this")
	}
	call, handle, err := beginCall(ctx, read)
	if err != nil {
		return nil, err
	}
	err = attempt(func() error {
		request := describe(&call.Value.room)
		if !c.mayCall(ctx) {
			return c.dispatcher.Do(ctx, func() error { return c.run(callback, handle, request) })
		}
		if master.Detached(ctx) {
			if err := cores.BorrowThread(ctx); err != nil {
				return err
			}
			defer cores.ReturnThread()
		}
		return c.run(callback, handle, request)
	})
	if reply = finishCall(call); err != nil {
		dropReply(reply)
		return nil, err
	}
	return reply, nil
}

func (c *callee) run(callback *[0]byte, call C.PodlinkCall, request unsafe.Pointer) error {
	return callHost(func(e *C.PodlinkError) C.PodlinkCode { return C.callCallee(callback, c.context, call, request, e) })
}

// tell is ask for a callback that has no response.
func (c *callee) tell(ctx context.Context, callback *[0]byte, describe func(*recordRoom) unsafe.Pointer) error {
	_, err := c.ask(ctx, callback, nil, describe)
	return err
}

// cleanUp is tell for an optional callback that runs even if ctx has ended.
func (c *callee) cleanUp(ctx context.Context, callback *[0]byte, describe func(*recordRoom) unsafe.Pointer) {
	if callback != nil {
		_ = c.tell(context.WithoutCancel(ctx), callback, describe) // master.h says that its result is ignored
	}
}

// replyOrZero is for the result of ask where the reply is optional.
func replyOrZero[R any](reply any, err error) (R, error) {
	response, _ := reply.(R)
	return response, err
}

// neededReply is for the result of ask where the reply is required.
func neededReply[R any](reply any, err error) (R, error) {
	if reply == nil && err == nil {
		err = status.Errorf(status.Internal, "the host's callback succeeded without PodlinkCallReply")
	}
	return replyOrZero[R](reply, err)
}

var dispatchers = newHandles("dispatcher", (*master.Dispatcher).Close)

func importFunction(in *C.PodlinkFunction) (name string, _ master.Function, _ *callee) {
	name = text(in.name, "a function's name")
	run, c := required(in.run, "a function's run"), importCallee(&in.callee)
	return name, func(ctx context.Context, call master.FunctionCall) ([]master.Value, error) {
		result, err := replyOrZero[master.Result](c.ask(ctx, run, readStepResult, func(room *recordRoom) unsafe.Pointer {
			if room.function == nil {
				room.function = new(C.PodlinkFunctionRequest)
			}
			*room.function = C.PodlinkFunctionRequest{
				struct_size: C.sizeof_PodlinkFunctionRequest, step_id: C.uint64_t(call.StepID),
				inputs: room.share(call.Inputs), output_count: C.int64_t(call.Outputs), for_peer: C.bool(master.ForPeer(ctx)),
			}
			return unsafe.Pointer(room.function)
		}))
		return result.Values, err
	}, c
}
