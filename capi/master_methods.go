package main

// #include "podlink/master.h"
import "C"

import (
	"context"
	"unsafe"

	"podlink/engine/master"
)

// hostMaster is a PodlinkMasterMethods as a master.Master.
type hostMaster struct {
	*callee
	table C.PodlinkMasterMethods // without its callee
}

func importMasterMethods(in *C.PodlinkMasterMethods) *hostMaster {
	m := &hostMaster{callee: importCallee(&sizedInput(&in, "methods").callee)}
	copyCallbacks(&m.table, in, unsafe.Offsetof(in.create_session))
	return m
}

func (m *hostMaster) CreateSession(ctx context.Context, q master.CreateSessionRequest) (master.CreateSessionResponse, error) {
	read := func(_ context.Context, response unsafe.Pointer) any {
		in := responseAs[C.PodlinkCreateSessionResponse](response)
		return master.CreateSessionResponse{Session: text(in.session_handle, "session_handle"), GraphVersion: int64(in.graph_version)}
	}
	return neededReply[master.CreateSessionResponse](m.ask(ctx, m.table.create_session, read, func(room *recordRoom) unsafe.Pointer {
		return room.createRequest(q)
	}))
}

func (m *hostMaster) ExtendSession(ctx context.Context, q master.ExtendSessionRequest) (int64, error) {
	read := func(_ context.Context, response unsafe.Pointer) any {
		return int64(responseAs[C.PodlinkExtendSessionResponse](response).new_graph_version)
	}
	return neededReply[int64](m.ask(ctx, m.table.extend_session, read, func(room *recordRoom) unsafe.Pointer {
		return unsafe.Pointer(&C.PodlinkExtendSessionRequest{
			struct_size:    C.sizeof_PodlinkExtendSessionRequest,
			session_handle: room.text(q.Session), graph_def: room.view(q.GraphDef), current_graph_version: C.int64_t(q.CurrentGraphVersion),
		})
	}))
}

func (m *hostMaster) RunStep(ctx context.Context, q master.RunStepRequest) (master.Result, error) {
	return m.step(ctx, m.table.run_step, func(room *recordRoom) unsafe.Pointer {
		return unsafe.Pointer(&C.PodlinkRunStepRequest{
			struct_size:    C.sizeof_PodlinkRunStepRequest,
			session_handle: room.text(q.Session), signature: room.signature(q.Signature), values: room.share(q.Values),
			options: room.view(q.Options), partial_run_handle: room.text(q.PartialRun), request_id: C.int64_t(q.RequestID),
		})
	})
}

func (m *hostMaster) step(ctx context.Context, callback *[0]byte, describe func(*recordRoom) unsafe.Pointer) (master.Result, error) {
	result, err := replyOrZero[master.Result](m.ask(ctx, callback, readStepResult, describe))
	return master.Settle(ctx, result, err)
}

func (m *hostMaster) PartialRunSetup(ctx context.Context, q master.PrepareRequest) (string, error) {
	read := func(_ context.Context, response unsafe.Pointer) any {
		return text(responseAs[C.PodlinkPartialRunSetupResponse](response).partial_run_handle, "partial_run_handle")
	}
	return neededReply[string](m.ask(ctx, m.table.partial_run_setup, read, func(room *recordRoom) unsafe.Pointer {
		return room.prepareRequest(q)
	}))
}

func (m *hostMaster) CloseSession(ctx context.Context, session string) error {
	return m.tell(ctx, m.table.close_session, func(room *recordRoom) unsafe.Pointer { return unsafe.Pointer(room.text(session)) })
}

func (m *hostMaster) ListDevices(ctx context.Context, session string) (master.Devices, error) {
	return neededReply[master.Devices](m.ask(ctx, m.table.list_devices, readDevices, func(room *recordRoom) unsafe.Pointer {
		return unsafe.Pointer(room.text(session))
	}))
}

func (m *hostMaster) Reset(ctx context.Context, q master.ResetRequest) error {
	return m.tell(ctx, m.table.reset, func(room *recordRoom) unsafe.Pointer { return room.resetRequest(q) })
}

func (m *hostMaster) MakeCallable(ctx context.Context, q master.PrepareRequest) (int64, error) {
	read := func(_ context.Context, response unsafe.Pointer) any {
		return int64(responseAs[C.PodlinkMakeCallableResponse](response).handle)
	}
	return neededReply[int64](m.ask(ctx, m.table.make_callable, read, func(room *recordRoom) unsafe.Pointer {
		return room.prepareRequest(q)
	}))
}

func (m *hostMaster) RunCallable(ctx context.Context, q master.RunCallableRequest) (master.Result, error) {
	return m.step(ctx, m.table.run_callable, func(room *recordRoom) unsafe.Pointer {
		return unsafe.Pointer(&C.PodlinkRunCallableRequest{
			struct_size:    C.sizeof_PodlinkRunCallableRequest,
			session_handle: room.text(q.Session), handle: C.int64_t(q.Handle), values: room.share(q.Values), request_id: C.int64_t(q.RequestID),
		})
	})
}

func (m *hostMaster) ReleaseCallable(ctx context.Context, q master.Callable) error {
	return m.tell(ctx, m.table.release_callable, func(room *recordRoom) unsafe.Pointer {
		return unsafe.Pointer(&C.PodlinkReleaseCallableRequest{
			struct_size: C.sizeof_PodlinkReleaseCallableRequest, session_handle: room.text(q.Session), handle: C.int64_t(q.Handle),
		})
	})
}
