package kvcache_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine"
	"podlink/engine/kvcache"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestTheFirstCallAfterARestartReachesTheNewIncarnation(t *testing.T) {
	layout := bytesLayout(1, 2, 64)
	for name, call := range map[string]func(t *testing.T, p *pair, near cache, old *kvcache.Remote){
		"open": func(t *testing.T, p *pair, _ cache, _ *kvcache.Remote) {
			_, err := p.remote(t, "kv").Describe(t.Context())
			require.NoError(t, err)
		},
		"pull": func(t *testing.T, p *pair, near cache, _ *kvcache.Remote) {
			require.NoError(t, outcome(p.remote(t, "kv").Pull(near.everything())))
		},
		"pull of a hold": func(t *testing.T, p *pair, near cache, _ *kvcache.Remote) {
			require.NoError(t, outcome(p.pullHeld("r", near, 0, 1)))
		},
		"decline": func(t *testing.T, p *pair, _ cache, _ *kvcache.Remote) {
			require.NoError(t, p.near.Caches().Decline(t.Context(), p.peer, "r"))
		},
		"hold for the peer": func(t *testing.T, p *pair, near cache, _ *kvcache.Remote) {
			require.NoError(t, p.near.Caches().Hold("own", near.Cache, []int64{0}, testkit.Timeout, p.peer))
			require.NoError(t, p.near.Caches().Decline(t.Context(), p.peer, "r"))
			require.True(t, p.near.Caches().Withdraw("own"), "the hold ended with the old incarnation")
		},
		"stale pull": func(t *testing.T, _ *pair, near cache, old *kvcache.Remote) {
			testkit.RequireCode(t, status.FailedPrecondition, outcome(old.Pull(near.everything())), "stale", "restarted")
		},
		"stale push": func(t *testing.T, _ *pair, near cache, old *kvcache.Remote) {
			push, err := old.Push(near.everything())
			testkit.RequireCode(t, status.FailedPrecondition, outcome(push, err), "stale", "restarted")
			require.True(t, push.Fenced())
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t, "tcp", false)
			near, _, old := p.caches(t, layout)
			require.NoError(t, outcome(old.Pull(near.everything())))
			address := p.far.Address()
			require.NoError(t, p.far.Links().StopListening())
			p.cut()
			for range 8 { // until the pause between two dials is long
				require.False(t, p.peer.Link().AwaitReturn(t.Context()))
			}

			p.far = newNode(t, engine.Options{Fabric: "tcp"})
			p.holdAll(t, p.addCache(t, p.far, "kv", layout, kvcache.ReadWrite))
			_, err := p.far.Links().Listen(address)
			require.NoError(t, err)
			call(t, p, near, old)
		})
	}
}

func TestTheWaitForALostPeerFollowsThePeerTimeout(t *testing.T) {
	p := &pair{near: testkit.Must(engine.NewNode(engine.Options{PeerTimeout: 600 * time.Millisecond})), far: newNode(t, engine.Options{Listen: "127.0.0.1:0"})}
	defer p.near.Close()
	p.peer = testkit.Must(p.near.Link(t.Context(), p.far.Address()))
	p.far.Close()
	testkit.Eventually(t, func() bool { return p.peer.Current() == nil })
	near := p.addCache(t, p.near, "", bytesLayout(1, 1, 1), kvcache.ReadWrite)
	request := kvcache.NewRequest(near.Cache, []int64{0}, []int64{0})
	require.Equal(t, kvcache.DefaultTimeout, request.Timeout)
	testkit.RequireCode(t, status.Unavailable, outcome(p.remote(t, "kv").Pull(request)), "did not come back within 300ms")
}
