package pod

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func newNodeWith(t *testing.T, fabricName string, options rpctest.Options) *Service {
	s := NewService(rpctest.NewHub(t, fabricName, options))
	t.Cleanup(s.Close)
	return s
}

func newNode(t *testing.T, fabricName string) *Service {
	return newNodeWith(t, fabricName, rpctest.Options{})
}

func (s *Service) counter(name string) int64 { return s.hub.Metrics().Counter(name).Value() }

// lookups is a node that serves a cache, and a client of it on another.
type lookups struct {
	*Client
	t          *testing.T
	server     *server
	host, node *Service
}

func newLookups(t *testing.T, fabricName string, budget int64) lookups {
	l := lookups{t: t, host: newNode(t, fabricName), node: newNode(t, fabricName)}
	testkit.Must(l.host.Host([]int32{1}, 1<<40))
	l.server = l.host.server.Load()
	l.Client = testkit.Must(l.node.NewClient(l.host.hub.Address(), budget, time.Minute))
	return l
}

func (l lookups) get(key string) (Program, error) {
	return l.Lookup(l.t.Context(), Query{ProtoKey: key + ":0", Target: Main})
}

func (l lookups) fetched() int64 { return l.node.counter("pod_fetches_total") }

// block fills the server's quota, so that large fetches wait.
func (l lookups) block() (unblock func()) {
	return testkit.Must(l.server.quota.acquire(l.t.Context(), "blocker", DefaultMemoryQuota))
}

func TestProgramsOfEverySizeArriveWithTheirMetadata(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		l := newLookups(t, fabricName, 0)
		for i, size := range []int{0, 1, pieceBytes - 3, pieceBytes - 2, 3 * pieceBytes, shareableBytes + 12345} {
			code := testkit.RandomBytes(size)
			ref := testkit.Must(l.server.cache.CompileIfKeyAbsent(t.Context(), Key{Prefix: string(rune('a' + i))}, func(k *Compilation) error {
				return errors.Join(k.Add(Main, program("core 0")), k.Add(Main, testkit.Must(NewProgram(code, []byte("hlo"), true))))
			}))
			for _, q := range []Query{{ProtoKey: ref.ProtoKey(1), Target: Main}, {ByUID: true, UID: ref.UID(), Core: 1, Target: Main}} {
				p := testkit.Must(l.Lookup(t.Context(), q))
				assert.Equal(t, "hlo", string(p.Metadata().Bytes()))
				assert.True(t, p.MayModifyVariables)
				assert.False(t, p.IsEmpty())
				assert.True(t, string(code) == codeOf(p, nil), "%d bytes", size)
			}
			ref.Release()
		}
		assert.Equal(t, fabricName != "tcp", l.node.counter("pod_fetched_without_copy_bytes_total") > 2*shareableBytes)
		testkit.Eventually(t, func() bool { return l.server.leases.count() == 0 })
	})
}

func TestVariantsAreCachedByTargetAndAMissingOneIsEmpty(t *testing.T) {
	l := newLookups(t, "tcp", 100)
	testkit.Must(l.server.cache.CompileIfKeyAbsent(t.Context(), Key{Prefix: "k"}, func(k *Compilation) error {
		return errors.Join(k.Add(Main, program("main")), k.Add(Unsharding, program("unshard")))
	})).Release()
	for range 2 {
		assert.Equal(t, "main", codeOf(l.get("k")))
		assert.Equal(t, "unshard", codeOf(l.Lookup(t.Context(), Query{ProtoKey: "k:0", Target: Unsharding})))
		assert.True(t, testkit.Must(l.Lookup(t.Context(), Query{ProtoKey: "k:0", Target: Sharding})).IsEmpty())
	}
	assert.EqualValues(t, 3, l.fetched())
	assert.Equal(t, ClientStats{BudgetBytes: 100, Programs: 3, Bytes: 11}, l.Stats())
}

