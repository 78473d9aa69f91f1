package master

import "context"

// Executor runs graphs for a Manager, which does not read them. All its methods,
// and those of what it returns, may be called from several goroutines at once.
//
// Methods without an error do clean-up, which they must carry out even if their
// context has ended.
type Executor interface {
	// Open takes a new session's graph.
	Open(ctx context.Context, request CreateSessionRequest) (Graph, error)
	// ListDevices may skip workers that no filter allows, and asks those of
	// cluster if that is not empty. The Manager applies the filters to the result.
	ListDevices(ctx context.Context, filters []string, cluster []byte) (Devices, error)
	// Reset runs once every session is closed.
	Reset(ctx context.Context, request ResetRequest) error
}

// Graph is one session's graph. Extend and Plan are called one at a time, but
// while steps run.
type Graph interface {
	// Extend adds nodes, or fails having changed nothing.
	Extend(ctx context.Context, graphDef []byte) error
	// Plan is called once for each combination of names. They come sorted and
	// without repeats, and may be kept.
	Plan(ctx context.Context, signature Signature) (Plan, error)
	// Close comes last, and ends the graph's plans too.
	Close(ctx context.Context)
}

// Plan runs the steps of one signature.
type Plan interface {
	// Run has one feed for each of the signature's, and returns one value for each fetch.
	Run(ctx context.Context, step Step) (Result, error)
	// Begin opens a partial run.
	Begin(ctx context.Context, stepID uint64) (PartialRun, error)
}

// Step is one run of a plan. Its values are borrowed.
type Step struct {
	ID      uint64
	Feeds   []Value
	Options []byte
}

// PartialRun is a step in parts. Its methods are called one at a time.
type PartialRun interface {
	// Check refuses a part with a fetch that needs a feed which has not been
	// given. It changes nothing, and the run stays open.
	Check(ctx context.Context, part Part) error
	// Run returns one value for each of the part's fetches.
	Run(ctx context.Context, part Part) (Result, error)
	// End comes last, whatever became of the run.
	End(ctx context.Context)
}

// Part is one call of a partial run. No feed or fetch comes in two parts.
type Part struct {
	Step
	// The positions in the plan's signature of the feeds, and of what is fetched.
	FeedIndexes, FetchIndexes []int
	// Last says that no feed or fetch is left, so the targets must run now.
	Last bool
}

// Function is a host's function on values: a node of the default executor's
// graphs, or one that a Service exposes. It borrows the inputs, and its caller
// owns the outputs.
type Function func(ctx context.Context, call FunctionCall) ([]Value, error)

// FunctionCall is one call of a Function.
type FunctionCall struct {
	StepID uint64
	Inputs []Value
	// Outputs is the number of values that the caller needs, or AnyOutputs.
	Outputs int
}

// AnyOutputs leaves the number of outputs to the function.
const AnyOutputs = -1
