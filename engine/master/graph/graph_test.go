package graph

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/master"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// tracer's functions make values that spell out how they came about.
type tracer struct {
	calls          []string
	live, mostLive int
}

func (r *tracer) value(text string) master.Value {
	r.live++
	r.mostLive = max(r.mostLive, r.live)
	return master.Value{Structure: text, Tensors: []tensor.Tensor{{Data: memory.Wrap(nil, func() { r.live-- })}}}
}

func texts(values []master.Value) (texts []string) {
	for _, v := range values {
		texts = append(texts, v.Structure)
	}
	return texts
}

func (r *tracer) open(text string) (master.Graph, error) {
	functions := map[string]master.Function{
		"short": func(context.Context, master.FunctionCall) ([]master.Value, error) {
			return []master.Value{r.value("")}, nil
		},
	}
	for _, name := range strings.Fields("f f0 f1 f2 f3 f4 f5 f6 f7") {
		functions[name] = func(_ context.Context, call master.FunctionCall) (outputs []master.Value, _ error) {
			r.calls = append(r.calls, name)
			for i := range call.Outputs {
				outputs = append(outputs, r.value(spell(name, i, texts(call.Inputs))))
			}
			return outputs, nil
		}
	}
	executor, err := NewExecutor(functions)
	if err != nil {
		return nil, err
	}
	return executor.Open(context.Background(), master.CreateSessionRequest{GraphDef: []byte(text)})
}

func spell(function string, output int, inputs []string) string {
	return fmt.Sprintf("%s.%d(%.2000s)", function, output, strings.Join(inputs, ","))
}

// run feeds each feed its own name.
func (r *tracer) run(g master.Graph, signature master.Signature) ([]string, error) {
	p, err := g.Plan(context.Background(), signature)
	if err != nil {
		return nil, err
	}
	var step master.Step
	for _, name := range signature.Feeds {
		step.Feeds = append(step.Feeds, r.value(name))
	}
	defer master.ReleaseAll(step.Feeds)
	result, err := p.Run(context.Background(), step)
	defer master.ReleaseAll(result.Values)
	return texts(result.Values), err
}

func TestGraphsThatAreRefused(t *testing.T) {
	tests := []struct{ name, text, want string }{
		{"a node that needs itself", "x = f(x)", "cycle"},
		{"a longer cycle", "ok = f()\nx = f(z)\ny = f(x)\nz = f(ok, y)", "cycle"},
		{"a cycle of waits", "a: f() after b\nb: f() after a", "cycle"},
		{"an unknown function", "\n\nx = g()", `line 3 of the graph: there is no function "g"`},
		{"an unknown input", "x = f(y)", `"y" is unknown`},
		{"an unknown wait", "x = f() after y", `"y" is unknown`},
		{"a name defined twice", "input x\nx = f()", `"x" is in use`},
		{"an output named twice", "x, x = f()", `"x" is in use`},
		{"a label as an input", "a: f()\nx = f(a)", `write "after a"`},
		{"no function", "x = ", "a name"},
		{"no brackets", "x = f", `"(" is expected`},
		{"an open bracket", "input a\nx = f(a", `")" is expected`},
		{"a bare call", "f()", `"=" is expected`},
		{"a comma too many", "input a,", "a name"},
		{"two statements on a line", "x = f() y = f()", `the end of the line is expected at "y = f()"`},
		{"a name that is too long", "input " + strings.Repeat("x", 257), "1 to 256"},
		{"binary bytes", "\x08\x01\x12\xff", `"\b\x01\x12\xff"`},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := new(tracer).open(tt.text)
			require.ErrorContains(t, err, tt.want)
			assert.Equal(t, status.InvalidArgument, status.CodeOf(err))
		})
	}
}

func TestLimits(t *testing.T) {
	_, err := new(tracer).open(strings.Repeat(" ", MaxBytes+1))
	assert.Equal(t, status.ResourceExhausted, status.CodeOf(err))
	_, err = new(tracer).open(strings.Repeat("input "+strings.Repeat("x,", 1023)+"x\n", MaxNames/1024+1))
	assert.Equal(t, status.ResourceExhausted, status.CodeOf(err))
	_, err = NewExecutor(map[string]master.Function{"a b": nil})
	assert.ErrorContains(t, err, `"a b"`)
}

func TestSpacesCommentsAndKeywordsAsNames(t *testing.T) {
	r := new(tracer)
	g, err := r.open("# nothing\r\n\t input,after\t=f( a/b.c-1 )  after  x # why\r\n\ninput a/b.c-1\nx:f0()")
	require.NoError(t, err)
	got, err := r.run(g, master.Signature{Feeds: []string{"a/b.c-1"}, Fetches: []string{"after"}})
	require.NoError(t, err)
	assert.Equal(t, []string{"f.1(a/b.c-1)"}, got)
	assert.Equal(t, []string{"f0", "f"}, r.calls)
}

func TestAFunctionWithTooFewOutputs(t *testing.T) {
	r := new(tracer)
	g, err := r.open("a = f()\nx, y = short(a)")
	require.NoError(t, err)
	_, err = r.run(g, master.Signature{Fetches: []string{"x"}})
	assert.ErrorContains(t, err, "names 2 outputs, but the function returned 1")
	assert.Zero(t, r.live)
}

func TestALongChainHoldsTwoValuesAtATime(t *testing.T) {
	const length = 20_000
	var text strings.Builder
	for i := length; i > 0; i-- {
		fmt.Fprintf(&text, "x%d = short(x%d)\n", i, i-1)
	}
	r := new(tracer)
	g, err := r.open(text.String() + "x0 = f()")
	require.NoError(t, err)
	_, err = r.run(g, master.Signature{Fetches: []string{fmt.Sprint("x", length)}})
	require.NoError(t, err)
	assert.Equal(t, 2, r.mostLive)
}

