package dataset

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/tcp"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

// largeFirst is a split whose first batch takes a lane for large messages, and whose others do not.
type largeFirst struct {
	pool *memory.Pool
	at   int64
}

func (it *largeFirst) Next(context.Context) (tensor.Batch, error) {
	size := 0
	switch it.at {
	case 0:
		size = 1 << 20
	case 1000:
		return tensor.Batch{}, taskrunner.ErrEnd
	}
	it.at++
	return labelled(it.pool, label{at: it.at - 1}, size)
}

func (*largeFirst) Close() {}

func TestBatchesThatOvertakeAnotherCountAgainstThePrefetch(t *testing.T) {
	const prefetch = 4
	worker := newNode(t, tcp.Name)
	served := testkit.Must(worker.ServeSplits("data", ServeOptions{Spec: Spec{Count: 1}}, func(_ context.Context, r Request) (taskrunner.Iterator, error) {
		return &largeFirst{pool: r.Pool}, nil
	}))
	valve := rpctest.NewValve(t, worker.hub.Address())
	d := testkit.Must(newNode(t, tcp.Name).Open("data", []string{valve.Address()}, Options{Prefetch: prefetch}))
	awaitWorkers(t, d, 1)
	reopen := valve.Shut()
	defer reopen()
	p := d.Begin()
	testkit.Eventually(t, func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		return len(p.tracks[0].early) > 0 && d.workers[0].owed == 1 || served.Stats().Made > prefetch
	})
	require.EqualValues(t, prefetch, served.Stats().Made)
	reopen()
	assert.Equal(t, source{lengths: []int64{1000}}.all(0), rest(t, p))
}

func TestALargePrefetchLeavesTheLinkRoomForCalls(t *testing.T) {
	onBothKinds(t, 2*rpc.MaxCalls, func(t *testing.T, from source) {
		from.before = hang
		d := open(t, Options{Prefetch: MaxPrefetch}, serve(t, from))
		p := d.Begin()
		d.mu.Lock()
		defer d.mu.Unlock()
		assert.Equal(t, maxOrders, d.workers[0].session.Stats().CallsInFlight)
		for _, each := range p.tracks {
			require.NoError(t, each.failure)
		}
	})
}
