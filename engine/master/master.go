// Package master runs steps on sessions, in this process or on another node.
//
// A Master owns sessions. Manager is podlink's own, which hands graphs to an
// Executor; package graph has the default one. A Client calls a Master: on the
// caller's goroutine if it is in this process, and otherwise through a Service,
// which also serves single functions that need no session.
//
// A call does not change its request, and retains any value of it that it needs
// later. The caller owns the values of a response.
//
// A session here is a graph session, as in TensorFlow. An rpc.Session is another thing.
package master

import (
	"context"

	"podlink/engine/tensor"
)

// Value is what is fed or fetched under one name: usually one tensor, or several
// that a binding nests.
type Value = tensor.Batch

// ReleaseAll drops a reference to each value.
func ReleaseAll(values []Value) {
	for i := range values {
		values[i].Release()
	}
}

// Master owns sessions. Its methods block, may be called from any goroutine, and
// return soon after their context ends.
type Master interface {
	CreateSession(context.Context, CreateSessionRequest) (CreateSessionResponse, error)
	// ExtendSession returns the graph's new version.
	ExtendSession(context.Context, ExtendSessionRequest) (int64, error)
	RunStep(context.Context, RunStepRequest) (Result, error)
	// PartialRunSetup opens a step that several calls of RunStep feed and fetch,
	// and returns its handle.
	PartialRunSetup(context.Context, PrepareRequest) (string, error)
	// CloseSession cancels the session's steps and waits for them.
	CloseSession(ctx context.Context, session string) error
	// ListDevices lists a session's devices, or for "" the master's.
	ListDevices(ctx context.Context, session string) (Devices, error)
	// Reset closes every session, and clears resource containers on the workers.
	Reset(context.Context, ResetRequest) error
	// MakeCallable returns a handle for RunCallable.
	MakeCallable(context.Context, PrepareRequest) (int64, error)
	RunCallable(context.Context, RunCallableRequest) (Result, error)
	ReleaseCallable(context.Context, Callable) error
}

// CreateSessionRequest describes a new session. Only the executor reads its bytes.
type CreateSessionRequest struct {
	GraphDef []byte
	Config   []byte
	// Cluster, if not empty, describes workers that the session brings.
	Cluster []byte
	// DeviceFilters, such as "/job:worker/task:1", limit the workers' devices.
	DeviceFilters []string
	Target        string
}

// CreateSessionResponse names a new session.
type CreateSessionResponse struct {
	Session      string
	GraphVersion int64
}

// ExtendSessionRequest adds nodes to the graph, if that has the given version.
type ExtendSessionRequest struct {
	Session             string
	GraphDef            []byte
	CurrentGraphVersion int64
}

// Signature names what a step is given, what it gives back and what else it runs.
type Signature struct {
	Feeds, Fetches, Targets []string
}

// RunStepRequest asks for one step, or for a part of a partial run.
type RunStepRequest struct {
	Session string
	Signature
	// Values has one value for each feed.
	Values []Value
	// Options is for the executor.
	Options    []byte
	PartialRun string
	// RequestID, unless it is 0, makes a repetition of the request fail.
	RequestID int64
}

// PrepareRequest asks for a partial run or a callable.
type PrepareRequest struct {
	Session string
	Signature
	// Options is given to the executor with each of a callable's steps.
	Options   []byte
	RequestID int64
}

// Callable names a prepared signature.
type Callable struct {
	Session string
	Handle  int64
}

// RunCallableRequest asks for one step of a callable.
type RunCallableRequest struct {
	Callable
	Values    []Value
	RequestID int64
}

// Result is what a step gives back.
type Result struct {
	// Values has one value for each fetch, in the order of the request.
	Values   []Value
	Metadata []byte
}

// ResetRequest names the containers to clear, or none for the default one, and
// the workers on which to do it.
type ResetRequest struct {
	Containers, DeviceFilters []string
}

// Device is something that nodes can run on.
type Device struct {
	// Name is like "/job:worker/replica:0/task:1/device:CPU:0".
	Name        string
	Type        string
	MemoryBytes int64
}

// Devices are those of a master and those of its workers.
type Devices struct {
	Local, Remote []Device
}
