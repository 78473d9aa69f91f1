package master

import (
	"context"
	"maps"
	"slices"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// MaxNameBytes limits the name of a function, and those in the default executor's graphs.
const MaxNameBytes = 256

// exposure gives a function an identity, so that withdrawing it cannot remove a
// later function of the same name.
type exposure struct{ function Function }

type functionRequest struct {
	name   string
	inputs []Value
}

// Expose lets peers call a function by name, with no master and no session,
// until withdraw is called. Calls that have begun then run to their end.
func (s *Service) Expose(name string, function Function) (withdraw func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.ctx.Err() != nil:
		return nil, status.Annotate(errNodeClosed, "expose function %.300q", name)
	case name == "" || len(name) > MaxNameBytes:
		return nil, status.Errorf(status.InvalidArgument, "expose function %.300q: a name has 1 to %d bytes", name, MaxNameBytes)
	case s.functions[name] != nil:
		return nil, status.Errorf(status.AlreadyExists, "expose function %q: the node has one of that name; close that first", name)
	}
	e := &exposure{function}
	s.functions[name] = e
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.functions[name] == e {
			delete(s.functions, name)
		}
	}, nil
}

// Call runs a function that a peer exposes, at most once. It borrows the inputs,
// and its caller owns the outputs.
func Call(ctx context.Context, peer *rpc.Peer, name string, inputs []Value) ([]Value, error) {
	result, err := callPeer(ctx, peer, functionMethod, functionRequest{name, inputs}, nil)
	if err != nil {
		return nil, status.Annotate(err, "call %.300q on %q", name, peer.Address())
	}
	return result.Values, nil
}

func (s *Service) callExposed(ctx context.Context, _ time.Duration, request functionRequest) (Result, error) {
	function, err := s.exposed(request.name)
	if err != nil {
		return Result{}, err
	}
	outputs, err := function(ctx, FunctionCall{StepID: NewStepID(), Inputs: request.inputs, Outputs: AnyOutputs})
	return Settle(ctx, Result{Values: outputs}, err)
}

func (s *Service) exposed(name string) (Function, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.functions[name]; e != nil {
		return e.function, nil
	}
	const listed = 20
	names := slices.Sorted(maps.Keys(s.functions))
	return nil, status.Errorf(status.NotFound, "the node exposes no such function; it has %d: %q", len(names), names[:min(len(names), listed)])
}
