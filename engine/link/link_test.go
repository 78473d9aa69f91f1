package link

import (
	"context"
	"encoding/json"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/inproc"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
	"podlink/tests/testkit/conntest"
)

func TestLinkIsFiledOnBothEndsAndUnlinks(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client, server := newNode(t, o), newNode(t, o)
		dialed, accepted := client.linkTo(t, server)
		assert.Same(t, dialed, client.Find(server.config.ClusterID, true))
		assert.Same(t, accepted, server.Find(client.config.ClusterID, true))
		assert.Equal(t, o.fabric, dialed.Info().Fabric)
		awaitMessages(t, dialed, 1)
		awaitMessages(t, accepted, 1)
		require.NoError(t, dialed.Check(testkit.Within(t, testkit.Timeout)))
		require.NoError(t, accepted.Check(testkit.Within(t, testkit.Timeout)))

		require.NoError(t, dialed.Unlink(testkit.Within(t, testkit.Timeout), false))
		assert.Empty(t, client.Links())
		assert.Empty(t, server.Links())
		assert.ErrorIs(t, awaitCalls(t, dialed, "connected disconnected closed"), ErrUnlinked)
		assert.ErrorIs(t, awaitCalls(t, accepted, "connected disconnected closed"), fabric.ErrPeerClosed)
		assert.NoError(t, dialed.Unlink(testkit.Within(t, testkit.Timeout), false), "a second time")
		assert.Equal(t, NotLinked, CodeOf(dialed.Check(testkit.Within(t, testkit.Timeout))))
	})
}

func TestLinkComesBackAfterABreakOnEitherEnd(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client, server := newNode(t, o), newNode(t, o)
		dialed, accepted := client.linkTo(t, server)
		calls := "connected"
		for i, end := range []*Link{dialed, accepted, dialed, accepted} {
			awaitMessages(t, dialed, i+1)
			awaitMessages(t, accepted, i+1)
			end.Reconnect()
			calls += " disconnected connected"
			require.NoError(t, awaitCalls(t, dialed, calls))
			require.NoError(t, awaitCalls(t, accepted, calls))
		}
		assert.Equal(t, []*Link{accepted}, server.Links())
		stats := server.Stats()
		assert.Equal(t, []int64{1, 4, 4}, []int64{stats.Linked.Succeeded, stats.Reconnections, int64(stats.Links[0].Reconnections)})
		assert.Equal(t, StateUp, stats.Links[0].State)
		_, err := json.Marshal(stats)
		assert.NoError(t, err)
	})
}

func TestAcceptorSwapsInAConnectionBeforeItHasSeenTheBreak(t *testing.T) {
	gate := new(gatedFabric)
	client, server := newNode(t, nodeOptions{wrap: gate.wrap}), newNode(t, nodeOptions{})
	dialed, accepted := client.linkTo(t, server)
	gate.shut.Lock()
	sameIncarnation := NewHandler(Config{Fabric: gate.Fabric})
	defer sameIncarnation.Close()
	second, err := sameIncarnation.connect(testkit.Within(t, testkit.Timeout), dialed.route, dialed.helloID)
	require.NoError(t, err)
	defer second.drop(ErrUnlinked)
	require.NoError(t, awaitCalls(t, accepted, "connected disconnected connected"))
	assert.Equal(t, []*Link{accepted}, server.Links())
}

func TestPeerOutOfReachIsLostAndOnlyTheDialerKeepsTheLink(t *testing.T) {
	gate := new(gatedFabric)
	client := newNode(t, nodeOptions{peerTimeout: 100 * time.Millisecond, wrap: gate.wrap})
	server := newNode(t, nodeOptions{peerTimeout: 100 * time.Millisecond})
	dialed, accepted := client.linkTo(t, server)
	gate.shut.Lock()
	dialed.Reconnect()
	assert.ErrorContains(t, awaitCalls(t, dialed, "connected disconnected lost"), server.address)
	assert.ErrorContains(t, awaitCalls(t, accepted, "connected disconnected lost closed"), "no connection for 50ms")
	assert.Equal(t, StateLost, dialed.Stats().State)
	assert.Equal(t, Failed, CodeOf(dialed.Check(testkit.Within(t, testkit.Timeout))))
	assert.Empty(t, server.Links())

	gate.shut.Unlock()
	require.NoError(t, awaitCalls(t, dialed, "connected disconnected lost connected"))
	assert.Len(t, server.Links(), 1)
}