func TestTheServersErrors(t *testing.T) {
	l := newLookups(t, "tcp", 100)
	uid := put(t, l.server.cache, "k", "x")
	begin(t, l.server.cache, "compiling")
	untouched := testkit.Must(unix.Mmap(-1, 0, 2<<30, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	testkit.Must(l.server.cache.CompileIfKeyAbsent(t.Context(), Key{Prefix: "2 GiB"}, func(k *Compilation) error {
		return k.Add(Main, watchedProgram(untouched, func() { _ = unix.Munmap(untouched) }))
	})).Release()

	session := rpctest.Connect(t, l.node.hub, l.host.hub)
	for q, want := range map[Query]status.Code{
		{ProtoKey: "other:0", Target: Main}:            status.NotFound,
		{ProtoKey: "compiling:0", Target: Main}:        status.NotFound,
		{ByUID: true, UID: uid + 1, Target: Main}:      status.NotFound,
		{ByUID: true, UID: uid, Core: 1, Target: Main}: status.NotFound,
		{ProtoKey: "k:0"}:                              status.InvalidArgument,
		{ProtoKey: "k:0", Target: 4}:                   status.InvalidArgument,
		{Target: Main}:                                 status.Internal,
		{ProtoKey: "2 GiB:0", Target: Main}:            status.Internal,
	} {
		testkit.RequireCode(t, want, testkit.ErrOf(l.Lookup(t.Context(), q)))
		testkit.RequireCode(t, want, testkit.ErrOf(getMethod.Call(t.Context(), session, q)))
	}
	assert.EqualValues(t, 3, l.server.cache.Stats().Compilations, "a look-up never compiles")

	put(t, l.server.cache, "other", "now there")
	assert.Equal(t, "now there", codeOf(l.get("other")), "errors are not cached")
}

func TestTheClientEvictsTheLeastRecentlyUsedButNotWhatIsInUse(t *testing.T) {
	l := newLookups(t, "tcp", 2)
	for _, key := range []string{"a", "b", "c", "too large"} {
		put(t, l.server.cache, key, key)
	}
	retained := testkit.Must(l.get("b"))
	for _, step := range []struct {
		key         string
		wantFetches int64
	}{{"a", 2}, {"b", 2}, {"a", 2}, {"c", 3}, {"a", 3}, {"b", 4}, {"too large", 5}, {"too large", 5}, {"b", 6}} {
		assert.Equal(t, step.key, codeOf(l.get(step.key)))
		assert.Equal(t, step.wantFetches, l.fetched(), "after %q", step.key)
	}
	l.Close()
	assert.Equal(t, "b", codeOf(retained, nil))
	testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(l.get("b")))
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(l.node.NewClient(l.address, -1, 0)))
}

func TestACopyOutlivesTheServersEntryButNotTheServersRestart(t *testing.T) {
	l := newLookups(t, "tcp", 100)
	uid := put(t, l.server.cache, "k", "first incarnation")
	codeOf(l.get("k"))
	require.NoError(t, l.server.cache.MarkEntryForEviction(uid))
	assert.Equal(t, "first incarnation", codeOf(l.get("k")))

	first := l.current()
	l.host.Close()
	l.host.hub.Close()
	<-first.Context().Done()
	reborn := newNodeWith(t, "tcp", rpctest.Options{Listen: l.address})
	testkit.Must(reborn.Host([]int32{1}, 100))
	put(t, reborn.server.Load().cache, "k", "second incarnation")
	testkit.Must(l.session(t.Context()))
	assert.Equal(t, "second incarnation", codeOf(l.get("k")))
	assert.EqualValues(t, 1, l.node.counter("pod_host_restarts_total"))
}

