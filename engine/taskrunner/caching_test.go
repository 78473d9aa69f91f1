package taskrunner

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/testkit"
)

const numberCharge = 50

func as(trainer any) Request { return Request{TrainerID: fmt.Sprint(trainer)} }

func (w *world) read(r Runner, trainer any, n int) (got []int64) {
	for range n {
		result, err := r.GetNext(w.Context(), as(trainer))
		if !assert.NoError(w, err) {
			break
		}
		got = append(got, consume(result.Element))
	}
	return got
}

func TestCachingGivesEveryTrainerTheWholeStream(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.caching(w.count(-1), 1<<30)
		readTogether(10, func(trainer int) []int64 {
			assert.Equal(w, testkit.Range[int64](0, 200), w.read(r, trainer, 200))
			return nil
		})
		require.Equal(w, testkit.Range[int64](0, 200), w.read(r, "late", 200))
		stats := r.Stats()
		require.Equal(w, []int64{2000, 200, 200 * numberCharge}, []int64{stats.Hits, stats.Misses, stats.WindowBytes})
	})
}

func TestCachingSlowTrainersResumeAtTheOldest(t *testing.T) {
	for _, room := range []int64{1, 2, 5} {
		simulate(t, func(w *world) {
			r := w.caching(w.count(-1), (room+1)*numberCharge-1)
			held, err := r.GetNext(w.Context(), as("slow"))
			require.NoError(w, err)
			require.Equal(w, testkit.Range[int64](0, 100), w.read(r, "fast", 100))
			require.Equal(w, room*numberCharge, r.Stats().WindowBytes)
			require.Equal(w, testkit.Range[int64](100-room, 100), w.read(r, "slow", int(room)))
			require.Equal(w, testkit.Range[int64](100-room, 1100-room), w.read(r, "new", 1000))
			require.Zero(w, consume(held.Element), "an element outlives its eviction")
		})
	}
}

func TestCachingSharedIDSharesACursor(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.caching(w.count(-1), 3*numberCharge)
		require.Equal(w, testkit.Range[int64](0, 1000), readTogether(10, func(int) []int64 { return w.read(r, "one", 100) }))
	})
}

func TestCachingRefusals(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(UnknownCardinality)
		r := w.caching(s, 100)
		require.NoError(w, s.Put(w.Context(), w.number(0), w.sized(1, 59), w.number(2)))
		s.End()
		w.expect("0@0 INVALID_ARGUMENT 2@2 INVALID_ARGUMENT", w.askTimes(4, r, as("a"))...)
		w.expect("0@0 2@2", w.askTimes(2, r, as("b"))...)
		_, err := r.GetNext(w.Context(), as("b"))
		require.ErrorIs(w, err, ErrEnd)
		r.Cancel()
		w.expect("INVALID_ARGUMENT CANCELLED", w.ask(r, as("")), w.ask(r, as("c")))
	})
}

func TestCachingErrorsAreNotStored(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.caching(w.script(1, status.Cancelled, 2, status.Aborted, 3), 1<<20)
		failures := readTogether(10, func(trainer int) (codes []int64) {
			var got []int64
			for {
				result, err := r.GetNext(w.Context(), as(trainer))
				switch code := status.CodeOf(err); {
				case err == nil:
					got = append(got, consume(result.Element))
				case code == status.InvalidArgument:
					assert.Equal(w, []int64{1, 2, 3}, got)
					return codes
				default:
					codes = append(codes, int64(code))
				}
			}
		})
		require.Equal(w, []int64{int64(status.Cancelled), int64(status.Aborted)}, failures)
		w.expect("1@0 2@1 3@2", w.askTimes(3, r, as("late"))...)
	})
}

func TestCachingWaitersAtTheHead(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(UnknownCardinality)
		r := w.caching(s, 1<<20)
		a, b, c, d := w.ask(r, as("a")), w.ask(r, as("b")), w.ask(r, as("c")), w.ask(r, Request{TrainerID: "d", AllowSkip: true})
		require.NoError(w, s.PutError(w.Context(), status.Errorf(status.DataLoss, "torn")))
		w.expect("DATA_LOSS blocked blocked blocked", a, b, c, d)
		b.withdraw()
		w.put(s, 9)
		w.expect("CANCELLED 9@0 9@0", b, c, d)

		c, d = w.ask(r, as("c")), w.ask(r, as("d"))
		w.expect("9@0", w.ask(r, as("b")))
		c.withdraw()
		w.put(s, 10)
		w.expect("10@1", d)
		d = w.ask(r, as("d"))
		r.Cancel()
		w.expect("CANCELLED", d)
	})
}

func TestCachingCancelStopsBusyTrainers(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.caching(w.count(-1), 1000)
		readTogether(10, func(reader int) []int64 {
			for i := 0; ; i++ {
				if reader == 0 && i == 500 {
					r.Cancel()
				}
				result, err := r.GetNext(w.Context(), as(i%100))
				if err != nil {
					assert.Equal(w, status.Cancelled, status.CodeOf(err))
					return nil
				}
				result.Release()
			}
		})
	})
}

func TestCachingForgetsTrainersThatFellBehind(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.caching(w.count(-1), 3*numberCharge)
		for i := range int64(20_000) {
			require.Equal(w, []int64{i}, w.read(r, "steady", 1))
			require.Equal(w, []int64{max(0, i-2)}, w.read(r, i, 1))
		}
		require.Less(w, len(r.cursors), 1000)
	})
}

func TestCachingTake(t *testing.T) {
	simulate(t, func(w *world) {
		r := w.caching(w.script(0, 1, 2, 3, 4, 5, status.Aborted), 3*numberCharge)
		take := func(trainer string, quota Quota) []int64 {
			elements, err := r.Take(w.Context(), trainer, quota, nil)
			require.NoError(w, err)
			return consumeAll(elements)
		}
		require.Equal(w, []int64{0, 1}, take("a", Quota{Elements: 2}))
		require.Equal(w, []int64{0, 1, 2}, take("b", Quota{Bytes: 24}))
		require.Equal(w, []int64{2, 3, 4, 5}, take("a", Quota{}))
		require.Equal(w, []int64{3, 4, 5}, take("c", Quota{}))
		w.expect("ABORTED", w.ask(r, as("a")))

		r = w.caching(Push(UnknownCardinality), 100)
		require.Empty(w, take("a", Quota{NoWait: true}))
	})
}
