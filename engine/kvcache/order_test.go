package kvcache_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine"
	"podlink/engine/kvcache"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func newValvedPair(t *testing.T) (*pair, *rpctest.Valve) {
	p := &pair{near: newNode(t, engine.Options{Fabric: "tcp"}), far: newNode(t, engine.Options{Fabric: "tcp", Listen: "127.0.0.1:0"})}
	valve := rpctest.NewValve(t, p.far.Address())
	var err error
	p.peer, err = p.near.Link(t.Context(), valve.Address())
	require.NoError(t, err)
	return p, valve
}

// pullLayers starts to pull some layers of the hold "r", which has all blocks.
func (p *pair) pullLayers(t *testing.T, near cache, first, end int, keep bool) *kvcache.Transfer {
	request := near.everything()
	request.RemoteBlocks, request.Layers = nil, kvcache.Layers{First: first, End: end}
	transfer, err := p.near.Caches().PullHeld(p.peer, "r", request, keep)
	require.NoError(t, err)
	return transfer
}

func (p *pair) holdAll(t *testing.T, far cache) {
	require.NoError(t, p.far.Caches().Hold("r", far.Cache, firstBlocks(far.Layout().Blocks()), testkit.Timeout, nil))
}

func TestAHoldEndsOnlyAfterThePeersEarlierPulls(t *testing.T) {
	const layers = 32
	onEveryPath(t, func(t *testing.T, p *pair) {
		near, far := p.heldCaches(t, bytesLayout(layers, 4, 32<<10))
		for round, reason := range []kvcache.Reason{kvcache.Pulled, kvcache.Declined, kvcache.Pulled, kvcache.Declined} {
			far.scramble(uint64(round))
			p.holdAll(t, far)
			pulls := []*kvcache.Transfer{p.pullLayers(t, near, 0, layers/2, true)}
			for layer := layers / 2; layer < layers; layer++ {
				pulls = append(pulls, p.pullLayers(t, near, layer, layer+1, layer < layers-1 || reason == kvcache.Declined))
			}
			if reason == kvcache.Declined {
				require.NoError(t, p.near.Caches().Decline(t.Context(), p.peer, "r"))
			}
			for _, pull := range pulls {
				require.NoError(t, pull.Err())
			}
			require.True(t, near.equals(far.data))
			require.Equal(t, released("r", reason), nextEvent(t, p.far))
		}
	})
}

func TestAHoldIsKeptIfAnEarlierPullFailsToBringItsLayers(t *testing.T) {
	p, valve := newValvedPair(t)
	near, far := p.heldCaches(t, bytesLayout(4, 1, 48<<10)) // one layer passes a shut valve
	far.scramble(1)
	p.holdAll(t, far)
	open := valve.Shut()
	defer open()
	early, last := p.pullLayers(t, near, 0, 3, true), p.pullLayers(t, near, 3, 4, false)
	early.Cancel()
	testkit.RequireCode(t, status.Aborted, last.Err(), "an earlier pull", "the hold is kept", "cancelled")
	require.Equal(t, 1, p.far.Caches().Stats().Holds)

	// A pull that has all the lost layers itself goes on.
	early, last = p.pullLayers(t, near, 0, 3, true), p.pullLayers(t, near, 0, 4, false)
	early.Cancel()
	open()
	require.NoError(t, last.Err())
	require.True(t, near.equals(far.data))
	require.Equal(t, released("r", kvcache.Pulled), nextEvent(t, p.far))
}

func TestAPullThatWaitsForEarlierOnesCanBeCancelled(t *testing.T) {
	p, valve := newValvedPair(t)
	near, far := p.heldCaches(t, bytesLayout(4, 1, 48<<10))
	p.holdAll(t, far)
	open := valve.Shut()
	defer open()
	early, last := p.pullLayers(t, near, 0, 3, true), p.pullLayers(t, near, 3, 4, false)
	last.Cancel()
	testkit.RequireCode(t, status.Cancelled, last.Err())
	open()
	require.NoError(t, early.Err())
	require.Equal(t, 1, p.far.Caches().Stats().Holds)
}
