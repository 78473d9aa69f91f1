package respcache

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// reply counts the references that the cache holds to it.
type reply struct {
	name  string
	bytes int
	refs  *atomic.Int64
}

func (r reply) Retain()    { r.add(1) }
func (r reply) Release()   { r.add(-1) }
func (r reply) Bytes() int { return r.bytes }

func (r reply) add(n int64) {
	if r.refs != nil {
		r.refs.Add(n)
	}
}

// fixture logs the answers of a cache, and checks that it leaks no response.
type fixture struct {
	*Cache[reply]
	refs    atomic.Int64
	answers []string
}

func newFixture(t *testing.T, limits Limits) *fixture {
	t.Helper()
	f := &fixture{Cache: New[reply](limits)}
	t.Cleanup(func() {
		f.Close()
		assert.Zero(t, f.refs.Load(), "references left after Close")
	})
	return f
}

func (f *fixture) reply(name string, bytes int) reply { return reply{name, bytes, &f.refs} }

func (f *fixture) ask(caller string, requestID, stepID int64) (Token, bool) {
	return f.Queue(requestID, stepID, func(r reply, err error) {
		f.answers = append(f.answers, fmt.Sprintf("%s:%s:%v", caller, r.name, status.CodeOf(err)))
	})
}

func (f *fixture) store(requestID int64, bytes int) {
	token, _ := f.ask("", requestID, 0)
	f.Finish(token, f.reply("", bytes), nil)
}

func TestDuplicatesShareTheFirstAnswer(t *testing.T) {
	for _, id := range []int64{0, -1, 7, math.MinInt64, math.MaxInt64} {
		f := newFixture(t, Limits{})
		f.FinishID(id, f.reply("early", 0), nil)
		require.False(t, f.Contains(id), "finishing an absent id stores nothing")

		token, duplicate := f.ask("a", id, id)
		require.False(t, duplicate)
		_, duplicate = f.ask("b", id, id)
		require.True(t, duplicate)
		require.Empty(t, f.answers)

		f.Finish(token, f.reply("x", 3), status.Errorf(status.DataLoss, "bad"))
		f.FinishID(id, f.reply("second", 0), nil)
		_, duplicate = f.ask("c", id, id)
		require.True(t, duplicate)
		require.Equal(t, []string{"a:x:DATA_LOSS", "b:x:DATA_LOSS", "c:x:DATA_LOSS"}, f.answers)
		require.Equal(t, Stats{Entries: 1, Bytes: 3, Hits: 2}, f.Stats())
	}
}

func TestRemovingAnActiveEntryAbortsItsCallbacks(t *testing.T) {
	for name, remove := range map[string]func(*fixture){
		"erase": func(f *fixture) { f.Erase(1) },
		"clean": func(f *fixture) { f.CleanStep(5) },
		"close": func(f *fixture) { f.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Limits{})
			token, _ := f.ask("a", 1, 5)
			f.ask("b", 1, 6)
			remove(f)
			f.Finish(token, f.reply("late", 0), nil)
			require.Equal(t, []string{"a::ABORTED", "b::ABORTED"}, f.answers)
			require.Zero(t, f.Size())
		})
	}
}

func TestClosedCacheAbortsNewRequests(t *testing.T) {
	f := newFixture(t, Limits{})
	f.Close()
	_, duplicate := f.ask("a", 1, 1)
	require.True(t, duplicate, "the caller must not compute")
	require.Equal(t, []string{"a::ABORTED"}, f.answers)
}

func TestStaleTokenIsIgnored(t *testing.T) {
	f := newFixture(t, Limits{})
	stale, _ := f.ask("a", 0, 1)
	f.Erase(0)
	fresh, _ := f.ask("b", 0, 1)
	f.Finish(stale, f.reply("old", 0), nil)
	f.Finish(Token{}, f.reply("none", 0), nil)
	f.Finish(fresh, f.reply("new", 0), nil)
	require.Equal(t, []string{"a::ABORTED", "b:new:OK"}, f.answers)
}

func TestCallbackMayEraseTheResponseItBorrows(t *testing.T) {
	f := newFixture(t, Limits{})
	f.store(1, 8)
	held := int64(0)
	f.Queue(1, 0, func(reply, error) {
		f.Erase(1)
		f.ask("inner", 1, 0)
		held = f.refs.Load()
	})
	require.EqualValues(t, 1, held)
	require.Zero(t, f.refs.Load())
	require.True(t, f.Contains(1))
}

func TestByteLimitEvictsTheOldestFinished(t *testing.T) {
	f := newFixture(t, Limits{MaxBytes: 100})
	f.ask("active", 9, 0)
	f.store(1, 50)
	f.store(2, 50)
	require.Equal(t, 3, f.Size())
	f.store(3, 1)
	f.store(4, 101)
	for id, want := range map[int64]bool{9: true, 1: false, 2: true, 3: true, 4: false} {
		assert.Equal(t, want, f.Contains(id), "request %d", id)
	}
	require.Equal(t, Stats{Entries: 3, Bytes: 51, Evictions: 2}, f.Stats())
	require.Len(t, f.answers, 4, "a response that does not fit is still delivered")
}

