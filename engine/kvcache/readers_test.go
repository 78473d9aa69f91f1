package kvcache_test

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine"
	"podlink/engine/kvcache"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

// anotherReader links a new node to the same owner.
func (p *pair) anotherReader(t *testing.T) *pair {
	other := &pair{near: newNode(t, engine.Options{Fabric: "tcp"}), far: p.far}
	other.peer = testkit.Must(testkit.Must(other.near.Caches().StartLink(p.far.Address(), testkit.Timeout)).Peer())
	return other
}

func (p *pair) pullNothing(key string, options kvcache.Options) (*kvcache.Transfer, error) {
	return p.near.Caches().PullHeldParts(p.peer, key, nil, options)
}

func (p *pair) decline(key string, options kvcache.Options) error {
	return outcome(p.near.Caches().StartDecline(p.peer, key, options))
}

// awaitRequests returns once the owner has got that many more requests than before.
func (p *pair) awaitRequests(t *testing.T, before, more int64) {
	testkit.Eventually(t, func() bool { return counter(p.far, "rpc_requests_total") >= before+more })
}

func TestAHoldOfSeveralCachesEndsInOneEvent(t *testing.T) {
	onEveryPath(t, func(t *testing.T, p *pair) {
		nearA, farA := p.heldCaches(t, bytesLayout(1, 4, 2))
		nearB, farB := p.heldCaches(t, bytesLayout(2, 4, 3))
		farA.scramble(1)
		farB.scramble(2)
		hold := func() {
			require.NoError(t, p.far.Caches().HoldAll(0, "r", []kvcache.Held{{Cache: farA.Cache, Blocks: []int64{3}}, {Cache: farB.Cache, Blocks: []int64{2, 1}}}, testkit.Timeout, nil))
		}
		pull := func(parts ...kvcache.Part) error {
			return outcome(p.near.Caches().PullHeldParts(p.peer, "r", parts, kvcache.Options{}))
		}
		a, b := kvcache.Part{Local: nearA.Cache, LocalBlocks: []int64{0}}, kvcache.Part{Local: nearB.Cache, LocalBlocks: []int64{0}, Select: []int64{1}}
		hold()
		require.Equal(t, []int{1, 2}, testkit.Must(testkit.Must(p.near.Caches().StartClaim(p.peer, "r", kvcache.Options{})).HeldBlocks()))
		testkit.RequireCode(t, status.InvalidArgument, pull(a), "the hold has 2 caches, and the pull does not say which")
		testkit.RequireCode(t, status.OutOfRange, pull(b, a), "part 0", "position 1 is selected, but the hold has 1 blocks")
		testkit.RequireCode(t, status.OutOfRange, pull(kvcache.Part{Local: nearA.Cache, HeldCache: 3}), "only 2 caches")
		require.NoError(t, pull(a, b))
		require.Equal(t, [][]byte{farA.data[0][6:8], farB.data[1][3:6]}, [][]byte{nearA.data[0][:2], nearB.data[1][:3]})
		require.Equal(t, released("r", kvcache.Pulled), nextEvent(t, p.far))

		hold()
		farB.Close()
		require.Equal(t, released("r", kvcache.Withdrawn), nextEvent(t, p.far))
		require.Zero(t, p.far.Caches().Stats().UnreadEvents)
	})
}

func TestHeldCachesAreFoundByTheirNames(t *testing.T) {
	p := newPair(t, "shm", true)
	near, far := map[string]cache{}, []kvcache.Held{}
	for i, name := range []string{"a", "b"} {
		near[name] = p.addCache(t, p.near, name, bytesLayout(1, 1, 1), kvcache.ReadWrite)
		held := p.addCache(t, p.far, name, bytesLayout(1, 1, 1), kvcache.ReadWrite)
		held.fill(byte(i + 1))
		far = append(far, kvcache.Held{Cache: held.Cache, Blocks: []int64{0}})
	}
	require.NoError(t, p.far.Caches().HoldAll(0, "r", far, testkit.Timeout, nil))
	part := func(c cache) kvcache.Part { return kvcache.Part{Local: c.Cache, LocalBlocks: []int64{0}} }
	nameless := p.addCache(t, p.near, "", bytesLayout(1, 1, 1), kvcache.ReadWrite)
	err := outcome(p.near.Caches().PullHeldParts(p.peer, "r", []kvcache.Part{part(near["b"]), part(nameless)}, kvcache.Options{}))
	testkit.RequireCode(t, status.InvalidArgument, err, "does not say which")
	require.NoError(t, outcome(p.near.Caches().PullHeldParts(p.peer, "r", []kvcache.Part{part(near["b"]), part(near["a"])}, kvcache.Options{})))
	require.Equal(t, []byte{1, 2}, []byte{near["a"].data[0][0], near["b"].data[0][0]})
}

func TestAHoldWaitsForAllItsReaders(t *testing.T) {
	p := newPair(t, "tcp", false)
	near, far := p.heldCaches(t, bytesLayout(1, 4, 2))
	two, owner := kvcache.Options{Readers: 2}, p.far.Caches()

	p.holdAll(t, far)
	first := p.anotherReader(t)
	require.NoError(t, outcome(first.pullNothing("r", two)))
	first.near.Close() // a reader that is done may leave
	require.NoError(t, outcome(p.pullNothing("r", kvcache.Options{Readers: 2, Keep: true})))
	require.Error(t, outcome(p.near.Caches().PullHeldParts(p.peer, "r", []kvcache.Part{{Local: near.Cache}}, two)))
	require.Equal(t, 1, owner.Stats().Holds, "neither a pull that keeps the hold nor one that fails is a reader")
	require.NoError(t, outcome(p.pullNothing("r", kvcache.Options{})))
	require.Equal(t, released("r", kvcache.Pulled), nextEvent(t, p.far))

	p.holdAll(t, far)
	require.NoError(t, p.decline("r", two))
	require.NoError(t, outcome(p.pullNothing("r", two)))
	require.Equal(t, released("r", kvcache.Declined), nextEvent(t, p.far))

	p.holdAll(t, far)
	require.NoError(t, outcome(p.pullNothing("r", two)))
	second := p.anotherReader(t)
	testkit.Must(second.near.Caches().Claim(t.Context(), second.peer, "r"))
	second.near.Close()
	require.Equal(t, released("r", kvcache.PeerDied), nextEvent(t, p.far))
}

