package link

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/auto"
	"podlink/engine/fabric/tcp"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// node is a listening handler that records what its endpoints are told.
type node struct {
	*Handler
	address string
}

type nodeOptions struct {
	fabric      string // tcp if empty
	listen      string
	clusterID   uint64
	peerTimeout time.Duration
	wrap        func(fabric.Fabric) fabric.Fabric
}

func onEveryFabric(t *testing.T, test func(t *testing.T, options nodeOptions)) {
	for _, name := range []string{"inproc", "shm", "tcp"} {
		t.Run(name, func(t *testing.T) { test(t, nodeOptions{fabric: name}) })
	}
}

func newNode(t testing.TB, o nodeOptions) *node {
	t.Helper()
	if o.listen == "" {
		o.listen = "127.0.0.1:0"
	}
	if o.clusterID == 0 {
		o.clusterID = rand.Uint64()
	}
	if o.peerTimeout == 0 {
		o.peerTimeout = time.Minute
	}
	config := tcp.Config{}
	config.Identity = fabric.Identity{Life: rand.Uint64(), ClusterID: o.clusterID}
	config.Silence, config.Log = time.Minute, NewHandler(Config{}).log
	var f fabric.Fabric = tcp.New(config)
	switch o.fabric {
	case "inproc":
		f = auto.New(config)
	case "shm":
		f = auto.NewShmOnly(config)
	}
	if o.wrap != nil {
		f = o.wrap(f)
	}
	n := &node{Handler: NewHandler(Config{
		Fabric: f, ClusterID: o.clusterID, PeerTimeout: o.peerTimeout,
		Attach: func(*Link) Endpoint { return &recorder{t: t} },
	})}
	t.Cleanup(n.Close)
	var err error
	n.address, err = n.Listen(o.listen)
	require.NoError(t, err)
	return n
}

// linkTo returns both ends of a new link.
func (n *node) linkTo(t testing.TB, server *node) (dialed, accepted *Link) {
	t.Helper()
	before := server.Links()
	dialed, err := n.Link(testkit.Within(t, testkit.Timeout), server.address)
	require.NoError(t, err)
	testkit.Eventually(t, func() bool {
		links := server.Links()
		if len(links) > 0 && !slices.Contains(before, links[len(links)-1]) {
			accepted = links[len(links)-1]
		}
		return accepted != nil && accepted.Endpoint() != nil
	})
	return dialed, accepted
}

// recorder is an endpoint that checks the order of its calls.
type recorder struct {
	t testing.TB

	mu       sync.Mutex
	calls    []string
	conn     fabric.Conn
	received int
	lastErr  error
}

func (r *recorder) note(call string, conn fabric.Conn, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	assert.NotContains(r.t, r.calls, "closed", "a call after the last")
	assert.Equal(r.t, call == "disconnected", r.conn != nil, "%s after %v", call, r.calls)
	r.calls, r.conn, r.lastErr = append(r.calls, call), conn, err
}

func (r *recorder) Connected(conn fabric.Conn) {
	r.note("connected", conn, nil)
	conn.Send(fabric.Message{Header: []byte("first")})
}

func (r *recorder) Receive(fabric.Incoming) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	assert.NotNil(r.t, r.conn, "a message after %v", r.calls)
	r.received++
	return nil
}

func (r *recorder) Disconnected(err error) { r.note("disconnected", nil, err) }
func (r *recorder) Lost(err error)         { r.note("lost", nil, err) }
func (r *recorder) Closed(err error)       { r.note("closed", nil, err) }

// awaitCalls waits until the link's endpoint has had just these calls, and returns the last one's error.
func awaitCalls(t testing.TB, l *Link, want string) (err error) {
	t.Helper()
	r := l.Endpoint().(*recorder)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		r.mu.Lock()
		defer r.mu.Unlock()
		assert.Equal(t, want, strings.Join(r.calls, " "))
		err = r.lastErr
	}, testkit.Timeout, time.Millisecond)
	return err
}

func awaitMessages(t testing.TB, l *Link, count int) {
	t.Helper()
	r := l.Endpoint().(*recorder)
	testkit.Eventually(t, func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.received == count
	})
}

// gatedFabric dials only while it is open.
type gatedFabric struct {
	fabric.Fabric
	shut sync.RWMutex
}

func (g *gatedFabric) wrap(f fabric.Fabric) fabric.Fabric {
	g.Fabric = f
	return g
}

func (g *gatedFabric) Dial(ctx context.Context, route fabric.Route) (fabric.Conn, error) {
	if !g.shut.TryRLock() {
		return nil, fabric.ErrClosed
	}
	defer g.shut.RUnlock()
	return g.Fabric.Dial(ctx, route)
}

const (
	ownID    = 7
	sentinel = -1
)

func peerEntry(remoteID uint64, remote string) entry {
	return entry{ownID, remoteID, netip.MustParseAddrPort("127.0.0.1:0"), netip.MustParseAddrPort(remote)}
}

func pack(op operator, timeoutMicros uint64, force bool, entries ...entry) []byte {
	var flag uint32
	if force {
		flag = 1
	}
	fields := []any{op, uint32(len(entries)), timeoutMicros, flag}
	for _, e := range entries {
		fields = append(fields, e.localID, e.remoteID, uint32(1), e.local.Addr().As4(), e.local.Port(), e.remote.Addr().As4(), e.remote.Port())
	}
	var request []byte
	for _, field := range fields {
		request, _ = binary.Append(request, le, field)
	}
	return request
}

// run returns the overall code and the results that were written.
func run(h *Handler, request []byte) (Code, []Code) {
	results := [MaxEntries]int32(slices.Repeat([]int32{sentinel}, MaxEntries))
	code := h.HandleRequest(request, &results, 0)
	var written []Code
	for _, result := range results {
		if result != sentinel {
			written = append(written, Code(result))
		}
	}
	return code, written
}

// expect runs a request in which every entry is to get the same result.
func expect(t testing.TB, n *node, want Code, op operator, force bool, entries ...entry) {
	t.Helper()
	_, results := run(n.Handler, pack(op, uint64(testkit.Timeout.Microseconds()), force, entries...))
	require.Equal(t, slices.Repeat([]Code{want}, len(entries)), results)
}

func check(n *node, clusterID uint64, timeout time.Duration) Code {
	return n.HandleCheck(le.AppendUint64(le.AppendUint64(nil, clusterID), uint64(timeout.Microseconds())))
}