func TestClosedPeerIsLostAtOnceAndItsSuccessorIsLinked(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		o.peerTimeout = time.Hour
		client, server := newNode(t, o), newNode(t, o)
		dialed, _ := client.linkTo(t, server)
		firstIncarnation := dialed.Info().Life
		server.Close()
		require.ErrorIs(t, awaitCalls(t, dialed, "connected disconnected lost"), fabric.ErrPeerClosed)

		o.listen = server.address
		successor := newNode(t, o)
		require.NoError(t, awaitCalls(t, dialed, "connected disconnected lost connected"))
		assert.NotEqual(t, firstIncarnation, dialed.Info().Life)
		assert.Equal(t, successor.config.ClusterID, dialed.ClusterID())

		client.Close()
		testkit.Eventually(t, func() bool { return successor.Connections() == 0 })
	})
}

func TestConcurrentCallersShareOneDialToAPeerThatStartsLate(t *testing.T) {
	gate := new(gatedFabric)
	client, server := newNode(t, nodeOptions{wrap: gate.wrap}), newNode(t, nodeOptions{})
	gate.shut.Lock()
	var callers sync.WaitGroup
	links := make([]*Link, 8)
	for i := range links {
		callers.Go(func() { links[i], _ = client.Link(testkit.Within(t, testkit.Timeout), server.address) })
	}
	_, err := client.Link(testkit.Within(t, 20*time.Millisecond), server.address)
	assert.Equal(t, status.DeadlineExceeded, status.CodeOf(err), "one caller's deadline is its own")
	gate.shut.Unlock()
	callers.Wait()
	require.Len(t, client.Links(), 1)
	for _, l := range links {
		assert.Same(t, client.Links()[0], l)
	}
	assert.EqualValues(t, 1, server.Stats().Linked.Succeeded)
}

func TestLinkThatGivesUpNamesThePeerAndTheLastCause(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		gate := new(gatedFabric)
		gate.shut.Lock()
		h := NewHandler(Config{Fabric: gate})
		defer h.Close()
		_, err := h.Link(testkit.Within(t, time.Minute), "nobody:1")
		assert.Equal(t, status.DeadlineExceeded, status.CodeOf(err))
		assert.ErrorContains(t, err, `"nobody:1"`)
		assert.ErrorIs(t, err, fabric.ErrClosed)
		synctest.Wait()
		assert.Zero(t, h.Connections(), "the dial ends with its last caller")
	})
}

func TestLinksInBothDirectionsDoNotStandInEachOthersWay(t *testing.T) {
	a, b := newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
	_, accepted := a.linkTo(t, b)
	dialed, _ := b.linkTo(t, a)
	assert.Same(t, dialed, b.Find(a.config.ClusterID, true))
	assert.Same(t, accepted, b.Find(a.config.ClusterID, false))
}

func TestNewLinkAfterAForcedUnlinkReplacesTheServersHalf(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client, server := newNode(t, o), newNode(t, o)
		dialed, old := client.linkTo(t, server)
		require.NoError(t, dialed.Unlink(context.Background(), true))
		assert.Equal(t, []*Link{old}, server.Links())
		_, accepted := client.linkTo(t, server)
		assert.ErrorIs(t, awaitCalls(t, old, "connected disconnected closed"), errReplaced)
		assert.Equal(t, []*Link{accepted}, server.Links())

		require.True(t, client.enter())
		defer client.workers.Done()
		_, err := client.connect(testkit.Within(t, testkit.Timeout), dialed.route, dialed.helloID)
		assert.ErrorContains(t, err, "a later link has replaced")
		assert.Equal(t, []*Link{accepted}, server.Links(), "a late connection of the old link changes nothing")
	})
}

func TestRestartedPeerReplacesItsEarlierIncarnation(t *testing.T) {
	server, first := newNode(t, nodeOptions{}), newNode(t, nodeOptions{clusterID: 5})
	dialed, old := first.linkTo(t, server)
	require.NoError(t, dialed.Unlink(context.Background(), true))
	require.Error(t, awaitCalls(t, old, "connected disconnected"))
	_, accepted := newNode(t, nodeOptions{clusterID: 5}).linkTo(t, server)
	assert.Equal(t, []*Link{accepted}, server.Links())
}

func TestLivePeersWithOneIPAndIDAreBothServed(t *testing.T) {
	server := newNode(t, nodeOptions{})
	first, old := newNode(t, nodeOptions{clusterID: 5}).linkTo(t, server)
	second, accepted := newNode(t, nodeOptions{clusterID: 5}).linkTo(t, server)
	assert.Same(t, accepted, server.Find(5, false))
	assert.NoError(t, first.Check(testkit.Within(t, testkit.Timeout)))
	assert.NoError(t, second.Check(testkit.Within(t, testkit.Timeout)))
	require.NoError(t, first.Unlink(context.Background(), true))
	assert.Error(t, awaitCalls(t, old, "connected disconnected lost closed"), "the older one is not waited for")
}

