package taskrunner

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
)

func at(consumer, round int64) Request { return Request{ConsumerIndex: consumer, RoundIndex: round} }

func skippable(consumer, round int64) Request {
	return Request{ConsumerIndex: consumer, RoundIndex: round, AllowSkip: true}
}

func afterSkip(consumer, round int64) Request {
	return Request{ConsumerIndex: consumer, RoundIndex: round, SkippedPreviousRound: true}
}

func (w *world) askAll(r Runner, requests ...Request) (calls []*asked) {
	for _, request := range requests {
		calls = append(calls, w.ask(r, request))
	}
	return calls
}

func TestRoundRobinDealsInOrder(t *testing.T) {
	for _, size := range [][2]int64{{1000, 5}, {1003, 5}, {1000, 20}, {4, 20}, {0, 20}, {20, 300}} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			simulate(t, func(w *world) {
				rounds, n := size[0], size[1]
				r := w.roundRobin(w.count(-1), n)
				readTogether(int(n), func(consumer int) []int64 {
					for round := range rounds {
						i := round*n + int64(consumer)
						assert.Equal(w, fmt.Sprintf("%d@%d", i, i), describe(r.GetNext(w.Context(), at(int64(consumer), round))))
					}
					return nil
				})
				require.Empty(w, r.pending, "past rounds take no memory")
			})
		})
	}
}

func TestRoundRobinRequests(t *testing.T) {
	const refused, last = "FAILED_PRECONDITION", math.MaxInt64
	tests := []struct {
		name      string
		consumers int64
		requests  []Request
		want      string
	}{
		{"bad indices change nothing", 1, []Request{at(-1, 0), at(1, 0), at(0, -1), at(0, 0)}, refused + " " + refused + " " + refused + " 0@0"},
		{"a retry gets the same", 2, []Request{at(0, 4), at(1, 4), at(1, 4), at(0, 3)}, "0@0 1@1 1@1 " + refused},
		{"duplicates count once", 2, []Request{at(0, 0), at(0, 0)}, "blocked blocked"},
		{"duplicates get the same", 2, []Request{at(0, 0), at(0, 0), at(1, 0)}, "0@0 0@0 1@1"},
		{"an overtaken round is refused", 2, []Request{at(0, 1), at(0, 5), at(1, 5)}, refused + " 0@0 1@1"},
		{"a gap of two waits", 2, []Request{at(0, 0), at(1, 2)}, "blocked blocked"},
		{"a later gap waits", 2, []Request{at(0, 0), at(1, 0), at(0, 1), at(1, 2)}, "0@0 1@1 blocked blocked"},
		{"a partial round", 5, []Request{at(0, 12), at(1, 11), at(2, 11), at(3, 12), at(4, 12), at(3, 11), at(1, 12), at(2, 12)}, "5@5 1@1 2@2 8@8 9@9 3@3 6@6 7@7"},
		{"a partial round counts consumers", 3, []Request{at(0, 0), at(0, 1), at(1, 1)}, "blocked blocked blocked"},
		{"the lowest ahead says skipped", 3, []Request{at(2, 1), afterSkip(1, 1), at(0, 0), at(0, 1)}, "2@2 1@1 skip 0@0"},
		{"the lowest ahead says not skipped", 3, []Request{afterSkip(2, 1), at(1, 1), afterSkip(0, 0)}, "blocked blocked 0@0"},
		{"the last round number", 2, []Request{at(0, last), at(1, last-1), at(1, last)}, "2@2 1@1 3@3"},
		{"rounds asked ahead start in order", 2, []Request{at(0, 0), at(0, 1), at(0, 2), at(1, 0), at(1, 1), at(1, 2)}, "0@0 2@2 4@4 1@1 3@3 5@5"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			simulate(t, func(w *world) {
				calls := w.askAll(w.roundRobin(w.count(-1), tt.consumers), tt.requests...)
				time.Sleep(time.Hour)
				w.expect(tt.want, calls...)
			})
		})
	}
}

func TestRoundRobinSkip(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(InfiniteCardinality)
		r := w.roundRobin(s, 2)
		w.put(s, 0)
		first := w.ask(r, at(0, 0))
		time.Sleep(time.Second)
		second := w.ask(r, skippable(1, 0))
		time.Sleep(SkipAfter - 1)
		w.expect("blocked blocked", first, second)
		time.Sleep(2 * time.Nanosecond)
		w.put(s, 1)
		w.expect("skip skip skip", first, second, w.ask(r, at(0, 0)))
		w.expect("0@0 1@1", w.askAll(r, skippable(0, 1), skippable(1, 1))...)

		calls := w.askAll(r, skippable(0, 2), at(1, 2))
		time.Sleep(time.Hour)
		w.put(s, 2, 3)
		w.expect("2@2 3@3", calls...)

		calls = w.askAll(r, skippable(0, 3), skippable(1, 3))
		time.Sleep(SkipAfter / 2)
		w.put(s, 4, 5)
		time.Sleep(time.Hour)
		w.expect("4@4 5@5 4@4", append(calls, w.ask(r, at(0, 3)))...)
	})
}

