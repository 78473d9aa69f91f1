package feed

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/inproc"
	"podlink/engine/link"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/tests/fakeclock"
)

// Most tests run whole nodes on the inproc fabric and a fake clock, so a delay of minutes costs
// nothing. Only newRealNode gives a node with sockets, the real clock and several processors.

// forever is longer than any test takes on the fake clock.
const forever = 30 * 24 * time.Hour

type node struct {
	*Service
	t   *testing.T
	hub *rpc.Hub
}

func nodeOn(t *testing.T, hub *rpc.Hub) *node {
	n := &node{NewService(hub), t, hub}
	t.Cleanup(n.Close)
	return n
}

func newRealNode(t *testing.T, fabricName string) *node {
	return nodeOn(t, rpctest.NewHub(t, fabricName, rpctest.Options{}))
}

// nodeOptions changes a node on the fake clock from the usual.
type nodeOptions struct {
	listen      string
	peerTimeout time.Duration
	delays      *delays // nil if messages take no time
}

func newNode(t *testing.T) *node { return newNodeWith(t, nodeOptions{}) }

func newSlowNode(t *testing.T, d delays) *node { return newNodeWith(t, nodeOptions{delays: &d}) }

func newNodeWith(t *testing.T, options nodeOptions) *node {
	identity := fabric.Identity{Life: rand.Uint64(), ClusterID: rand.Uint64()}
	config := link.Config{Fabric: inproc.New(identity), ClusterID: identity.ClusterID, PeerTimeout: cmp.Or(options.peerTimeout, forever)}
	if options.delays != nil {
		config.Fabric = slowFabric{config.Fabric, *options.delays}
	}
	hub := rpc.NewHub(config)
	t.Cleanup(func() {
		hub.Close()
		time.Sleep(forever) // for what is still on its way
	})
	require.NoError(t, hub.Listen(cmp.Or(options.listen, "127.0.0.1:0")))
	return nodeOn(t, hub)
}

// onEveryFabric runs a test on the fake clock, and then with real nodes on each fabric.
func onEveryFabric(t *testing.T, test func(t *testing.T, start func() *node)) {
	runOnFakeClock(t, "fake clock", func(t *testing.T) { test(t, func() *node { return newNode(t) }) })
	rpctest.OnEveryFabric(t, func(t *testing.T, name string) { test(t, func() *node { return newRealNode(t, name) }) })
}

// runOnFakeClock is t.Run with a fake clock for the subtest, which cannot share its parent's.
func runOnFakeClock(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) { fakeclock.Run(t, test) })
}

// inEveryMode runs a test with a worker and a trainer for each mode of a feed.
func inEveryMode(t *testing.T, test func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions)) {
	for name, mode := range map[string]struct {
		serve ServeOptions
		read  ReadOptions
	}{
		"first come":    {ServeOptions{}, plain},
		"coordinated":   {ServeOptions{Consumers: 1}, consumer(0)},
		"cross-trainer": {ServeOptions{CacheBytes: 1 << 20}, trainer("a")},
	} {
		runOnFakeClock(t, name, func(t *testing.T) { test(t, newSlowNode(t, quick), newSlowNode(t, quick), mode.serve, mode.read) })
	}
}

// vanish ends the node's links with no word from its feeds and readers, as a crash would.
func (n *node) vanish() {
	feeds, _ := n.members()
	for _, f := range feeds {
		f.mu.Lock()
		f.closed = true
		f.mu.Unlock()
	}
	n.hub.Close()
}

// crash is vanish with no goodbye on the link either, so that peers have to time the node out.
func (n *node) crash() {
	for _, l := range n.hub.Links().Links() {
		assert.NoError(n.t, l.Unlink(n.t.Context(), true))
	}
	n.vanish()
}

// delays says how long a message takes. As on a real link, small ones overtake large ones.
type delays struct{ small, large func() time.Duration }

func fixed(d time.Duration) func() time.Duration { return func() time.Duration { return d } }

var quick = delays{fixed(time.Millisecond), fixed(time.Millisecond)}

type slowFabric struct {
	fabric.Fabric
	delays
}

type slowListener struct {
	fabric.Listener
	delays
}

type slowConn struct {
	fabric.Conn
	delays
	mu    sync.Mutex
	lanes [2]chan struct{} // each is closed when its latest message has left
}

func (f slowFabric) Dial(ctx context.Context, route fabric.Route) (fabric.Conn, error) {
	conn, err := f.Fabric.Dial(ctx, route)
	return &slowConn{Conn: conn, delays: f.delays}, err
}

func (f slowFabric) Listen(address string) (fabric.Listener, error) {
	l, err := f.Fabric.Listen(address)
	return slowListener{l, f.delays}, err
}

func (l slowListener) Accept() (fabric.Conn, error) {
	conn, err := l.Listener.Accept()
	return &slowConn{Conn: conn, delays: l.delays}, err
}

func (c *slowConn) Send(m fabric.Message) {
	lane, latency, crossing := 0, c.small(), time.Duration(0)
	if m.PayloadBytes() >= large {
		lane, crossing = 1, c.large()
	}
	left := make(chan struct{})
	c.mu.Lock()
	before := c.lanes[lane]
	c.lanes[lane] = left
	c.mu.Unlock()
	go func() {
		defer close(left)
		time.Sleep(latency)
		if before != nil {
			<-before
		}
		time.Sleep(crossing)
		c.Conn.Send(m)
	}()
}
