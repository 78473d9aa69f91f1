// Package graph is the default executor. Its graphs are text, with one statement
// on a line, in any order:
//
//	input x, weights               # values that steps feed
//	low, high = split(x)           # a function of the host, with named outputs
//	y = dot(low, weights)
//	save: store(y) after check     # a node without outputs, and one that it follows
//	check: validate(high)
//
// Any value can be fed or fetched, and any name can be a target. A step runs only
// the nodes that it needs, one after another, on the goroutine of its caller.
package graph

import (
	"context"
	"maps"
	"slices"
	"strings"

	"podlink/engine/master"
	"podlink/engine/status"
)

// Executor is a master.Executor for graphs of named functions.
type Executor struct{ functions map[string]master.Function }

// NewExecutor returns an executor whose graphs may call these functions.
func NewExecutor(functions map[string]master.Function) (*Executor, error) {
	for name := range functions {
		if name == "" || len(name) > master.MaxNameBytes || strings.ContainsFunc(name, outsideNames) {
			return nil, status.Errorf(status.InvalidArgument,
				"no graph could call function %.300q: a name has 1 to %d letters, digits and _ . / -", name, master.MaxNameBytes)
		}
	}
	return &Executor{maps.Clone(functions)}, nil
}

// Open implements master.Executor.
func (e *Executor) Open(ctx context.Context, request master.CreateSessionRequest) (master.Graph, error) {
	g := &graph{functions: e.functions, symbols: map[string]*symbol{}}
	if err := g.Extend(ctx, request.GraphDef); err != nil {
		return nil, err
	}
	return g, nil
}

// ListDevices implements master.Executor.
func (*Executor) ListDevices(context.Context, []string, []byte) (master.Devices, error) {
	return master.HostDevices(), nil
}

// Reset implements master.Executor. Nothing outlives a session, so there is nothing to clear.
func (*Executor) Reset(context.Context, master.ResetRequest) error { return nil }

// graph needs no lock: steps see only nodes and symbols, which never change once added.
type graph struct {
	functions map[string]master.Function
	symbols   map[string]*symbol
	bytes     int
	nodeCount int
}

// symbol is a value, or the label of a node.
type symbol struct {
	name    string
	node    *node // nil for an input of the graph
	isLabel bool
}

type node struct {
	name, functionName     string
	line                   int
	function               master.Function
	inputs, after, outputs []*symbol
	// order is above that of every node that this one needs, or 0 until it is known.
	order int
}

func (g *graph) Close(context.Context) {}

func (g *graph) Extend(ctx context.Context, text []byte) error {
	if size := g.bytes + len(text); size > MaxBytes {
		return status.Errorf(status.ResourceExhausted, "the graph has %d bytes, but the limit is %d", size, MaxBytes)
	}
	statements, err := parse(text)
	if err != nil {
		return err
	}
	x := extension{graph: g, added: map[string]*symbol{}}
	nodes, err := x.build(statements)
	switch {
	case err != nil:
		return err
	case len(g.symbols)+len(x.added) > MaxNames:
		return errTooManyNames
	case ctx.Err() != nil:
		return status.FromContext(ctx)
	}
	if err := putInOrder(nodes, g.nodeCount); err != nil {
		return err
	}
	maps.Copy(g.symbols, x.added)
	g.bytes += len(text)
	g.nodeCount += len(nodes)
	return nil
}

// extension holds new names apart from the graph until all are known to be sound.
type extension struct {
	*graph
	added map[string]*symbol
}

func (x extension) find(name string) *symbol {
	if s := x.symbols[name]; s != nil {
		return s
	}
	return x.added[name]
}

func (x extension) build(statements []statement) (_ []*node, err error) {
	nodes := make([]*node, len(statements))
	for i, s := range statements {
		if nodes[i], err = x.declare(s); err != nil {
			return nil, err
		}
	}
	for i, s := range statements {
		if n := nodes[i]; n != nil {
			if n.inputs, err = x.resolve(s.line, s.inputs, false); err != nil {
				return nil, err
			}
			if n.after, err = x.resolve(s.line, s.after, true); err != nil {
				return nil, err
			}
		}
	}
	return slices.DeleteFunc(nodes, func(n *node) bool { return n == nil }), nil
}

// declare returns no node for a list of inputs.
func (x extension) declare(s statement) (n *node, err error) {
	names := s.outputs
	if s.label != "" {
		names = []string{s.label}
	}
	if s.function != "" {
		n = &node{name: names[0], functionName: s.function, line: s.line, function: x.functions[s.function]}
		if n.function == nil {
			known := slices.Sorted(maps.Keys(x.functions))
			return nil, invalid(s.line, "there is no function %q; the master has %d: %q", s.function, len(known), known[:min(len(known), 20)])
		}
	}
	for _, name := range names {
		if x.find(name) != nil {
			return nil, invalid(s.line, "the name %q is in use", name)
		}
		x.added[name] = &symbol{name: name, node: n, isLabel: s.label != ""}
		if n != nil && s.label == "" {
			n.outputs = append(n.outputs, x.added[name])
		}
	}
	return n, nil
}

func (x extension) resolve(line int, names []string, labelsToo bool) ([]*symbol, error) {
	symbols := make([]*symbol, len(names))
	for i, name := range names {
		switch symbols[i] = x.find(name); {
		case symbols[i] == nil:
			return nil, invalid(line, `%q is unknown; define it, or declare it with "input %s"`, name, name)
		case symbols[i].isLabel && !labelsToo:
			return nil, invalid(line, `%q labels a node and has no value; to wait for it, write "after %s"`, name, name)
		}
	}
	return symbols, nil
}

// need returns the i-th symbol that the node waits for, or nil past the last.
func (n *node) need(i int) *symbol {
	switch {
	case i < len(n.inputs):
		return n.inputs[i]
	case i < len(n.inputs)+len(n.after):
		return n.after[i-len(n.inputs)]
	}
	return nil
}

// putInOrder numbers new nodes, from last+1. It keeps its own stack, since a
// chain of nodes may be very long.
func putInOrder(nodes []*node, last int) error {
	type visit struct {
		*node
		next int
	}
	var path []visit
	onPath := map[*node]bool{}
	push := func(n *node) {
		if n != nil && n.order == 0 {
			path, onPath[n] = append(path, visit{node: n}), true
		}
	}
	for _, root := range nodes {
		for push(root); len(path) > 0; {
			top := &path[len(path)-1]
			switch needed := top.need(top.next); {
			case needed == nil:
				last++
				top.order, onPath[top.node] = last, false
				path = path[:len(path)-1]
			case onPath[needed.node]:
				return invalid(top.line, "the graph has a cycle: %q needs %q, which needs %q", top.name, needed.name, top.name)
			default:
				top.next++
				push(needed.node)
			}
		}
	}
	return nil
}
