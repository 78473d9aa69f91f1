package main

/*
#include "bridge.h"
#include "podlink/master.h"

static inline bool askInterrupted(bool (*interrupted)(void *), uintptr_t context) {
  bool answer;
  CALL_HOST(answer = interrupted((void *)context));
  return answer;
}
*/
import "C"

import (
	"context"
	"time"

	"podlink/engine/master"
	"podlink/engine/memory"
)

var masterClients = newHandles("local master", (*master.Client).Close)

// masterCall unpacks the first two arguments of a LocalMaster function.
func masterCall(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions) (_ *master.Client, ctx context.Context, limit time.Duration) {
	ctx = context.Background()
	if options != nil {
		limit = duration(sizedInput(&options, "options").timeout_us)
		if options.cancellation != 0 {
			ctx = cancellations.get(options.cancellation).ctx
		}
		if ask, host := options.interrupted, hostContext(&options.context); ask != nil {
			ctx = master.WithInterrupt(ctx, func() bool { return bool(C.askInterrupted(ask, host)) })
		}
	}
	return masterClients.get(client), ctx, limit
}

// importFeeds does not refuse a bad client, because lent tensors must be taken in
// first: they are to be released even if the call fails.
func importFeeds(client C.PodlinkLocalMaster, values *C.PodlinkBatchList) []master.Value {
	if values.count == 0 {
		return nil
	}
	if c, ok := masterClients.find(client); ok {
		return importBatchList(values, c.Pool())
	}
	return importBatchList(values, nil)
}

func exportStepResult(out *C.PodlinkStepResult, result master.Result) {
	var room recordRoom
	out.values, out.metadata = room.take(result.Values), room.copyOf(result.Metadata)
	out.owner = room.giveAway()
}

//export goLocalMasterCreateSession
func goLocalMasterCreateSession(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkCreateSessionRequest, out *C.PodlinkCreateSessionResponse, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "response")()
		sizedInput(&in, "request")
		c, ctx, limit := masterCall(client, options)
		response, err := c.CreateSession(ctx, limit, master.CreateSessionRequest{
			GraphDef: viewSpan(in.graph_def, "graph_def"), Config: viewSpan(in.config, "config"), Cluster: viewSpan(in.cluster, "cluster"),
			DeviceFilters: importNames(in.device_filters, "device_filters"), Target: C.GoString(in.target),
		})
		if err == nil {
			handle := exportText(response.Session)
			out.session_handle, out.owner, out.graph_version = handle.data, handle.owner, C.int64_t(response.GraphVersion)
		}
		return err
	})
}

//export goLocalMasterExtendSession
func goLocalMasterExtendSession(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkExtendSessionRequest, out *C.PodlinkExtendSessionResponse, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "response")()
		sizedInput(&in, "request")
		c, ctx, limit := masterCall(client, options)
		version, err := c.ExtendSession(ctx, limit, master.ExtendSessionRequest{
			Session: text(in.session_handle, "session_handle"), GraphDef: viewSpan(in.graph_def, "graph_def"),
			CurrentGraphVersion: int64(in.current_graph_version),
		})
		out.new_graph_version = C.int64_t(version)
		return err
	})
}

//export goLocalMasterRunStep
func goLocalMasterRunStep(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkRunStepRequest, out *C.PodlinkStepResult, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		values := importFeeds(client, &sizedInput(&in, "request").values)
		defer master.ReleaseAll(values)
		defer sizedOutput(&out, "response")()
		c, ctx, limit := masterCall(client, options)
		result, err := c.RunStep(ctx, limit, master.RunStepRequest{
			Session: viewText(in.session_handle, "session_handle"), Signature: viewSignature(&in.signature), Values: values,
			Options: viewSpan(in.options, "options"), PartialRun: C.GoString(in.partial_run_handle), RequestID: int64(in.request_id),
		})
		exportStepResult(out, result)
		return err
	})
}

