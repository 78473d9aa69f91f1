package feed

import (
	"cmp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/internal/delivery"
	"podlink/engine/memory"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestEachBatchReachesOneReaderThroughCutConnections(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, start func() *node) {
		w1, w2, a, b := start(), start(), start(), start()
		f1, f2 := w1.serve(counting{end: 20000}, ServeOptions{}), w2.serve(counting{next: 20000, end: 20500, size: large}, ServeOptions{})
		require.Equal(t, testkit.Range(0, 20500), sorted(restOfAll(a.read(plain, w1, w2).cutting(a, w1), b.read(plain, w1, w2).cutting(b, w2))...))
		require.NoError(t, f1.Wait(soon(t), 2))
		require.NoError(t, f2.Wait(soon(t), 2))
		assert.Equal(t, int64(20000), f1.Stats().Taken)
		assert.Equal(t, int64(500*large), w2.meters.servedBytes.Value())
	})
}

func TestAWorkersOrderIsKeptWhenSmallBatchesCouldOvertakeLargeOnes(t *testing.T) {
	w, source, pool := newRealNode(t, "tcp"), taskrunner.Push(-2), memory.NewSharedPool()
	_, err := w.Serve("f", source, ServeOptions{Pool: pool})
	require.NoError(t, err)
	go func() {
		defer source.End()
		for i := range 200 {
			assert.NoError(t, source.Put(t.Context(), numbered(pool, i, []int{1 << 20, small}[i%2])))
		}
	}()
	assert.Equal(t, testkit.Range(0, 200), newRealNode(t, "tcp").read(plain, w).rest())
}

func TestASlowWorkerHoldsNobodyUp(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		slow, fast := newNode(t), newNode(t)
		slow.serve(counting{end: 1, pause: time.Hour}, ServeOptions{})
		fast.serve(counting{end: 1000}, ServeOptions{})
		assert.Equal(t, testkit.Range(0, 1000), newNode(t).read(plain, slow, fast).some(1000))
	})
}

func TestAClosedReaderGivesBackExactlyWhatItDidNotTake(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, start func() *node) {
		w, n := start(), start()
		f := w.serve(counting{end: 5000}, ServeOptions{})
		var got []int
		for _, count := range []int{0, 1, 7, 900, 2001} {
			r := n.read(plain, w)
			got = append(got, r.some(count)...)
			r.Close()
		}
		assert.Equal(t, testkit.Range(0, 5000), append(got, n.read(plain, w).rest()...))
		assert.Positive(t, f.Stats().Returned)
	})
}

func TestCloseWaitsForTheWorkerEvenWhileTheReaderIsStillSubscribing(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newSlowNode(t, quick), newSlowNode(t, quick)
		f := w.serve(counting{end: 100}, ServeOptions{})
		for age := time.Duration(0); age < 10*time.Millisecond; age += 300 * time.Microsecond {
			r := n.read(plain, w)
			time.Sleep(age)
			r.Close()
			atClose := f.Stats()
			time.Sleep(20 * time.Millisecond)
			assert.Zero(t, atClose.InFlight, "closed after %v", age)
			assert.Equal(t, atClose.Returned, f.Stats().Returned, "closed after %v", age)
		}
		assert.Positive(t, f.Stats().Returned)
		assert.Equal(t, testkit.Range(0, 100), n.read(plain, w).rest())
	})
}

func TestBatchesThatLieUnusedGoToAReaderThatWaits(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		f := w.serve(counting{end: 300}, ServeOptions{})
		idle := n.read(plain, w)
		first := idle.some(100)
		shown, err := idle.Peek(soon(t))
		require.NoError(t, err)
		for _, b := range shown {
			b.Release()
		}
		assert.Equal(t, testkit.Range(0, 300), sorted(first, n.read(plain, w).rest()))
		assert.False(t, idle.Take(), "what was shown has gone to the other reader")
		assert.NoError(t, f.Wait(soon(t), 2))
		assert.Empty(t, idle.rest())
	})
}

func TestOneThreadCanAlternateBetweenReaders(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		w.serve(counting{end: 6}, ServeOptions{})
		a := n.read(plain, w)
		got := a.some(1)
		b := n.read(plain, w)
		for _, r := range []testReader{b, b, a, b, a} {
			got = append(got, r.some(1)...)
		}
		assert.Equal(t, testkit.Range(0, 6), sorted(got, a.rest(), b.rest()))
	})
}

func TestADeadReadersBatchesGoToAnother(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, doomed := newNode(t), newNode(t)
		f := w.serve(counting{end: 3000}, ServeOptions{})
		first := doomed.read(plain, w).some(1234)
		testkit.Eventually(t, func() bool { return f.Stats().Taken == 1234 && f.Stats().InFlight > 0 })
		doomed.vanish()
		// The next reader may be sent new batches before the last of the old ones have come back.
		assert.Equal(t, testkit.Range(0, 3000), sorted(first, newNode(t).read(plain, w).rest()))
	})
}

func TestPeekedBatchesCountOnlyOnceTaken(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		w.serve(counting{end: 2000}, ServeOptions{})
		r := n.read(plain, w)
		var got []int
		for len(got) < 1000 {
			shown, err := r.Peek(soon(t))
			require.NoError(t, err)
			for i, b := range shown {
				if i <= len(shown)/2 && r.Take() {
					got = append(got, numberOf(t, b))
				}
				b.Release()
			}
		}
		r.Close()
		assert.Equal(t, testkit.Range(0, 2000), append(got, n.read(plain, w).rest()...))
	})
}

func TestAStalledReaderHoldsTheSourceBack(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNode(t)
		f := w.serve(counting{end: 1 << 40}, ServeOptions{PrefetchElements: 10})
		newNode(t).read(plain, w)
		testkit.Eventually(t, func() bool { return f.Stats().InFlight == delivery.Window })
		time.Sleep(time.Hour)
		assert.LessOrEqual(t, f.Stats().Produced, int64(20))
	})
}

