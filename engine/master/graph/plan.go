package graph

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"podlink/engine/master"
	"podlink/engine/status"
)

// plan is the part of a graph that one signature needs. A step keeps its values
// in numbered slots, of which the feeds take the first.
type plan struct {
	feeds      []string
	operations []operation // each after those that it needs
	fetches    []int
	// producers has the operation that fills each slot, or fed.
	producers []int
}

const (
	fed    = -1
	noSlot = -1
)

type operation struct {
	*node
	inputSlots  []int
	outputSlots []int // noSlot for an output that nothing uses
	// What must come first besides the inputs.
	afterFeeds, afterOperations []int
	// spentSlots are not needed once the operation has run.
	spentSlots []int
}

func (g *graph) Plan(_ context.Context, signature master.Signature) (master.Plan, error) {
	feeds, err := g.lookUp("feed", signature.Feeds)
	if err != nil {
		return nil, err
	}
	fetches, err := g.lookUp("fetch", signature.Fetches)
	if err != nil {
		return nil, err
	}
	targets, err := g.lookUp("target", signature.Targets)
	if err != nil {
		return nil, err
	}
	b := builder{plan: &plan{feeds: signature.Feeds}, slots: map[*symbol]int{}, nodes: map[*node]int{}}
	for _, feed := range feeds {
		b.addSlot(feed, fed)
	}
	if err := b.prune(fetches, targets); err != nil {
		return nil, err
	}
	b.assignSlots(fetches)
	return b.plan, nil
}

func (g *graph) lookUp(kind string, names []string) ([]*symbol, error) {
	symbols := make([]*symbol, len(names))
	for i, name := range names {
		switch symbols[i] = g.symbols[name]; {
		case symbols[i] == nil:
			return nil, status.Errorf(status.NotFound, "%s %.300q is not in the graph", kind, name)
		case symbols[i].isLabel && kind != "target":
			return nil, status.Errorf(status.InvalidArgument, "%s %q labels a node and has no value; it can only be a target", kind, name)
		}
	}
	return symbols, nil
}

type builder struct {
	*plan
	slots map[*symbol]int
	nodes map[*node]int // the needed nodes; prune maps each to the index of its operation
}

func (b *builder) addSlot(s *symbol, producer int) {
	b.slots[s] = len(b.producers)
	b.producers = append(b.producers, producer)
}

func (b *builder) isFed(s *symbol) bool {
	slot, known := b.slots[s]
	return known && b.producers[slot] == fed
}

// prune finds the nodes that are needed. A value that is fed needs none.
func (b *builder) prune(fetches, targets []*symbol) error {
	for wanted := slices.Concat(fetches, targets); len(wanted) > 0; {
		s := wanted[len(wanted)-1]
		wanted = wanted[:len(wanted)-1]
		switch _, seen := b.nodes[s.node]; {
		case seen || b.isFed(s):
		case s.node == nil:
			return status.Errorf(status.InvalidArgument, "input %q is needed, but is not fed", s.name)
		default:
			b.nodes[s.node] = 0
			wanted = append(append(wanted, s.node.inputs...), s.node.after...)
		}
	}
	for i, n := range slices.SortedFunc(maps.Keys(b.nodes), func(a, b *node) int { return cmp.Compare(a.order, b.order) }) {
		b.nodes[n] = i
		b.operations = append(b.operations, operation{node: n})
	}
	return nil
}

func (b *builder) slotsOf(symbols []*symbol) []int {
	slots := make([]int, len(symbols))
	for i, s := range symbols {
		if _, known := b.slots[s]; !known {
			b.addSlot(s, b.nodes[s.node])
		}
		slots[i] = b.slots[s]
	}
	return slots
}

// assignSlots goes backwards, so that it meets the last use of each value first, and
// every use before the node that makes the value.
func (b *builder) assignSlots(fetches []*symbol) {
	b.fetches = b.slotsOf(fetches)
	for i := len(b.operations) - 1; i >= 0; i-- {
		op := &b.operations[i]
		for _, s := range op.outputs {
			slot, used := b.slots[s]
			if !used || b.isFed(s) {
				slot = noSlot
			}
			op.outputSlots = append(op.outputSlots, slot)
		}
		firstNew := len(b.producers)
		op.inputSlots = b.slotsOf(op.inputs)
		for slot := firstNew; slot < len(b.producers); slot++ {
			op.spentSlots = append(op.spentSlots, slot)
		}
		for _, s := range op.after {
			if b.isFed(s) {
				op.afterFeeds = append(op.afterFeeds, b.slots[s])
			} else {
				op.afterOperations = append(op.afterOperations, b.nodes[s.node])
			}
		}
	}
}

func (p *plan) Run(ctx context.Context, step master.Step) (master.Result, error) {
	var few [4]master.Value
	slots := slices.Grow(few[:0], len(p.producers))[:len(p.producers)]
	defer master.ReleaseAll(slots[copy(slots, step.Feeds):]) // the feeds are only borrowed
	for i := range p.operations {
		op := &p.operations[i]
		if err := op.run(ctx, step.ID, slots); err != nil {
			return master.Result{}, err
		}
		for _, slot := range op.spentSlots {
			slots[slot].Release()
			slots[slot] = master.Value{}
		}
	}
	return fetch(slots, p.fetches), nil
}

func fetch(slots []master.Value, wanted []int) master.Result {
	values := make([]master.Value, len(wanted))
	for i, slot := range wanted {
		values[i] = slots[slot].Retain()
	}
	return master.Result{Values: values}
}

func (op *operation) run(ctx context.Context, stepID uint64, slots []master.Value) error {
	if ctx.Err() != nil {
		return status.FromContext(ctx)
	}
	call := master.FunctionCall{StepID: stepID, Inputs: make([]master.Value, len(op.inputSlots)), Outputs: len(op.outputs)}
	for i, slot := range op.inputSlots {
		call.Inputs[i] = slots[slot]
	}
	outputs, err := op.function(ctx, call)
	if err == nil && len(outputs) != call.Outputs {
		master.ReleaseAll(outputs)
		err = status.Errorf(status.InvalidArgument, "the graph names %d outputs, but the function returned %d", call.Outputs, len(outputs))
	}
	if err != nil {
		return status.Annotate(err, "node %q, function %q", op.name, op.functionName)
	}
	for i, slot := range op.outputSlots {
		if slot == noSlot {
			outputs[i].Release()
		} else {
			slots[slot] = outputs[i]
		}
	}
	return nil
}
