package dataset

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/tcp"
	"podlink/engine/rpc/rpctest"
	"podlink/tests/testkit"
)

// awaitWorker waits for a condition on a reader's only worker.
func awaitWorker(t *testing.T, d *Dataset, condition func(*worker) bool) {
	t.Helper()
	testkit.Eventually(t, func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		return condition(d.workers[0])
	})
}

func TestAWorkerThatWasOnlyOutOfReachIsNotBlamedOnABatch(t *testing.T) {
	made := make(chan struct{})
	from := source{length: 1, before: func(ctx context.Context, _ label) error {
		select {
		case <-made:
		case <-ctx.Done():
		}
		return nil
	}}
	hasty := rpctest.Options{PeerTimeout: time.Second}
	only := newNodeAt(t, tcp.Name, hasty).serve(from)
	d := newNodeAt(t, tcp.Name, hasty).open(Options{}, only)
	p := d.Begin()
	for range fatalDeaths {
		awaitWorker(t, d, func(w *worker) bool { return w.state == reading && w.owed > 0 })
		only.crash()
		awaitWorker(t, d, func(w *worker) bool { return w.state == connecting })
		require.NoError(t, only.hub.Listen(only.address))
	}
	close(made)
	awaitWorkers(t, d, 1)
	assert.Equal(t, from.all(0), rest(t, p))
}

func TestADeathCountsOnlyAgainstTheBatchesThatWereOwed(t *testing.T) {
	from := source{lengths: []int64{10}}
	d := newNode(t, tcp.Name).open(Options{Prefetch: 2})
	p := d.Begin()
	var got []label
	// Each worker makes one batch more than the last, and dies. The first never owed the third batch.
	for at, owed := range []int{2, 2, 1} {
		stuck, mortal := label{at: int64(at)}, from
		mortal.before = func(ctx context.Context, l label) error {
			if l == stuck {
				return hang(ctx, l)
			}
			return nil
		}
		next := newNode(t, tcp.Name).serve(mortal)
		require.NoError(t, d.SetAddresses([]string{next.address}))
		got = append(got, take(t, p, at-len(got))...)
		awaitWorker(t, d, func(w *worker) bool { return w.owed >= owed && slices.Contains(next.madeIn(0), stuck) })
		next.crash()
		testkit.Eventually(t, func() bool { return p.Losses() == at+1 })
	}
	require.NoError(t, d.SetAddresses([]string{newNode(t, tcp.Name).serve(from).address}))
	assert.Equal(t, from.all(0), append(got, rest(t, p)...))
}

func TestAWorkerThatDiesBeforeItGetsASuspectBatchIsNotBlamedOnIt(t *testing.T) {
	d := &Dataset{}
	suspect := &track{pass: &Pass{dataset: d}, split: -1, limit: 1}
	(&attempt{track: suspect, worker: &worker{dataset: d}, orders: 1, owed: 1}).charge(&loss{confirmed: true})
	last := &attempt{track: suspect, orders: 1, owed: 1, deaths: 1, alone: true}
	last.charge(&loss{confirmed: true})
	assert.False(t, suspect.isKiller())
	last.greeted = true
	last.charge(&loss{confirmed: true})
	assert.True(t, suspect.isKiller())
}
