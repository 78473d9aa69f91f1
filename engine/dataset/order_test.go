package dataset

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/inproc"
	"podlink/engine/internal/delivery"
	"podlink/engine/memory"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func TestEveryEpochComesInOrderFromAnyNumberOfWorkers(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabric string) {
		for size, batches := range map[int]int64{0: 4000, 2 << 20: 16} {
			onBothKinds(t, batches, func(t *testing.T, from source) {
				from.size = size
				workers := []*server{newNode(t, fabric).serve(from), newNode(t, fabric).serve(from)}
				from.threads = 3
				workers = append(workers, newNode(t, fabric).serve(from))
				d := newNode(t, fabric).open(Options{}, workers...)
				for epoch := range int64(3) {
					require.Equal(t, epoch, d.Epoch())
					require.Equal(t, from.all(epoch), rest(t, d.Begin()))
				}
				d.Close()
				for _, w := range workers {
					assert.NotEmpty(t, w.madeIn(0))
					testkit.Eventually(t, func() bool { return w.open.Load() == 0 && w.Served.Stats().OpenSplits == 0 })
				}
			})
		}
	})
}

func TestRemainders(t *testing.T) {
	tests := []struct {
		name      string
		remainder Remainder
		length    int64
		want      [3][]int64
	}{
		{"drop leaves the last out", Drop, 8, [3][]int64{{0, 3}, {1, 4}, {2, 5}}},
		{"pad starts over", Pad, 7, [3][]int64{{0, 3, 6}, {1, 4, 0}, {2, 5, 1}}},
		{"pad goes round more than once", Pad, 1, [3][]int64{{0}, {0}, {0}}},
		{"uneven covers each once", Uneven, 7, [3][]int64{{0, 3, 6}, {1, 4}, {2, 5}}},
		{"drop may leave nothing", Drop, 2, [3][]int64{}},
		{"pad of nothing is nothing", Pad, 0, [3][]int64{}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			w, padded, total := serve(t, source{length: tt.length}), int64(0), int64(0)
			for rank, want := range tt.want {
				d := open(t, Options{Rank: rank, WorldSize: 3, Remainder: tt.remainder}, w)
				assert.Equal(t, int64(len(want)), testkit.Must(d.Len(patient(t))))
				assert.Equal(t, indexes(0, want...), rest(t, d.Begin()))
				assert.Equal(t, int64(1), d.Epoch())
				padded, total = padded+d.Stats().Padded, total+int64(len(want))
			}
			assert.Equal(t, max(0, total-tt.length), padded)
		})
	}
}

func TestStepsFixTheCountOfEveryRank(t *testing.T) {
	w := serve(t, source{lengths: []int64{9, 2, 0}})
	pass := func(rank int) *Pass { return open(t, Options{Rank: rank, WorldSize: 4, Steps: 3}, w).Begin() }
	assert.Equal(t, []label{{0, 0, 0}, {0, 0, 1}, {0, 0, 2}}, rest(t, pass(0)))
	assert.Equal(t, []label{{0, 1, 0}, {0, 1, 1}, {0, 1, 0}}, rest(t, pass(1)), "it reads its split again")
	assert.Equal(t, []label{{0, 0, 0}, {0, 0, 1}, {0, 0, 2}}, rest(t, pass(3)), "it has no split of its own")
	assert.Equal(t, []label{{0, 0, 0}, {0, 1, 0}, {0, 0, 1}}, rest(t, pass(2)), "its split is empty")
	empty := open(t, Options{Rank: 1, WorldSize: 2, Steps: 3}, serve(t, source{lengths: []int64{0, 0}})).Begin()
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(takeUntil(t, empty, -1)), "rank 1 is to take 3 steps", "no batches")

	d := open(t, Options{Steps: 3}, serve(t, source{length: 9}))
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(d.Len(patient(t))), "steps is for splits")
}

func TestAPassThatIsLeftEarlyLosesNothing(t *testing.T) {
	onBothKinds(t, 40, func(t *testing.T, from source) {
		d := open(t, Options{}, serve(t, from))
		peek := d.Begin()
		assert.Equal(t, from.all(0)[:2], take(t, peek, 2))
		peek.Close()

		outer := d.Begin()
		got := take(t, outer, 5)
		inner := d.Begin()
		assert.Equal(t, from.all(0)[:1], take(t, inner, 1))
		assert.Equal(t, from.all(0), append(got, rest(t, outer)...))
		assert.Equal(t, from.all(0)[1:], rest(t, inner))
		assert.Equal(t, int64(1), d.Epoch(), "two passes over one epoch advance it once")

		require.NoError(t, d.SetEpoch(7))
		assert.Equal(t, from.all(7), rest(t, d.Begin()))
	})
}

func TestATrainerThatCountsItsStepsStillAdvances(t *testing.T) {
	d := open(t, Options{}, serve(t, source{length: 4}))
	assert.Equal(t, span(0, 0, 4), take(t, d.Begin(), 4))
	assert.Equal(t, int64(0), d.Epoch())
	assert.Equal(t, span(1, 0, 4), take(t, d.Begin(), 4))
	require.NoError(t, d.SetEpoch(1))
	assert.Equal(t, span(1, 0, 4), take(t, d.Begin(), 4), "unless it asks for the same epoch again")
}

func idle(t *testing.T, d *Dataset) {
	testkit.Eventually(t, func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		return !slices.ContainsFunc(d.workers, func(w *worker) bool { return w.owed > 0 })
	})
}

