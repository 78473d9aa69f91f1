package feed

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

// requireInStep needs every worker to start at a multiple of the number of consumers.
func requireInStep(t *testing.T, steps ...[]int) {
	t.Helper()
	for consumer, own := range steps {
		require.Len(t, own, len(steps[0]))
		for step, number := range own {
			if first := steps[0][step]; first%len(steps) != 0 || number != first+consumer {
				t.Fatalf("at step %d consumer 0 has batch %d, and consumer %d has %d", step, first, consumer, number)
			}
		}
	}
}

func TestConsumersKeepInStepOverUnequalWorkers(t *testing.T) {
	test := func(t *testing.T, start func() *node, pause time.Duration) {
		sources := []counting{
			{end: 9002}, {next: 12000, end: 12100, size: large}, {next: 15000, end: 15009, pause: pause}, {},
		}
		var workers []*node
		var feeds []*Feed
		for _, source := range sources {
			workers = append(workers, start())
			feeds = append(feeds, workers[len(workers)-1].serve(source, ServeOptions{Consumers: 3}))
		}
		var readers []testReader
		for i := range 3 {
			n := start()
			readers = append(readers, n.read(consumer(i), slices.Concat(workers[i:], workers[:i])...).cutting(n, workers[i]))
		}
		steps := restOfAll(readers...)
		requireInStep(t, steps...)
		assert.Equal(t, slices.Concat(testkit.Range(0, 9000), testkit.Range(12000, 12099), testkit.Range(15000, 15009)), sorted(steps...))
		for i, dropped := range []int64{2, 1, 0, 0} {
			require.NoError(t, feeds[i].Wait(soon(t), 3))
			assert.Equal(t, dropped, feeds[i].Stats().Dropped)
		}
	}
	onEveryFabric(t, func(t *testing.T, start func() *node) { test(t, start, 0) })
	runOnFakeClock(t, "one worker is slow", func(t *testing.T) {
		test(t, func() *node { return newSlowNode(t, quick) }, 20*time.Millisecond)
	})
}

func TestAWorkerWithNoRoundIsPassedOver(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		stuck, fast, n := newNode(t), newNode(t), newNode(t)
		stuck.serve(counting{end: 1, pause: time.Hour}, ServeOptions{Consumers: 2})
		fast.serve(counting{end: 4000}, ServeOptions{Consumers: 2})
		first, second := stepTogether(n.read(consumer(0), stuck, fast), n.read(consumer(1), stuck, fast), 2000)
		requireInStep(t, first, second)
	})
}

func TestAConsumerThatLeavesIsNamedAndANewSetGoesOn(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		f := w.serve(counting{end: 100_000}, ServeOptions{Consumers: 2})
		a, b := n.read(consumer(0), w), n.read(consumer(1), w)
		stepTogether(a, b, 10)
		b.some(1)
		b.Close()
		assert.Equal(t, []int{20}, a.some(1), "the round that the other has begun is still served")
		ahead, err := a.readUpTo(-1)
		testkit.RequireCode(t, status.Aborted, err, "consumer 1 at")
		a.Close()

		a, b = n.read(consumer(0), w), n.read(consumer(1), w)
		first, second := stepTogether(a, b, 10)
		requireInStep(t, first, second)
		assert.Equal(t, 22+2*len(ahead), first[0])
		assert.Equal(t, int64(len(ahead)), f.Stats().Dropped)

		a.Close()
		b.Close()
		again, _ := stepTogether(n.read(consumer(0), w), n.read(consumer(1), w), 1)
		assert.Equal(t, first[9]+2, again[0], "rounds that nobody began are kept")
	})
}

func TestADeadConsumerIsNamed(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, doomed := newNode(t), newNode(t)
		w.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
		survivor := newNode(t).read(consumer(0), w)
		doomed.read(consumer(1), w).some(1)
		doomed.vanish()
		_, err := survivor.readUpTo(-1)
		assert.ErrorContains(t, err, "consumer 1 at")
	})
}

func TestConsumersMustDifferInIndexAndAgreeOnWorkers(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w1, w2, n := newNode(t), newNode(t), newNode(t)
		f := w1.serve(counting{end: 10}, ServeOptions{Consumers: 2})
		w2.serve(counting{end: 10}, ServeOptions{Consumers: 2})
		both := n.read(consumer(0), w1, w2)
		testkit.Eventually(t, func() bool { return f.Stats().Readers == 1 })
		_, err := n.read(consumer(0), w1).readUpTo(1)
		assert.ErrorContains(t, err, "consumer 0 is reading already")

		for _, r := range []testReader{n.read(consumer(1), w1), both} {
			_, err = r.readUpTo(1)
			assert.ErrorContains(t, err, "different sets of workers")
		}
	})
}

func TestConsumersGoOnInStepWithoutADeadWorker(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		doomed, sound := newNode(t), newNode(t)
		doomed.serve(counting{next: 10000, end: 1 << 40}, ServeOptions{Consumers: 2})
		sound.serve(counting{end: 1000}, ServeOptions{Consumers: 2})
		a, b := newNode(t).read(consumer(0), doomed, sound), newNode(t).read(consumer(1), doomed, sound)
		first, second := stepTogether(a, b, 50)
		doomed.vanish()
		testkit.Eventually(t, func() bool { return a.Losses() == 1 && b.Losses() == 1 })

		others := make(chan []int)
		go func() {
			numbers, _ := b.readUpTo(-1)
			others <- numbers
		}()
		numbers, err := a.readUpTo(-1)
		assert.ErrorContains(t, err, "was lost")
		first, second = append(first, numbers...), append(second, <-others...)
		requireInStep(t, first, second)
		assert.Equal(t, testkit.Range(0, 1000), sorted(first, second)[:1000])
	})
}

func TestConsumersThatCannotAgreeOnADeadWorkersLastRoundFail(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		doomed, sound := newNode(t), newNode(t)
		f := doomed.serve(counting{end: 1, pause: time.Hour}, ServeOptions{Consumers: 2})
		sound.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
		a, b := newNode(t).read(consumer(0), doomed, sound), newNode(t).read(consumer(1), doomed, sound)
		stepTogether(a, b, 1)

		// The worker dies having sent one consumer a delivery that it never sends the other.
		f.mu.Lock()
		r := f.policies[""].(*rounds)
		r.consumers[0].send(header{skip: 1}, nil)
		sent := r.consumers[0].sent
		f.mu.Unlock()
		testkit.Eventually(t, func() bool {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.lockstep.merge(maxSkip)
			return a.workers[0].upstream.begun == sent
		})
		doomed.vanish()
		for _, r := range []testReader{a, b} {
			testkit.Eventually(t, func() bool {
				r.mu.Lock()
				defer r.mu.Unlock()
				return r.workers[0].upstream.failure() != nil
			})
			_, err := r.readUpTo(-1)
			assert.ErrorContains(t, err, "cannot go on in step")
		}
	})
}

func TestAConsumerThatAloneLosesAWorkerIsNotKeptWaiting(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		far, near, n := newNode(t), newNode(t), newNode(t)
		far.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
		near.serve(counting{end: 2}, ServeOptions{Consumers: 2})
		cutOff, other := n.read(consumer(0), far, near), newNode(t).read(consumer(1), far, near)
		stepTogether(cutOff, other, 5)
		require.NoError(t, rpctest.Connect(t, n.hub, far.hub).Peer().Link().Unlink(t.Context(), false))
		_, err := cutOff.readUpTo(-1)
		assert.ErrorContains(t, err, "the others still reach it")
		_, err = other.readUpTo(-1)
		assert.ErrorContains(t, err, "consumer 0 at")
	})
}
