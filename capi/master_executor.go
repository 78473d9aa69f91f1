package main

// #include "podlink/master.h"
import "C"

import (
	"context"
	"unsafe"

	"podlink/engine/master"
	"podlink/engine/status"
)

// hostExecutor is a PodlinkExecutor as a master.Executor.
type hostExecutor struct {
	*callee
	table C.PodlinkExecutor // without its callee
}

func importExecutor(in *C.PodlinkExecutor) *hostExecutor {
	required(sizedInput(&in, "executor").open, "the executor's open")
	required(in.run, "the executor's run")
	x := &hostExecutor{callee: importCallee(&in.callee)}
	copyCallbacks(&x.table, in, unsafe.Offsetof(in.open))
	return x
}

// copyCallbacks leaves out the start of a table. The context there may not be a real
// pointer, and Go must not store it as one; see hostContext.
func copyCallbacks[T any](to, from *T, start uintptr) {
	copy(bytesOf(to)[start:], bytesOf(from)[start:])
}

func readExecutorState(_ context.Context, response unsafe.Pointer) any {
	return responseAs[C.PodlinkExecutorState](response).state
}

func (x *hostExecutor) Open(ctx context.Context, request master.CreateSessionRequest) (master.Graph, error) {
	state, err := replyOrZero[C.uintptr_t](x.ask(ctx, x.table.open, readExecutorState, func(room *recordRoom) unsafe.Pointer {
		return room.createRequest(request)
	}))
	if err != nil {
		return nil, err
	}
	return &hostGraph{executor: x, state: state}, nil
}

func (x *hostExecutor) ListDevices(ctx context.Context, filters []string, cluster []byte) (master.Devices, error) {
	if x.table.list_devices == nil {
		return master.HostDevices(), nil
	}
	return neededReply[master.Devices](x.ask(ctx, x.table.list_devices, readDevices, func(room *recordRoom) unsafe.Pointer {
		return room.createRequest(master.CreateSessionRequest{DeviceFilters: filters, Cluster: cluster})
	}))
}

func (x *hostExecutor) Reset(ctx context.Context, request master.ResetRequest) error {
	if x.table.reset == nil {
		return nil
	}
	return x.tell(ctx, x.table.reset, func(room *recordRoom) unsafe.Pointer { return room.resetRequest(request) })
}

type hostGraph struct {
	executor *hostExecutor
	state    C.uintptr_t
	// planned holds the names of each plan, so that a step need not copy them.
	planned []*recordRoom
}

func (g *hostGraph) request(graphDef C.PodlinkSpan, signature C.PodlinkSignature) unsafe.Pointer {
	return unsafe.Pointer(&C.PodlinkGraphRequest{struct_size: C.sizeof_PodlinkGraphRequest, graph: g.state, graph_def: graphDef, signature: signature})
}

func (g *hostGraph) Extend(ctx context.Context, graphDef []byte) error {
	return g.executor.tell(ctx, g.executor.table.extend, func(room *recordRoom) unsafe.Pointer {
		return g.request(room.view(graphDef), C.PodlinkSignature{})
	})
}

func (g *hostGraph) Plan(ctx context.Context, signature master.Signature) (master.Plan, error) {
	x, room := g.executor, new(recordRoom)
	p := &hostPlan{graph: g, signature: signature}
	err := attempt(func() (err error) {
		if p.exported = room.signature(signature); x.table.plan != nil {
			p.state, err = replyOrZero[C.uintptr_t](x.ask(ctx, x.table.plan, readExecutorState, func(*recordRoom) unsafe.Pointer {
				return g.request(C.PodlinkSpan{}, p.exported)
			}))
		}
		return err
	})
	if err != nil {
		room.release()
		return nil, err
	}
	g.planned = append(g.planned, room)
	return p, nil
}

func (g *hostGraph) Close(ctx context.Context) {
	g.executor.cleanUp(ctx, g.executor.table.close, func(*recordRoom) unsafe.Pointer { return g.request(C.PodlinkSpan{}, C.PodlinkSignature{}) })
	for _, room := range g.planned {
		room.release()
	}
}

type hostPlan struct {
	graph     *hostGraph
	state     C.uintptr_t
	signature master.Signature
	exported  C.PodlinkSignature
}

func (p *hostPlan) request(ctx context.Context, room *recordRoom, step master.Step, partial bool) *C.PodlinkStepRequest {
	return &C.PodlinkStepRequest{
		struct_size: C.sizeof_PodlinkStepRequest, graph: p.graph.state, plan: p.state, step_id: C.uint64_t(step.ID),
		signature: p.exported, values: room.share(step.Feeds), options: room.view(step.Options),
		partial: C.bool(partial), for_peer: C.bool(master.ForPeer(ctx)),
	}
}

func (p *hostPlan) Run(ctx context.Context, step master.Step) (master.Result, error) {
	x := p.graph.executor
	defer p.endStep(ctx, step.ID, false)
	return replyOrZero[master.Result](x.ask(ctx, x.table.run, readStepResult, func(room *recordRoom) unsafe.Pointer {
		return unsafe.Pointer(p.request(ctx, room, step, false))
	}))
}

func (p *hostPlan) endStep(ctx context.Context, id uint64, partial bool) {
	x := p.graph.executor
	x.cleanUp(ctx, x.table.end_step, func(room *recordRoom) unsafe.Pointer {
		return unsafe.Pointer(p.request(ctx, room, master.Step{ID: id}, partial))
	})
}

func (p *hostPlan) Begin(_ context.Context, stepID uint64) (master.PartialRun, error) {
	if p.graph.executor.table.check_part == nil {
		return nil, status.Errorf(status.Unimplemented, "the executor has no check_part, and so no partial runs")
	}
	return hostPartialRun{p, stepID}, nil
}

type hostPartialRun struct {
	plan   *hostPlan
	stepID uint64
}

func (r hostPartialRun) describe(ctx context.Context, part master.Part) func(*recordRoom) unsafe.Pointer {
	pick := func(names []string, indexes []int) (picked []string) {
		for _, i := range indexes {
			picked = append(picked, names[i])
		}
		return picked
	}
	whole := r.plan.signature
	names := master.Signature{Feeds: pick(whole.Feeds, part.FeedIndexes), Fetches: pick(whole.Fetches, part.FetchIndexes)}
	if part.Last {
		names.Targets = whole.Targets
	}
	return func(room *recordRoom) unsafe.Pointer {
		request := r.plan.request(ctx, room, part.Step, true)
		request.signature = room.signature(names)
		return unsafe.Pointer(request)
	}
}

func (r hostPartialRun) Check(ctx context.Context, part master.Part) error {
	x := r.plan.graph.executor
	return x.tell(ctx, x.table.check_part, r.describe(ctx, part))
}

func (r hostPartialRun) Run(ctx context.Context, part master.Part) (master.Result, error) {
	x := r.plan.graph.executor
	return replyOrZero[master.Result](x.ask(ctx, x.table.run, readStepResult, r.describe(ctx, part)))
}

func (r hostPartialRun) End(ctx context.Context) { r.plan.endStep(ctx, r.stepID, true) }
