package taskrunner

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func TestFCFSOutcomesInOrder(t *testing.T) {
	tests := []struct {
		name  string
		items []any
		calls int
		want  string
	}{
		{"the end repeats", []any{10, 11, 12}, 5, "10@0 11@1 12@2 end@3 end@4"},
		{"an empty source", nil, 5, "end@0 end@1 end@2 end@3 end@4"},
		{"errors take no index", []any{1, status.InvalidArgument, 2, status.Aborted}, 5, "1@0 INVALID_ARGUMENT 2@1 ABORTED end@2"},
		{"no code is special", []any{status.Cancelled, status.OutOfRange, 5}, 3, "CANCELLED OUT_OF_RANGE 5@0"},
		{"a source may resume", []any{1, nil, 2}, 3, "1@0 end@1 2@2"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			simulate(t, func(w *world) { w.expect(tt.want, w.askTimes(tt.calls, w.fcfs(w.script(tt.items...)), Request{})...) })
		})
	}
}

// readTogether runs readers side by side and returns all they read, sorted.
func readTogether(readers int, read func(reader int) []int64) []int64 {
	got := make([][]int64, readers)
	var group sync.WaitGroup
	for i := range readers {
		group.Go(func() { got[i] = read(i) })
	}
	group.Wait()
	return slices.Sorted(slices.Values(slices.Concat(got...)))
}

func TestFCFSGivesEachElementToOneReader(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.own(NewFCFS(w.count(1000), Options{PrefetchElements: 4}))
		require.Equal(w, testkit.Range[int64](0, 1000), readTogether(10, func(int) (got []int64) {
			for {
				result, err := r.GetNext(w.Context(), Request{})
				if !assert.NoError(w, err) || result.EndOfSequence {
					return got
				}
				got = append(got, consume(result.Element))
			}
		}))
	})
}

func TestFCFSLosesNothingToWithdrawnCalls(t *testing.T) {
	simulate(t, func(w *world) {
		it := w.counter(2000)
		next := it.next
		it.next = func(ctx context.Context, pull int64) (tensor.Batch, error) {
			time.Sleep(time.Millisecond)
			return next(ctx, pull)
		}
		r := w.fcfs(Pull(it, 2000))
		require.Equal(w, testkit.Range[int64](0, 2000), readTogether(6, func(reader int) (got []int64) {
			for {
				ctx, cancel := context.WithTimeout(w.Context(), time.Duration(1+reader)*time.Millisecond)
				elements, err := r.Take(ctx, Quota{}, nil)
				cancel()
				got = append(got, consumeAll(elements)...)
				if err != nil && status.CodeOf(err) != status.DeadlineExceeded {
					assert.ErrorIs(w, err, ErrEnd)
					return got
				}
			}
		}))
	})
}

func TestFCFSSkipWaitWithdrawAndCancel(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(UnknownCardinality)
		r := w.fcfs(s)
		gone, a, b := w.ask(r, Request{}), w.ask(r, Request{}), w.ask(r, Request{})
		w.expect("skip blocked", w.ask(r, Request{AllowSkip: true}), gone)
		gone.withdraw()
		require.Equal(w, 2, r.Stats().Waiting)
		require.NoError(w, s.Put(w.Context(), w.number(7), w.number(7)))
		w.expect("CANCELLED", gone)
		require.ElementsMatch(w, []any{"7@0", "7@1"}, []any{a.answer.Load(), b.answer.Load()})

		waiter := w.ask(r, Request{})
		r.Cancel()
		r.Cancel()
		w.expect("CANCELLED CANCELLED CANCELLED", waiter, w.ask(r, Request{}), w.ask(r, Request{AllowSkip: true}))
	})
}

func TestFCFSCancelHidesPrefetchedElements(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.fcfs(w.count(10))
		first := w.ask(r, Request{})
		r.Cancel()
		w.expect("0@0 CANCELLED", first, w.ask(r, Request{}))
	})
}

func TestFCFSTake(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.fcfs(w.script(0, 1, 2, 3, 4, 5, 6, status.Aborted))
		take := func(quota Quota) []int64 {
			elements, err := r.Take(w.Context(), quota, nil)
			require.NoError(w, err)
			return consumeAll(elements)
		}
		require.Equal(w, []int64{0, 1}, take(Quota{Elements: 2}))
		require.Equal(w, []int64{2, 3}, take(Quota{Bytes: 23}))
		require.Equal(w, []int64{4}, take(Quota{Bytes: 1}))
		require.Equal(w, []int64{5, 6}, take(Quota{}))
		_, err := r.Take(w.Context(), Quota{}, nil)
		require.Equal(w, status.Aborted, status.CodeOf(err))

		r = w.fcfs(Push(UnknownCardinality))
		require.Empty(w, take(Quota{NoWait: true}))
	})
}

func TestFCFSGiveBack(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(UnknownCardinality)
		r := w.fcfs(s)
		w.put(s, testkit.Range[int64](0, 5)...)
		held, err := r.Take(w.Context(), Quota{}, nil)
		require.NoError(w, err)
		waiter := w.ask(r, Request{})
		r.GiveBack(held[0])
		w.expect("0@0", waiter)

		w.put(s, 5)
		s.End()
		r.GiveBack(held[1:3]...)
		w.expect("1@1 2@2 5@5 end@6", w.askTimes(4, r, Request{})...)
		r.GiveBack(held[3])
		w.expect("3@3 end@7", w.askTimes(2, r, Request{})...)
		r.Cancel()
		r.GiveBack(held[4])
	})
}

func BenchmarkFCFSGetNext(b *testing.B) {
	r, err := NewFCFS(Pull(&funcIterator{next: func(context.Context, int64) (tensor.Batch, error) { return tensor.Batch{}, nil }}, -1), Options{})
	require.NoError(b, err)
	defer r.Close()
	for b.Loop() {
		if _, err := r.GetNext(context.Background(), Request{}); err != nil {
			b.Fatal(err)
		}
	}
}