func TestAnEarlyPullWaitsForItsHold(t *testing.T) {
	onEveryPath(t, func(t *testing.T, p *pair) {
		near, far := p.heldCaches(t, bytesLayout(1, 1, 64))
		far.scramble(1)
		parts, early := []kvcache.Part{{Local: near.Cache, LocalBlocks: []int64{0}}}, kvcache.Options{Early: true}
		before := counter(p.far, "rpc_requests_total")
		cancelled, pull := testkit.Must(p.pullNothing("other", early)), testkit.Must(p.near.Caches().PullHeldParts(p.peer, "r", parts, early))
		p.awaitRequests(t, before, 2)
		p.cut()
		cancelled.Cancel()
		require.False(t, pull.IsDone())
		p.holdAll(t, far)
		require.NoError(t, pull.Err())
		require.True(t, near.equals(far.data))
		require.Equal(t, released("r", kvcache.Pulled), nextEvent(t, p.far))

		testkit.RequireCode(t, status.Aborted, outcome(p.pullNothing("r", early)), "pulled already")
		testkit.RequireCode(t, status.DeadlineExceeded, outcome(p.pullNothing("never", kvcache.Options{Early: true, Timeout: time.Millisecond})))
		waiting := testkit.Must(p.pullNothing("never", early))
		p.near.Close()
		testkit.RequireCode(t, status.FailedPrecondition, waiting.Err(), "the node is closed")
	})
}

func TestAnEarlyDeclineIsRememberedOnce(t *testing.T) {
	p := newPair(t, "tcp", false)
	_, far := p.heldCaches(t, bytesLayout(1, 1, 1))
	other, early := p.anotherReader(t), kvcache.Options{Early: true}
	testkit.RequireCode(t, status.NotFound, p.decline("r", kvcache.Options{}))

	before := counter(p.far, "rpc_requests_total")
	waiting := testkit.Must(other.pullNothing("r", early))
	p.awaitRequests(t, before, 1)
	require.NoError(t, p.decline("r", early))
	testkit.RequireCode(t, status.Aborted, waiting.Err(), "was declined")
	p.holdAll(t, far)
	require.Equal(t, released("r", kvcache.Declined), nextEvent(t, p.far))
	p.holdAll(t, far)
	require.True(t, p.far.Caches().Withdraw("r"), "the next hold with that key stands")
	nextEvent(t, p.far)

	early.Readers = 2
	require.NoError(t, p.decline("shared", early))
	waiting = testkit.Must(other.pullNothing("shared", early))
	require.NoError(t, p.far.Caches().Hold("shared", far.Cache, nil, testkit.Timeout, nil))
	require.NoError(t, waiting.Err())
	require.Equal(t, released("shared", kvcache.Declined), nextEvent(t, p.far))
}

func TestARenewalLengthensALeaseAndNeverShortensIt(t *testing.T) {
	p := newPair(t, "shm", false)
	_, far := p.heldCaches(t, bytesLayout(1, 1, 1))
	owner := p.far.Caches()
	// The lease grows until the renewal has come in time.
	for lease := 5 * time.Millisecond; ; lease *= 2 {
		require.NoError(t, owner.Hold("renewed", far.Cache, nil, lease, nil))
		require.NoError(t, owner.Hold("witness", far.Cache, nil, 2*lease, nil))
		require.NoError(t, outcome(p.near.Caches().Renew(p.peer, []string{"unknown", "renewed"}, 8*lease, 0)))
		require.NoError(t, outcome(p.near.Caches().Renew(p.peer, []string{"renewed"}, time.Nanosecond, 0)))
		first, second := nextEvent(t, p.far), nextEvent(t, p.far)
		require.Equal(t, []kvcache.Reason{kvcache.Expired, kvcache.Expired}, []kvcache.Reason{first.Reason, second.Reason})
		if first.Key == "witness" {
			break
		}
		require.Less(t, lease, 2*time.Second, "a renewal has no effect")
	}
	testkit.RequireCode(t, status.InvalidArgument, outcome(p.near.Caches().Renew(p.peer, nil, 0, 0)), "lease")
}

func TestErrandsReturnAtOnceAndCanBeCancelled(t *testing.T) {
	p := newPair(t, "tcp", false)
	silent := testkit.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer silent.Close()
	service, early := p.near.Caches(), kvcache.Options{Early: true}
	link, pull := testkit.Must(service.StartLink(silent.Addr().String(), 0)), testkit.Must(p.pullNothing("r", early))
	decline := testkit.Must(service.StartDecline(p.peer, "r", early)) // it waits for the pull
	for _, errand := range []*kvcache.Transfer{link, testkit.Must(service.StartClaim(p.peer, "r", early)), decline, pull} {
		errand.Cancel()
		testkit.RequireCode(t, status.Cancelled, errand.Err())
	}
	testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(link.Peer()))
	require.Zero(t, service.Stats().Transfers)

	renewal := testkit.Must(service.Renew(p.peer, nil, time.Hour, 0))
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(renewal.Peer()), "did not start a link")
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(renewal.HeldBlocks()), "did not start a claim")
}
