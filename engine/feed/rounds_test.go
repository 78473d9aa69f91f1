package feed

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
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
	rpctest.OnEveryFabric(t, func(t *testing.T, fabric string) {
		sources := []counting{
			{end: 9002}, {next: 12000, end: 12100, size: large}, {next: 15000, end: 15009, pause: 20 * time.Millisecond}, {},
		}
		var workers []*node
		var feeds []*Feed
		for _, source := range sources {
			workers = append(workers, newNode(t, fabric))
			feeds = append(feeds, workers[len(workers)-1].serve(source, ServeOptions{Consumers: 3}))
		}
		var readers []testReader
		for i := range 3 {
			n := newNode(t, fabric)
			keepCutting(t, n, workers[i])
			readers = append(readers, n.read(consumer(i), slices.Concat(workers[i:], workers[:i])...))
		}
		steps := restOfAll(readers...)
		requireInStep(t, steps...)
		assert.Equal(t, slices.Concat(span(0, 9000), span(12000, 12099), span(15000, 15009)), sorted(steps...))
		for i, dropped := range []int64{2, 1, 0, 0} {
			require.NoError(t, feeds[i].Wait(soon(t), 3))
			assert.Equal(t, dropped, feeds[i].Stats().Dropped)
		}
	})
}

func stepTogether(a, b testReader, steps int) (first, second []int) {
	for range steps {
		first, second = append(first, a.some(1)...), append(second, b.some(1)...)
	}
	return first, second
}

func TestAWorkerWithNoRoundIsPassedOver(t *testing.T) {
	stuck, fast, n := newNode(t, "shm"), newNode(t, "shm"), newNode(t, "shm")
	stuck.serve(counting{end: 1, pause: time.Hour}, ServeOptions{Consumers: 2})
	fast.serve(counting{end: 4000}, ServeOptions{Consumers: 2})
	first, second := stepTogether(n.read(consumer(0), stuck, fast), n.read(consumer(1), stuck, fast), 2000)
	requireInStep(t, first, second)
}

func TestAConsumerThatLeavesIsNamedAndANewSetGoesOn(t *testing.T) {
	w, n := newNode(t, "shm"), newNode(t, "shm")
	f := w.serve(counting{end: 100_000}, ServeOptions{Consumers: 2})
	a, b := n.read(consumer(0), w), n.read(consumer(1), w)
	stepTogether(a, b, 10)
	b.some(1)
	b.Close()
	assert.Equal(t, []int{20}, a.some(1), "the round that the other has begun is still served")
	ahead, err := a.readUpTo(-1)
	assert.Equal(t, status.Aborted, status.CodeOf(err))
	assert.ErrorContains(t, err, "consumer 1 at")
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
}

func TestADeadConsumerIsNamed(t *testing.T) {
	w, doomed := newNode(t, "tcp"), newNode(t, "tcp")
	w.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
	survivor := newNode(t, "tcp").read(consumer(0), w)
	doomed.read(consumer(1), w).some(1)
	doomed.vanish()
	_, err := survivor.readUpTo(-1)
	assert.ErrorContains(t, err, "consumer 1 at")
}

func TestConsumersMustDifferInIndexAndAgreeOnWorkers(t *testing.T) {
	w1, w2, n := newNode(t, "shm"), newNode(t, "shm"), newNode(t, "shm")
	f := w1.serve(counting{end: 10}, ServeOptions{Consumers: 2})
	w2.serve(counting{end: 10}, ServeOptions{Consumers: 2})
	both := n.read(consumer(0), w1, w2)
	eventually(t, func() bool { return f.Stats().Readers == 1 })
	_, err := n.read(consumer(0), w1).readUpTo(1)
	assert.ErrorContains(t, err, "consumer 0 is reading already")

	for _, r := range []testReader{n.read(consumer(1), w1), both} {
		_, err = r.readUpTo(1)
		assert.ErrorContains(t, err, "different sets of workers")
	}
}

func TestConsumersGoOnInStepWithoutADeadWorker(t *testing.T) {
	doomed, sound := newNode(t, "tcp"), newNode(t, "tcp")
	doomed.serve(counting{next: 10000, end: 1 << 40}, ServeOptions{Consumers: 2})
	sound.serve(counting{end: 1000}, ServeOptions{Consumers: 2})
	a, b := newNode(t, "tcp").read(consumer(0), doomed, sound), newNode(t, "tcp").read(consumer(1), doomed, sound)
	first, second := stepTogether(a, b, 50)
	doomed.vanish()
	eventually(t, func() bool { return a.Losses() == 1 && b.Losses() == 1 })

	others := make(chan []int)
	go func() {
		numbers, _ := b.readUpTo(-1)
		others <- numbers
	}()
	numbers, err := a.readUpTo(-1)
	assert.ErrorContains(t, err, "was lost")
	first, second = append(first, numbers...), append(second, <-others...)
	requireInStep(t, first, second)
	assert.Equal(t, span(0, 1000), sorted(first, second)[:1000])
}

func TestConsumersThatCannotAgreeOnADeadWorkersLastRoundFail(t *testing.T) {
	doomed, sound := newNode(t, "tcp"), newNode(t, "tcp")
	f := doomed.serve(counting{end: 1, pause: time.Hour}, ServeOptions{Consumers: 2})
	sound.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
	a, b := newNode(t, "tcp").read(consumer(0), doomed, sound), newNode(t, "tcp").read(consumer(1), doomed, sound)
	stepTogether(a, b, 1)

	// The worker dies having sent one consumer a delivery that it never sends the other.
	f.mu.Lock()
	r := f.policies[""].(*rounds)
	r.seats[0].send(label{skip: 1}, nil)
	sent := r.seats[0].sent
	f.mu.Unlock()
	eventually(t, func() bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.lockstep.merge(maxSkip)
		return a.workers[0].upstream.begun == sent
	})
	doomed.vanish()
	for _, r := range []testReader{a, b} {
		eventually(t, func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.workers[0].upstream.failure() != nil
		})
		_, err := r.readUpTo(-1)
		assert.ErrorContains(t, err, "cannot go on in step")
	}
}

func TestAConsumerThatAloneLosesAWorkerIsNotKeptWaiting(t *testing.T) {
	far, near, n := newNode(t, "tcp"), newNode(t, "tcp"), newNode(t, "tcp")
	far.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
	near.serve(counting{end: 2}, ServeOptions{Consumers: 2})
	cutOff, other := n.read(consumer(0), far, near), newNode(t, "tcp").read(consumer(1), far, near)
	stepTogether(cutOff, other, 5)
	require.NoError(t, rpctest.Connect(t, n.hub, far.hub).Peer().Link().Unlink(t.Context(), false))
	_, err := cutOff.readUpTo(-1)
	assert.ErrorContains(t, err, "the others still reach it")
	_, err = other.readUpTo(-1)
	assert.ErrorContains(t, err, "consumer 0 at")
}