//export goLocalMasterPartialRunSetup
func goLocalMasterPartialRunSetup(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkPrepareRequest, out *C.PodlinkPartialRunSetupResponse, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "response")()
		c, ctx, limit := masterCall(client, options)
		run, err := c.PartialRunSetup(ctx, limit, importPrepareRequest(in))
		if err == nil {
			handle := exportText(run)
			out.partial_run_handle, out.owner = handle.data, handle.owner
		}
		return err
	})
}

//export goLocalMasterCloseSession
func goLocalMasterCloseSession(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, session *C.char, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		c, ctx, limit := masterCall(client, options)
		return c.CloseSession(ctx, limit, text(session, "session_handle"))
	})
}

//export goLocalMasterListDevices
func goLocalMasterListDevices(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, session *C.char, out *C.PodlinkListDevicesResponse, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "response")()
		c, ctx, limit := masterCall(client, options)
		devices, err := c.ListDevices(ctx, limit, C.GoString(session))
		if err == nil {
			var room recordRoom
			out.local_devices, out.local_count = room.devices(devices.Local)
			out.remote_devices, out.remote_count = room.devices(devices.Remote)
			out.owner = room.giveAway()
		}
		return err
	})
}

//export goLocalMasterReset
func goLocalMasterReset(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkResetRequest, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		sizedInput(&in, "request")
		c, ctx, limit := masterCall(client, options)
		return c.Reset(ctx, limit, master.ResetRequest{
			Containers: importNames(in.containers, "containers"), DeviceFilters: importNames(in.device_filters, "device_filters"),
		})
	})
}

//export goLocalMasterMakeCallable
func goLocalMasterMakeCallable(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkPrepareRequest, out *C.PodlinkMakeCallableResponse, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "response")()
		c, ctx, limit := masterCall(client, options)
		handle, err := c.MakeCallable(ctx, limit, importPrepareRequest(in))
		out.handle = C.int64_t(handle)
		return err
	})
}

//export goLocalMasterRunCallable
func goLocalMasterRunCallable(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkRunCallableRequest, out *C.PodlinkStepResult, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		values := importFeeds(client, &sizedInput(&in, "request").values)
		defer master.ReleaseAll(values)
		defer sizedOutput(&out, "response")()
		c, ctx, limit := masterCall(client, options)
		result, err := c.RunCallable(ctx, limit, master.RunCallableRequest{
			Callable: master.Callable{Session: viewText(in.session_handle, "session_handle"), Handle: int64(in.handle)},
			Values:   values, RequestID: int64(in.request_id),
		})
		exportStepResult(out, result)
		return err
	})
}

//export goLocalMasterReleaseCallable
func goLocalMasterReleaseCallable(client C.PodlinkLocalMaster, options *C.PodlinkCallOptions, in *C.PodlinkReleaseCallableRequest, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		sizedInput(&in, "request")
		c, ctx, limit := masterCall(client, options)
		return c.ReleaseCallable(ctx, limit, master.Callable{Session: text(in.session_handle, "session_handle"), Handle: int64(in.handle)})
	})
}

//export goPodlinkLocalMasterIsLocal
func goPodlinkLocalMasterIsLocal(client C.PodlinkLocalMaster, out *C.bool, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		*output(out, "local") = C.bool(masterClients.get(client).Local())
		return nil
	})
}

//export goPodlinkPeerCall
func goPodlinkPeerCall(peer C.PodlinkPeer, name *C.char, in *C.PodlinkBatchList, timeout C.int64_t, cancel C.PodlinkCancellation, out *C.PodlinkBatchList, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		var pool *memory.Pool
		if p, ok := peers.find(peer); ok {
			pool = master.PoolFor(p)
		}
		inputs := importBatchList(in, pool)
		defer master.ReleaseAll(inputs)
		output(out, "outputs")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		outputs, err := master.Call(ctx, peers.get(peer), text(name, "name"), inputs)
		*out = exportBatchList(outputs)
		return err
	})
}
