package taskrunner

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// world is a test on a fake clock that fails if it leaves an element unreleased.
type world struct {
	*testing.T
	live atomic.Int64
}

func simulate(t *testing.T, test func(w *world)) {
	t.Helper()
	fakeclock.Run(t, func(t *testing.T) {
		w := &world{T: t}
		t.Cleanup(func() {
			synctest.Wait()
			assert.Zero(t, w.live.Load(), "elements never released")
		})
		test(w)
	})
}

// sized returns an element that holds n, and -1 once it is released.
func (w *world) sized(n int64, bytes int) tensor.Batch {
	w.live.Add(1)
	data := make([]byte, bytes)
	binary.NativeEndian.PutUint64(data, uint64(n))
	return tensor.Batch{Tensors: []tensor.Tensor{{DType: tensor.Uint8, Shape: []int64{int64(bytes)}, Data: memory.Wrap(data, func() {
		binary.NativeEndian.PutUint64(data, ^uint64(0))
		w.live.Add(-1)
	})}}}
}

func (w *world) number(n int64) tensor.Batch { return w.sized(n, 8) }

func (w *world) put(s *Source, numbers ...int64) {
	for _, n := range numbers {
		require.NoError(w, s.Put(w.Context(), w.number(n)))
	}
	synctest.Wait()
}

// consume releases an element and returns its number.
func consume(e Element) int64 {
	defer e.Release()
	return int64(binary.NativeEndian.Uint64(e.Tensors[0].Data.Bytes()))
}

func consumeAll(elements []Element) (numbers []int64) {
	for _, e := range elements {
		numbers = append(numbers, consume(e))
	}
	return numbers
}

type funcIterator struct {
	next          func(ctx context.Context, pull int64) (tensor.Batch, error)
	pulls, closes atomic.Int64
}

func (it *funcIterator) Next(ctx context.Context) (tensor.Batch, error) {
	return it.next(ctx, it.pulls.Add(1)-1)
}

func (it *funcIterator) Close() { it.closes.Add(1) }

// counter yields 0 to n-1 and then ends, or counts for ever if n is negative.
func (w *world) counter(n int64) *funcIterator {
	return &funcIterator{next: func(_ context.Context, pull int64) (tensor.Batch, error) {
		if n >= 0 && pull >= n {
			return tensor.Batch{}, ErrEnd
		}
		return w.number(pull), nil
	}}
}

func (w *world) count(n int64) *Source { return Pull(w.counter(n), n) }

// script yields a number for each int, a failure for each code, and then ends.
func (w *world) script(items ...any) *Source {
	return Pull(&funcIterator{next: func(_ context.Context, pull int64) (tensor.Batch, error) {
		if pull >= int64(len(items)) || items[pull] == nil {
			return tensor.Batch{}, ErrEnd
		}
		if code, failed := items[pull].(status.Code); failed {
			return tensor.Batch{}, status.Errorf(code, "scripted")
		}
		return w.number(int64(items[pull].(int))), nil
	}}, UnknownCardinality)
}

func (w *world) own(r Runner, err error) Runner {
	require.NoError(w, err)
	w.Cleanup(r.Close)
	synctest.Wait()
	return r
}

func (w *world) fcfs(s *Source) *FCFS { return w.own(NewFCFS(s, Options{})).(*FCFS) }

func (w *world) caching(s *Source, budget int64) *Caching {
	return w.own(NewCaching(s, budget, Options{})).(*Caching)
}

func (w *world) roundRobin(s *Source, consumers int64) *RoundRobin {
	return w.own(NewRoundRobin(s, consumers, Options{})).(*RoundRobin)
}

// describe gives "number@index", "end@index", "skip" or the error's code.
func describe(result Result, err error) string {
	switch {
	case err != nil:
		return status.CodeOf(err).String()
	case result.Skip && result.Index == 0 && result.Tensors == nil && !result.EndOfSequence:
		return "skip"
	case result.EndOfSequence:
		return fmt.Sprintf("end@%d", result.Index)
	default:
		return fmt.Sprintf("%d@%d", consume(result.Element), result.Index)
	}
}

// asked is a call that may still be blocked.
type asked struct {
	answer   atomic.Value
	withdraw context.CancelFunc
}

const blocked = "blocked"

// ask starts a call and lets everything go idle, without moving the clock.
func (w *world) ask(r Runner, request Request) *asked {
	ctx, cancel := context.WithCancel(w.Context())
	a := &asked{withdraw: func() { cancel(); synctest.Wait() }}
	a.answer.Store(blocked)
	go func() { a.answer.Store(describe(r.GetNext(ctx, request))) }()
	synctest.Wait()
	return a
}

// expect compares the answers so far, separated by spaces.
func (w *world) expect(want string, calls ...*asked) {
	w.Helper()
	synctest.Wait()
	var got []any
	for _, a := range calls {
		got = append(got, a.answer.Load())
	}
	require.Equal(w, "["+want+"]", fmt.Sprint(got))
}

func (w *world) askTimes(n int, r Runner, request Request) (calls []*asked) {
	for range n {
		calls = append(calls, w.ask(r, request))
	}
	return calls
}