// model is a random graph, evaluated by plain recursion. Node i runs function fi.
type model struct {
	values   []string
	producer map[string]int
	output   map[string]int
	inputs   [][]string
	after    [][]string
	lines    []string

	fed []string
	ran map[string]bool
}

func drawModel(t *rapid.T) *model {
	m := &model{values: []string{"a", "b"}, producer: map[string]int{}, output: map[string]int{}, lines: []string{"input a, b"}, ran: map[string]bool{}}
	for i := range rapid.IntRange(1, 8).Draw(t, "nodes") {
		earlier := rapid.SliceOfN(rapid.SampledFrom(slices.Clone(m.values)), 0, 3)
		m.inputs, m.after = append(m.inputs, earlier.Draw(t, "inputs")), append(m.after, earlier.Draw(t, "after"))
		first := len(m.values)
		for j := range rapid.IntRange(1, 3).Draw(t, "outputs") {
			name := fmt.Sprintf("n%d.%d", i, j)
			m.values, m.producer[name], m.output[name] = append(m.values, name), i, j
		}
		line := fmt.Sprintf("%s = f%d(%s)", strings.Join(m.values[first:], ","), i, strings.Join(m.inputs[i], ","))
		if len(m.after[i]) > 0 {
			line += " after " + strings.Join(m.after[i], ",")
		}
		m.lines = append(m.lines, line)
	}
	return m
}

// evaluate reports false if a feed is missing.
func (m *model) evaluate(names []string) (values []string, ok bool) {
	for _, name := range names {
		node, isOutput := m.producer[name]
		if slices.Contains(m.fed, name) {
			values = append(values, name)
			continue
		}
		if !isOutput {
			return nil, false
		}
		inputs, inputsOK := m.evaluate(m.inputs[node])
		if _, afterOK := m.evaluate(m.after[node]); !inputsOK || !afterOK {
			return nil, false
		}
		function := fmt.Sprint("f", node)
		m.ran[function] = true
		values = append(values, spell(function, m.output[name], inputs))
	}
	return values, true
}

func TestStepsAndPartialRunsAgreeWithPlainRecursion(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m, r := drawModel(t), new(tracer)
		g, err := r.open(strings.Join(rapid.Permutation(m.lines).Draw(t, "lines"), "\n"))
		require.NoError(t, err)
		some := rapid.SliceOfNDistinct(rapid.SampledFrom(m.values), 0, 3, rapid.ID)
		m.fed = slices.Compact(slices.Sorted(slices.Values(append(some.Draw(t, "feeds"), "a"))))
		signature := master.Signature{Feeds: m.fed, Fetches: some.Draw(t, "fetches"), Targets: some.Draw(t, "targets")}
		want, fetchesOK := m.evaluate(signature.Fetches)
		_, targetsOK := m.evaluate(signature.Targets)
		got, err := r.run(g, signature)
		if !fetchesOK || !targetsOK {
			require.ErrorContains(t, err, "is not fed")
			require.Empty(t, r.calls)
			return
		}
		requireSame := func(got []string) {
			require.Equal(t, want, got)
			require.Len(t, r.calls, len(m.ran), "each needed node runs once, and no other")
			require.Subset(t, m.ran, r.calls)
			require.Zero(t, r.live)
		}
		require.NoError(t, err)
		requireSame(got)
		r.calls = nil
		requireSame(r.runInParts(t, g, signature))
	})
}

// runInParts gives one feed at a time, and fetches all that it then may.
func (r *tracer) runInParts(t *rapid.T, g master.Graph, signature master.Signature) []string {
	ctx := context.Background()
	p, err := g.Plan(ctx, signature)
	require.NoError(t, err)
	run, err := p.Begin(ctx, 1)
	require.NoError(t, err)
	defer run.End(ctx)
	got := slices.Clone(signature.Fetches)
	fetched := make([]bool, len(got))
	for i, name := range signature.Feeds {
		part := master.Part{Step: master.Step{Feeds: []master.Value{r.value(name)}}, FeedIndexes: []int{i}}
		for j := range got {
			trial := part
			if trial.FetchIndexes = []int{j}; !fetched[j] && run.Check(ctx, trial) == nil {
				part.FetchIndexes, fetched[j] = append(part.FetchIndexes, j), true
			}
		}
		part.Last = i == len(signature.Feeds)-1
		result, err := run.Run(ctx, part)
		require.NoError(t, err)
		for k, j := range part.FetchIndexes {
			got[j] = result.Values[k].Structure
		}
		master.ReleaseAll(append(result.Values, part.Feeds...))
	}
	return append([]string(nil), got...)
}

func FuzzGraph(f *testing.F) {
	f.Add("input a, b\nx, y = f(a, b)\nz: f0(x) after y # why", "w = f(x) after z")
	f.Add("x = f(y)\ny = f(x)", "")
	f.Add("x = f()", "y = short()\nx = f()")
	f.Fuzz(func(t *testing.T, text, extension string) {
		r := new(tracer)
		opened, err := r.open(text)
		if err != nil {
			return
		}
		g := opened.(*graph)
		if before := len(g.symbols); g.Extend(context.Background(), []byte(extension)) != nil {
			require.Len(t, g.symbols, before)
		}
		var everything master.Signature
		for name, s := range g.symbols {
			if s.node == nil {
				everything.Feeds = append(everything.Feeds, name)
			} else {
				everything.Targets = append(everything.Targets, name)
			}
		}
		if _, err := r.run(g, everything); err != nil {
			require.ErrorContains(t, err, `function "short"`)
		}
		require.Zero(t, r.live)
	})
}