func TestTrainersReadTheSameBatchesAndKeepTheirWrites(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, start func() *node) {
		for _, size := range []int{small, large} {
			w, n := start(), start()
			f := w.serve(counting{end: 50, size: size}, ServeOptions{CacheBytes: 1 << 30})
			writer := n.read(trainer("writer"), w)
			for range 50 {
				batch, err := writer.Next(soon(t))
				require.NoError(t, err)
				clear(batch.Tensors[0].Data.Bytes())
				t.Cleanup(batch.Release)
			}
			assert.Equal(t, testkit.Range(0, 50), n.read(trainer("other"), w).rest())
			assert.NoError(t, f.Wait(soon(t), 2))
			assert.Equal(t, int64(50), f.Stats().Produced)
		}
	})
}

func TestATrainerSeesWhatItMissedAndResumesWhereItStopped(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		w.serve(counting{end: 1000}, ServeOptions{CacheBytes: 10 * 50})
		fast := n.read(trainer("fast"), w)
		got := fast.some(400)
		fast.Close()
		fast = n.read(trainer("fast"), w)
		assert.Equal(t, testkit.Range(0, 1000), append(got, fast.rest()...))
		assert.Zero(t, fast.Stats().Missed)

		late := n.read(trainer("late"), w)
		assert.Equal(t, testkit.Range(990, 1000), late.rest())
		assert.Equal(t, int64(990), late.Stats().Missed)
	})
}

func TestASourcesErrorReachesEveryReaderAndStays(t *testing.T) {
	failure := &status.Error{Code: status.DataLoss, Message: "bad record", Type: "ValueError"}
	tests := map[string]struct {
		serve ServeOptions
		read  []ReadOptions
		count int
	}{
		"first come":    {ServeOptions{}, []ReadOptions{plain, plain}, 4},
		"coordinated":   {ServeOptions{Consumers: 2}, []ReadOptions{consumer(0), consumer(1)}, 4},
		"cross-trainer": {ServeOptions{CacheBytes: 1 << 20}, []ReadOptions{trainer("a"), trainer("b")}, 8},
	}
	for name, tt := range tests {
		runOnFakeClock(t, name, func(t *testing.T) {
			w, n := newNode(t), newNode(t)
			f := w.serve(counting{end: 4, last: failure}, tt.serve)
			count := 0
			for _, r := range []testReader{n.read(tt.read[0], w), n.read(tt.read[1], w)} {
				for range 3 {
					numbers, err := r.readUpTo(-1)
					count += len(numbers)
					require.ErrorContains(t, err, "bad record")
					assert.Equal(t, status.DataLoss, status.CodeOf(err))
					assert.Equal(t, "ValueError", status.From(err).Type)
				}
			}
			assert.Equal(t, tt.count, count)
			assert.ErrorContains(t, f.Wait(soon(t), 2), "bad record")
		})
	}
}

func TestWaitLastsUntilTheLastBatchIsTaken(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		f := w.serve(counting{end: 3}, ServeOptions{})
		r := n.read(plain, w)
		r.some(2)
		assert.Equal(t, status.DeadlineExceeded, status.CodeOf(f.Wait(soon(t), 1)))
		_, err := w.Serve("f", taskrunner.Push(0), ServeOptions{})
		assert.Equal(t, status.AlreadyExists, status.CodeOf(err))

		r.some(1)
		r.Close()
		require.NoError(t, f.Wait(soon(t), 1))
		w.serve(counting{end: 2}, ServeOptions{})
		assert.Equal(t, testkit.Range(0, 2), n.read(plain, w).rest(), "the name is free for the next epoch")
	})
}

func TestTrainersThatKeepPaceMissNothingInASmallCache(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		w.serve(counting{end: 5000}, ServeOptions{CacheBytes: 100 * 50})
		first, second := stepTogether(n.read(trainer("a"), w), n.read(trainer("b"), w), 5000)
		assert.Equal(t, testkit.Range(0, 5000), first)
		assert.Equal(t, testkit.Range(0, 5000), second)
	})
}

func TestDeliveriesToAReaderThatHasClosedDoNotCrossTheLink(t *testing.T) {
	const size = 64 << 20
	w, n := newRealNode(t, "tcp"), newRealNode(t, "tcp")
	valve := rpctest.NewValve(t, w.hub.Address())
	r, err := n.Read("f", []string{valve.Address()}, plain)
	require.NoError(t, err)
	testkit.Eventually(t, func() bool { return w.hub.Metrics().Counter("rpc_requests_total").Value() > 0 })
	open := valve.Shut()
	defer open()
	f := w.serve(counting{end: 2, size: size}, ServeOptions{})
	testkit.Eventually(t, func() bool { return f.Stats().InFlight == 2 })
	r.Close()
	testkit.Eventually(t, func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return len(f.policies[""].(*group).readers) == 0
	})
	open()
	testkit.Eventually(t, func() bool { return f.Stats().Returned == 2 })
	assert.Less(t, valve.Bytes(), size)
	assert.Equal(t, testkit.Range(0, 2), n.read(plain, w).rest())
}

func TestAProducerFindsTheFeedsPoolAtItsSource(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		for _, given := range []*memory.Pool{nil, memory.NewSharedPool()} {
			source := taskrunner.Push(taskrunner.UnknownCardinality)
			assert.Nil(t, source.Pool())
			f, err := newNode(t).Serve("f", source, ServeOptions{Pool: given})
			require.NoError(t, err)
			require.NotNil(t, source.Pool())
			assert.Same(t, cmp.Or(given, f.pool), source.Pool())
		}
	})
}