func TestPrefetchIsBoundedAndCrossesTheEndOfAnEpoch(t *testing.T) {
	w := serve(t, source{length: 100})
	d := open(t, Options{Prefetch: 6}, w)
	assert.Empty(t, w.madeIn(0), "nothing is made before the first pass")
	p := d.Begin()
	take(t, p, 1)
	idle(t, d)
	assert.Equal(t, span(0, 0, 7), w.madeIn(0))

	take(t, p, 97)
	idle(t, d)
	assert.NotEmpty(t, w.madeIn(1))
	assert.LessOrEqual(t, len(w.madeIn(1)), 4)
	rest(t, p)
	assert.Equal(t, span(1, 0, 100), rest(t, d.Begin()))
	assert.ElementsMatch(t, span(1, 0, 100), w.madeIn(1), "what was fetched ahead is used")
}

func TestSplitsOfTheNextEpochOpenAsThoseOfThisOneEnd(t *testing.T) {
	from := source{lengths: []int64{50, 50}}
	w := serve(t, from)
	d := open(t, Options{Prefetch: 2}, w)
	p := d.Begin()
	take(t, p, 10)
	idle(t, d)
	assert.Len(t, w.madeIn(0), 14)
	assert.Empty(t, w.madeIn(1))
	rest(t, p)
	idle(t, d)
	assert.Len(t, w.madeIn(1), 4)
	rest(t, d.Begin())
	assert.ElementsMatch(t, from.all(1), w.madeIn(1))
}

func TestWorkersGoOnPastASlowBatch(t *testing.T) {
	// These batches are ordered one at a time, and the window is 16.
	from, reached := source{length: 100, threads: 4, size: delivery.MaxWeight * 2 / 3}, make(chan struct{})
	from.before = func(ctx context.Context, l label) error {
		switch l {
		case label{index: 60}:
			close(reached)
		case label{index: 5}:
			select {
			case <-reached:
			case <-ctx.Done():
			}
		}
		return nil
	}
	assert.Equal(t, from.all(0), rest(t, open(t, Options{}, serve(t, from)).Begin()))
}

func TestBatchesThatSuddenlyGrowDoNotFillMemory(t *testing.T) {
	const firstLarge = 20_000
	n := newNode(t, inproc.Name)
	served := testkit.Must(n.ServeBatches("data", ServeOptions{Spec: Spec{Count: 1 << 30}}, func(_ context.Context, r Request) (tensor.Batch, error) {
		return labelled(r.Pool, label{r.Epoch, r.Index, 0}, int(min(1, r.Index/firstLarge))*delivery.MaxWeight)
	}))
	d := testkit.Must(n.Open("data", []string{n.hub.Address()}, Options{}))
	assert.Equal(t, span(0, 0, firstLarge+3), take(t, d.Begin(), firstLarge+3))
	idle(t, d)
	assert.Less(t, served.Stats().MadeBytes, int64(32*delivery.MaxWeight))
}

func TestPeekAheadShowsTheLineAndTakesNothing(t *testing.T) {
	onBothKinds(t, 12, func(t *testing.T, from source) {
		d := open(t, Options{}, serve(t, from))
		p, shown := d.Begin(), map[BatchID]label{}
		var known []BatchID
		for _, want := range from.all(0) {
			idle(t, d)
			ids, fresh, err := p.PeekAhead(patient(t), 3, known)
			require.NoError(t, err)
			for i, id := range ids[len(ids)-len(fresh):] {
				require.NotContains(t, shown, id)
				shown[id] = labelOf(t, fresh[i])
			}
			releaseBatches(fresh)
			require.False(t, p.TakeID(ids[0]+1))
			require.True(t, p.TakeID(ids[0]))
			require.False(t, p.TakeID(ids[0]))
			require.Equal(t, want, shown[ids[0]])
			known = ids
		}
		assert.Empty(t, rest(t, p))
	})
}

func TestKeysReachTheWorkersWithTheirIndexes(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabric string) {
		const total = 3000
		w, pool := newNode(t, fabric), memory.NewSharedPool()
		defer pool.Close()
		testkit.Must(w.ServeBatches("data", ServeOptions{Spec: Spec{Count: 1, Keyed: true}}, func(_ context.Context, r Request) (tensor.Batch, error) {
			return labelled(r.Pool, label{r.Epoch, r.Index, labelOf(t, r.Key).at}, 0)
		}))
		d := testkit.Must(newNode(t, fabric).Open("data", []string{w.hub.Address()}, Options{}))
		testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(d.Begin().Next(patient(t))), "keyed")

		require.NoError(t, d.Seek(patient(t), 2, 5))
		p, ctx := d.Begin(), patient(t)
		for index := int64(5); index < total; index++ {
			next, wanted, err := p.PutKeys(ctx, 0, nil, false)
			require.NoError(t, err)
			require.Less(t, next+int64(wanted)-index, int64(8*delivery.MaxBatches))
			var keys []tensor.Batch
			for key := next - 1; key < min(next+int64(wanted), total); key++ { // the first one it has
				keys = append(keys, testkit.Must(labelled(pool, label{at: 7 * key}, int(key%100/99)<<17)))
			}
			_, _, err = p.PutKeys(ctx, next-1, keys, next-1+int64(len(keys)) == total)
			require.NoError(t, err)
			require.Equal(t, []label{{2, index, 7 * index}}, take(t, p, 1))
		}
		assert.Empty(t, rest(t, p))
		assert.Equal(t, int64(3), d.Epoch())
	})
}