func TestAgeLimitNeedsNoFurtherCall(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		f := newFixture(t, Limits{MaxAge: time.Minute})
		f.ask("active", 9, 0)
		f.store(1, 1)
		time.Sleep(40 * time.Second)
		f.store(2, 1)
		time.Sleep(30 * time.Second)
		require.EqualValues(t, 1, f.refs.Load())
		require.True(t, f.Contains(2))
		time.Sleep(time.Hour)
		require.Equal(t, Stats{Entries: 1, Evictions: 2}, f.Stats())
	})
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	f := newFixture(t, Limits{})
	id, answered := int64(0), uintptr(0)
	done := func(context Context, _ reply, _ error) { answered += context.Data }
	require.Zero(t, testing.AllocsPerRun(1000, func() {
		id++
		token, _ := f.QueueCallback(id, id, done, Context{Data: 1})
		f.Finish(token, f.reply("x", 1), nil)
		f.Erase(id)
	}))
	require.EqualValues(t, id, answered)
}

func TestHandOverLeavesOnlyALoneCallbackToTheCaller(t *testing.T) {
	f := newFixture(t, Limits{})
	never := func(Context, reply, error) { t.Error("the cache ran the callback too") }
	response := f.reply("x", 4)
	response.Retain()
	f.ask("closure", 1, 0)
	f.QueueCallback(2, 0, func(Context, reply, error) {}, Context{})
	f.ask("duplicate", 2, 0)
	token, _ := f.QueueCallback(3, 0, never, Context{Data: 7})
	for _, other := range []Token{{RequestID: 0}, {RequestID: 1}, {RequestID: 2}, {3, token.Serial + 1}} {
		_, ok := f.HandOver(other, &response, 4, nil)
		require.False(t, ok, "token %v", other)
	}
	context, ok := f.HandOver(token, &response, 4, nil)
	require.True(t, ok)
	require.Equal(t, Context{Data: 7}, context)
	f.ask("late", 3, 0)
	require.Equal(t, []string{"late:x:OK"}, f.answers)
}

func TestTablesShrinkAfterABurst(t *testing.T) {
	f := newFixture(t, Limits{})
	for id := range int64(100_000) {
		f.Queue(id, id%2, nil)
		f.FinishID(id, reply{}, nil)
	}
	f.CleanStep(0)
	require.Equal(t, 50_000, f.Size())
	f.CleanStep(1)
	require.LessOrEqual(t, len(f.byRequest.slots), shrinkAbove)
	require.LessOrEqual(t, f.spareCount, maxSpareEntries)
}

func TestCacheMatchesAModel(t *testing.T) {
	type modelEntry struct {
		step     int64
		waiting  int
		finished bool
	}
	rapid.Check(t, func(rt *rapid.T) {
		f, model, answers := &fixture{Cache: New[reply](Limits{})}, map[int64]*modelEntry{}, 0
		drop := func(id int64) {
			if model[id] != nil {
				answers += model[id].waiting
				delete(model, id)
			}
		}
		for range 300 {
			id, step := rapid.Int64Range(-30, 30).Draw(rt, "id"), rapid.Int64Range(-4, 4).Draw(rt, "step")
			switch op, e := rapid.SampledFrom([]byte("qqqqqqfffeec")).Draw(rt, "op"), model[id]; op {
			case 'q':
				_, duplicate := f.ask("", id, step)
				require.Equal(rt, e != nil, duplicate)
				switch {
				case e == nil:
					model[id] = &modelEntry{step: step, waiting: 1}
				case e.finished:
					answers++
				default:
					e.waiting++
				}
			case 'f':
				if f.FinishID(id, f.reply("", 1), nil); e != nil {
					answers, e.waiting, e.finished = answers+e.waiting, 0, true
				}
			case 'e':
				f.Erase(id)
				drop(id)
			default:
				f.CleanStep(step)
				for id, e := range model {
					if e.step == step {
						drop(id)
					}
				}
			}
			require.Len(rt, f.answers, answers)
			require.Equal(rt, len(model), f.Size())
			require.Equal(rt, f.refs.Load(), f.Stats().Bytes)
		}
	})
}

func TestEveryCallbackRunsOnceUnderContention(t *testing.T) {
	const workers, calls = 8, 3000
	f := newFixture(t, Limits{MaxBytes: 8})
	var runs [workers * calls]atomic.Int32
	var group sync.WaitGroup
	for w := range workers {
		group.Go(func() {
			for i := range calls {
				id := int64(i % 13)
				if token, duplicate := f.Queue(id, id%3, func(reply, error) { runs[w*calls+i].Add(1) }); !duplicate && i%5 > 0 {
					f.Finish(token, f.reply("", 1), nil)
				}
				if i%7 == w {
					f.Erase(id)
					f.CleanStep(int64(i % 4))
				}
			}
		})
	}
	group.Wait()
	f.Close()
	for i := range runs {
		require.EqualValues(t, 1, runs[i].Load(), "callback %d", i)
	}
}

// BenchmarkRequest must not slow down with the entries of other steps.
func BenchmarkRequest(b *testing.B) {
	for _, others := range []int64{0, 100_000} {
		b.Run(fmt.Sprint(others, " other entries"), func(b *testing.B) {
			cache := New[TensorResponse](Limits{})
			for id := range others {
				cache.Queue(-1-id, -1, nil)
			}
			for id := int64(0); b.Loop(); id++ {
				cache.Queue(id, id, nil)
				cache.FinishID(id, TensorResponse{}, nil)
				cache.Erase(id)
			}
		})
	}
}
