package main

// #include "podlink/master.h"
import "C"

import (
	"context"

	"podlink/engine/master"
	"podlink/engine/master/graph"
	"podlink/engine/status"
)

// ownedMaster is a master with the host's code that it calls.
type ownedMaster struct {
	master.Master
	callees []*callee
}

var masters = newHandles("master", func(m ownedMaster) {
	master.UnregisterAll(m.Master)
	manager, managed := m.Master.(*master.Manager)
	ctx, stop := context.WithTimeout(context.Background(), master.ClosePatience)
	defer stop()
	if !managed || manager.Shutdown(ctx) == nil {
		m.closeCallees(context.Background())
		return
	}
	go func() {
		defer status.Recover(func(error) {}) // nobody is left to tell
		background := master.Detach(context.Background())
		if manager.Shutdown(background) == nil {
			m.closeCallees(background)
		}
	}()
})

func (m ownedMaster) closeCallees(ctx context.Context) {
	for _, c := range m.callees {
		c.close(ctx)
	}
}

func importAnyExecutor(in *C.PodlinkMasterOptions) (_ master.Executor, callees []*callee) {
	if in.executor != nil {
		if in.function_count > 0 {
			refuse("there are both an executor and functions, which are for the default executor")
		}
		x := importExecutor(in.executor)
		return x, []*callee{x.callee}
	}
	functions := map[string]master.Function{}
	tables := array(in.functions, in.function_count, "functions")
	for i := range tables {
		name, function, c := importFunction(&tables[i])
		if functions[name] != nil {
			refuse("two functions are named %.300q", name)
		}
		functions[name], callees = function, append(callees, c)
	}
	executor, err := graph.NewExecutor(functions)
	check(err)
	return executor, callees
}

//export goPodlinkMasterCreate
func goPodlinkMasterCreate(options *C.PodlinkMasterOptions, out *C.PodlinkMaster, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "master")
		options := optionsInput(options, "options")
		executor, callees := importAnyExecutor(options)
		*out = masters.add(ownedMaster{master.NewManager(executor, duration(options.session_gc_us)), callees})
		return nil
	})
}

//export goPodlinkMasterFromMethods
func goPodlinkMasterFromMethods(methods *C.PodlinkMasterMethods, out *C.PodlinkMaster, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "master")
		m := importMasterMethods(methods)
		*out = masters.add(ownedMaster{m, []*callee{m.callee}})
		return nil
	})
}

//export goPodlinkMasterStats
func goPodlinkMasterStats(m C.PodlinkMaster, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "json")
		var stats any = struct{}{}
		if manager, managed := masters.get(m).Master.(*master.Manager); managed {
			stats = manager.Stats()
		}
		*out = exportJSON(stats)
		return nil
	})
}

//export goPodlinkMasterClient
func goPodlinkMasterClient(m C.PodlinkMaster, out *C.PodlinkLocalMaster, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "client")
		*out = masterClients.add(master.NewClient(masters.get(m).Master, master.NoLimit))
		return nil
	})
}

//export goLocalMasterRegister
func goLocalMasterRegister(target *C.char, m C.PodlinkMaster, defaultTimeout C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return master.Register(text(target, "target"), masters.get(m).Master, duration(defaultTimeout))
	})
}

func unknownTarget(operation, target string) error {
	return status.Errorf(status.NotFound, "%s: this process has registered no master as %.300q", operation, target)
}

//export goLocalMasterUnregister
func goLocalMasterUnregister(target *C.char, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if name := text(target, "target"); !master.Unregister(name) {
			return unknownTarget("unregister master", name)
		}
		return nil
	})
}

//export goLocalMasterLookup
func goLocalMasterLookup(target *C.char, out *C.PodlinkLocalMaster, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "client")
		name := text(target, "target")
		client := master.Lookup(name)
		if client == nil {
			return unknownTarget("look up master", name)
		}
		*out = masterClients.add(client)
		return nil
	})
}

//export goPodlinkNodeServeMaster
func goPodlinkNodeServeMaster(node C.PodlinkNode, m C.PodlinkMaster, defaultTimeout C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		var served master.Master
		if m != 0 {
			served = masters.get(m).Master
		}
		return nodes.get(node).Master().Serve(served, duration(defaultTimeout))
	})
}

//export goPodlinkNodeConnectMaster
func goPodlinkNodeConnectMaster(node C.PodlinkNode, target *C.char, timeout C.int64_t, cancel C.PodlinkCancellation, out *C.PodlinkLocalMaster, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "client")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		client, err := nodes.get(node).Master().Connect(ctx, text(target, "target"))
		if err == nil {
			*out = masterClients.add(client)
		}
		return err
	})
}

var exposures = newHandles("exposure", func(withdraw func()) { withdraw() })

//export goPodlinkNodeExpose
func goPodlinkNodeExpose(node C.PodlinkNode, in *C.PodlinkFunction, out *C.PodlinkExposure, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "exposure")
		name, function, c := importFunction(required(in, "function"))
		withdraw, err := nodes.get(node).Master().Expose(name, function)
		if err == nil {
			*out = exposures.add(func() {
				withdraw()
				c.close(context.Background())
			})
		}
		return err
	})
}