func TestASlowFetchIsSharedCancellableAndDelaysNobody(t *testing.T) {
	l := newLookups(t, "tcp", 1<<30)
	large := string(testkit.RandomBytes(2 * pieceBytes))
	put(t, l.server.cache, "large", large)
	put(t, l.server.cache, "hit", "1")
	put(t, l.server.cache, "miss", "2")
	codeOf(l.get("hit"))
	unblock := l.block()

	q := Query{ProtoKey: "large:0", Target: Main}
	awaitWaiters := func(n int) {
		testkit.Eventually(t, func() bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			return l.fetches[q] != nil && l.fetches[q].waiters == n
		})
	}
	ctx, cancel := context.WithCancel(t.Context())
	leaver := start(func() (Program, error) { return l.Lookup(ctx, q) })
	awaitWaiters(1)
	first, second := start(func() (Program, error) { return l.get("large") }), start(func() (Program, error) { return l.get("large") })
	awaitWaiters(3)
	assert.Equal(t, "1", codeOf(l.get("hit")))
	assert.Equal(t, "2", codeOf(l.get("miss")))
	cancel()
	testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(leaver()))

	unblock()
	assert.True(t, large == codeOf(first()) && large == codeOf(second()))
	assert.EqualValues(t, 3, l.fetched())
}

func TestAFetchThatNobodyWantsIsCancelledOnTheServer(t *testing.T) {
	l := newLookups(t, "tcp", 0)
	uid := put(t, l.server.cache, "large", string(testkit.RandomBytes(2*pieceBytes)))
	defer l.block()()
	ctx, cancel := context.WithCancel(t.Context())
	wait := start(func() (Program, error) { return l.Lookup(ctx, Query{ProtoKey: "large:0", Target: Main}) })
	testkit.Eventually(t, func() bool {
		l.server.cache.mu.Lock()
		defer l.server.cache.mu.Unlock()
		return l.server.cache.byUID[uid].refs == 1
	})
	require.NoError(t, l.server.cache.MarkEntryForEviction(uid))
	cancel()
	testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(wait()))
	testkit.Eventually(t, func() bool { return l.server.cache.Stats().MarkedEntries == 0 })
}

func TestAFetchHasADeadlineOfFifteenMinutes(t *testing.T) {
	l := newLookups(t, "tcp", 0)
	left := make(chan time.Duration, 1)
	l.host.hub.Handle(getMethod.Name, rpc.Handler{Serve: func(r *rpc.Incoming) {
		deadline, _ := r.Context().Deadline()
		left <- time.Until(deadline)
		r.Fail(errNotServing)
	}})
	require.Error(t, testkit.ErrOf(l.get("k")))
	assert.InDelta(t, 15, (<-left).Minutes(), 1)
}

func TestTheQuotaCountsAProgramOnceAndLetsALargeOneGoAlone(t *testing.T) {
	l := newLookups(t, "tcp", 0)
	l.server.quota.setLimit(pieceBytes)
	put(t, l.server.cache, "a", string(testkit.RandomBytes(2*pieceBytes)))
	put(t, l.server.cache, "b", string(testkit.RandomBytes(2*pieceBytes)))
	open := openFetch(t, rpctest.Connect(t, l.node.hub, l.host.hub), "a:0")
	codeOf(l.get("a"))

	ctx, stop := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer stop()
	testkit.RequireCode(t, status.DeadlineExceeded, testkit.ErrOf(l.Lookup(ctx, Query{ProtoKey: "b:0", Target: Main})))
	open.release()
	assert.Len(t, codeOf(l.get("b")), 2*pieceBytes)
}

func TestAServerThatIsOutOfReachIsNamed(t *testing.T) {
	gone := rpctest.NewHub(t, "tcp", rpctest.Options{})
	address := gone.Address()
	gone.Close()
	client := testkit.Must(newNode(t, "tcp").NewClient(address, 0, 50*time.Millisecond))
	err := testkit.ErrOf(client.Lookup(t.Context(), Query{ProtoKey: "k:0", Target: Main}))
	testkit.RequireCode(t, status.Unavailable, err)
	assert.ErrorContains(t, err, address)
}