func TestRoundRobinPartialRoundIgnoresAllowSkip(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(InfiniteCardinality)
		calls := w.askAll(w.roundRobin(s, 2), skippable(0, 1), skippable(1, 0), at(1, 1))
		time.Sleep(time.Hour)
		w.put(s, 0, 1, 2, 3)
		w.expect("2@2 1@1 3@3", calls...)
	})
}

func TestRoundRobinCancel(t *testing.T) {
	simulate(t, func(w *world) {
		starved := w.roundRobin(Push(InfiniteCardinality), 2)
		calls := w.askAll(starved, at(0, 0), at(1, 0), at(1, 1))
		starved.Cancel()
		w.expect("CANCELLED CANCELLED CANCELLED", calls...)

		single := w.roundRobin(w.count(-1), 1)
		w.expect("0@0", w.ask(single, at(0, 0)))
		single.Cancel()
		w.expect("CANCELLED CANCELLED FAILED_PRECONDITION", w.askAll(single, at(0, 0), at(0, 1), at(1, 1))...)
	})
}

func TestRoundRobinErrorWakesWaiters(t *testing.T) {
	for _, requests := range [][]Request{{at(0, 0), at(0, 3)}, {skippable(0, 0), skippable(1, 0)}} {
		simulate(t, func(w *world) {
			s := Push(InfiniteCardinality)
			r := w.roundRobin(s, 2)
			calls := w.askAll(r, requests...)
			w.put(s, 0)
			require.NoError(w, s.PutError(w.Context(), status.Errorf(status.DataLoss, "torn")))
			w.expect("DATA_LOSS DATA_LOSS", calls...)
			time.Sleep(time.Hour)
			w.expect("DATA_LOSS", w.ask(r, at(1, 0)))
		})
	}
}

func TestRoundRobinServesFilledRoundsBeforeAnError(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.roundRobin(w.script(0, 1, 2, 3, 4, status.Aborted, 5), 2)
		w.expect("0@0 1@1 2@2 3@3 ABORTED 3@3 ABORTED", w.askAll(r, at(0, 0), at(1, 0), at(0, 1), at(1, 1), at(0, 2), at(1, 1), at(1, 9))...)
	})
}

func TestRoundRobinConsumersEndOnTheSameRound(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.roundRobin(w.count(103), 4)
		require.Zero(w, r.Leftover())
		require.Equal(w, []int64{25, 25, 25, 25}, readTogether(4, func(consumer int) []int64 {
			for round := int64(0); ; round++ {
				result, err := r.GetNext(w.Context(), at(int64(consumer), round))
				if err != nil {
					assert.ErrorIs(w, err, ErrEnd)
					assert.Equal(w, status.FailedPrecondition, status.CodeOf(err))
					return []int64{round}
				}
				result.Release()
			}
		}))
		require.Equal(w, 3, r.Leftover())
	})
}

func TestRoundRobinWithdrawnCallStopsCounting(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.roundRobin(w.count(-1), 2)
		gone := w.ask(r, at(0, 5))
		gone.withdraw()
		require.Empty(w, r.pending)
		waiter := w.ask(r, at(1, 5))
		w.expect("CANCELLED blocked", gone, waiter)

		stale, ahead := w.ask(r, at(0, 2)), w.ask(r, at(0, 6))
		w.expect("blocked blocked blocked", waiter, stale, ahead)
		stale.withdraw()
		w.expect("1@1 blocked", waiter, ahead)
	})
}

func TestRoundRobinStartedRoundSurvivesWithdrawal(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(InfiniteCardinality)
		r := w.roundRobin(s, 2)
		giveUpOn := func(round int64) {
			for _, call := range w.askAll(r, at(0, round), at(1, round)) {
				call.withdraw()
			}
		}
		giveUpOn(0)
		w.put(s, 0, 1)
		w.expect("1@1", w.ask(r, at(1, 0)))

		giveUpOn(1)
		w.put(s, 2, 3)
		w.expect("2@2 3@3", w.askAll(r, at(0, 2), at(1, 2))...)
	})
}