// silentClients starts a server, and returns a way to connect to it without a hello.
func silentClients(t *testing.T) (*Handler, func() fabric.Conn) {
	h := NewHandler(Config{Fabric: inproc.New(fabric.Identity{Life: 1})})
	t.Cleanup(h.Close)
	address, err := h.Listen(t.Name())
	require.NoError(t, err)
	return h, func() fabric.Conn {
		conn, err := inproc.New(fabric.Identity{Life: 2}).Dial(context.Background(), fabric.Route{Remote: address})
		require.NoError(t, err)
		return conn
	}
}

func TestHelloHasADeadline(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		h, connect := silentClients(t)
		start := time.Now()
		require.Error(t, connect().Serve(conntest.Ignore))
		assert.Equal(t, HelloTimeout, time.Since(start))
		synctest.Wait()
		assert.Zero(t, h.Connections())
		assert.EqualValues(t, 1, h.Stats().Linked.Failed)
	})
}

func TestOneConnectionTooManyWithoutAHelloDropsTheOldest(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		h, connect := silentClients(t)
		start, oldest := time.Now(), connect()
		for range MaxPendingHellos {
			synctest.Wait()
			connect()
		}
		require.Error(t, oldest.Serve(conntest.Ignore))
		assert.Zero(t, time.Since(start))
		assert.Equal(t, MaxPendingHellos, h.Connections())
	})
}

func TestFullTableRefusesALink(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client, server := newNode(t, o), newNode(t, o)
		defer fillTable(server.Handler, MaxLinks)()
		_, err := client.Link(testkit.Within(t, testkit.Timeout), server.address)
		assert.Equal(t, status.ResourceExhausted, status.CodeOf(err))
		assert.ErrorContains(t, err, "the listening node has 4096 links")
		_, err = server.Link(testkit.Within(t, testkit.Timeout), client.address)
		assert.ErrorContains(t, err, "this node has 4096 links")
	})
}

// fillTable puts in links that nothing runs.
func fillTable(h *Handler, count int) (empty func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for range count {
		h.links = append(h.links, &Link{handler: h, connection: &connection{}, unlinking: true, superseded: true})
	}
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.links = h.links[count:]
	}
}

func TestListenerCanBeStoppedAndStartedWhileLinksStay(t *testing.T) {
	client, server := newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
	dialed, _ := client.linkTo(t, server)
	_, err := server.Listen("127.0.0.1:0")
	require.ErrorContains(t, err, "already listens")
	require.NoError(t, server.StopListening())
	require.NoError(t, dialed.Check(testkit.Within(t, testkit.Timeout)))
	server.address, err = server.Listen("127.0.0.1:0")
	require.NoError(t, err)
	client.linkTo(t, server)
	assert.Len(t, server.Links(), 2, "one peer may link by two addresses")
}

func TestCloseEndsWorkInProgressAndRefusesMore(t *testing.T) {
	gate := new(gatedFabric)
	client := newNode(t, nodeOptions{wrap: gate.wrap})
	gate.shut.Lock()
	var callers sync.WaitGroup
	callers.Go(func() {
		_, err := client.Link(context.Background(), "127.0.0.1:1")
		assert.ErrorIs(t, err, ErrHandlerClosed)
	})
	callers.Go(func() {
		_, results := run(client.Handler, pack(opLink, 1<<64-1, false, peerEntry(1, "127.0.0.1:1")))
		assert.Equal(t, []Code{LinkFailed}, results)
	})
	testkit.Eventually(t, func() bool { return client.Connections() == 2 })
	client.Close()
	callers.Wait()
	_, err := client.Listen("127.0.0.1:0")
	assert.ErrorIs(t, err, ErrHandlerClosed)
	expect(t, client, Failed, opLink, false, peerEntry(1, "127.0.0.1:1"))
}

func TestLinkUnlinkAndReconnectRace(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client, server := newNode(t, o), newNode(t, o)
		ctx := testkit.Within(t, testkit.Timeout)
		var users sync.WaitGroup
		for user := range 4 {
			users.Go(func() {
				for i := range 25 {
					l, err := client.Link(ctx, server.address)
					if !assert.NoError(t, err) {
						return
					}
					switch (user + i) % 4 {
					case 0:
						l.Reconnect()
					case 1:
						_ = l.Check(ctx)
					default:
						_ = l.Unlink(ctx, i%2 == 0)
					}
				}
			})
		}
		users.Wait()
		testkit.Eventually(t, func() bool {
			l, err := client.Link(ctx, server.address)
			return err == nil && l.Check(ctx) == nil && server.Connections() == 1
		})
	})
}
