package hccl

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
	"podlink/tests/testkit/conntest"
)

// mover is a pair whose near end sends, and whose far end receives.
type mover struct {
	pair
	t            *testing.T
	destinations chan<- fabric.Scatter
	outcomes     <-chan error
}

func newMover(t *testing.T, p pair) mover {
	conntest.Serve(t, p.near, conntest.Ignore)
	destinations, outcomes := receiveInto(t, p.far)
	return mover{p, t, destinations, outcomes}
}

func (m mover) move(from, to []byte, pieces int) {
	m.t.Helper()
	m.destinations <- cut(to, pieces)
	require.NoError(m.t, testkit.Receive(m.t, send(m.near, whole(from, nil))))
	require.NoError(m.t, testkit.Receive(m.t, m.outcomes))
	require.True(m.t, bytes.Equal(from, to), "the bytes differ")
}

// keepPinned gives each side a second connection. The vendor would otherwise register
// all addresses anew when the first is replaced.
func (p pair) keepPinned(t *testing.T) {
	for s, ip := range map[side]string{p.client: "127.0.0.2", p.server: "127.0.0.1"} {
		s.device.Join(hccltest.Solo)
		testkit.Must(rawDial(t, s.Fabric, ip, "127.0.0.9"))
		s.device.Join(p.network)
	}
}

func TestMemoryThatIsMappedAnewMovesItsOwnBytes(t *testing.T) {
	const size = 3 * chunkBytes
	for name, leave := range map[string]func(m mover, from, to []byte) mover{
		"a scatter": func(m mover, from, to []byte) mover {
			m.move(from, to, 8)
			return m
		},
		"AGAIN": func(m mover, from, to []byte) mover {
			m.client.device.Script("isend * 0 20 0")
			m.server.device.Script("imrecv * 0 20 0")
			m.move(from, to, 1)
			return m
		},
		"a close": func(m mover, from, to []byte) mover {
			receives := func() int64 { return m.far.(fabric.TrafficCounter).Traffic()["receives"] }
			before := receives()
			m.server.device.Script("imrecv * 0 pending")
			m.destinations <- whole(to, nil)
			done := send(m.near, whole(from, nil))
			testkit.Eventually(m.t, func() bool { return receives() > before })
			m.close()
			require.Error(m.t, testkit.Receive(m.t, done))
			m.server.device.Script()
			return newMover(m.t, m.another(m.t))
		},
	} {
		for kind, variant := range map[string]struct{ native, registered bool }{
			"bare": {}, "bare and registered": {registered: true}, "native": {native: true}, "native and registered": {true, true},
		} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				from, to := hccltest.Map(t, size), hccltest.Map(t, size)
				p := connect(t, Config{Native: variant.native})
				p.keepPinned(t)
				lend := func(use func()) {
					if variant.registered {
						for _, unregister := range []func() error{testkit.Must(p.client.Register(from)), testkit.Must(p.server.Register(to))} {
							defer func() { assert.NoError(t, unregister()) }()
						}
					}
					testkit.Scramble(from)
					use()
				}
				m := newMover(t, p)
				lend(func() { m = leave(m, from, to) })
				for _, pieces := range []int{1, 8} {
					hccltest.Remap(t, from)
					hccltest.Remap(t, to)
					lend(func() { m.move(from, to, pieces) })
				}
			})
		}
	}
}

func TestRegisteredMemoryMovesInPlaceAndLeavesNothing(t *testing.T) {
	from, to := hccltest.Map(t, 1000), hccltest.Map(t, 1000)
	m := newMover(t, connect(t, Config{}))
	for range 2 {
		undo := []func() error{testkit.Must(m.client.Register(from)), testkit.Must(m.server.Register(to))}
		m.server.device.Script("test * 0 pending")
		m.destinations <- whole(to, nil)
		m.client.device.Script("test * 0 pending")
		done := send(m.near, whole(testkit.Scramble(from), nil))
		for _, s := range []side{m.client, m.server} {
			testkit.Eventually(t, func() bool { return assert.ObjectsAreEqual([]string{"1000"}, s.device.State()["used"]) })
			s.device.Script()
		}
		require.NoError(t, testkit.Receive(t, done))
		require.NoError(t, testkit.Receive(t, m.outcomes))
		assert.Equal(t, from, to)
		for i, s := range []side{m.client, m.server} {
			require.NoError(t, undo[i]())
			assert.Empty(t, s.device.State()["leftover"])
		}
	}
}

func TestReadOnlyPagesAreSent(t *testing.T) {
	for _, native := range []bool{false, true} {
		from := testkit.Scramble(hccltest.Map(t, 5000))
		hccltest.MakeReadOnly(t, from)
		m := newMover(t, connect(t, Config{Native: native}))
		m.move(from, make([]byte, len(from)), 1)
		unregister := testkit.Must(m.client.Register(from))
		m.move(from, make([]byte, len(from)), 1)
		assert.ErrorIs(t, unregister(), badParameter, "the vendor recorded nothing")
	}
}

// spoil leaves a registration over at the address of data.
func (m mover) spoil(data []byte) {
	unregister := testkit.Must(m.client.Register(data))
	m.client.device.Script("isend * 0 20 0")
	m.move(data[:1000], make([]byte, 1000), 1)
	require.NoError(m.t, unregister())
}

func TestArenaAvoidsTheAddressOfALeftover(t *testing.T) {
	const size = 8 << 20
	m := newMover(t, connect(t, Config{}))
	// The kernel gives the next mapping of this size the place of these.
	var earlier []memory.Buffer
	for range 3 {
		earlier = append(earlier, testkit.Must(memory.AllocCache(size)))
	}
	for _, buffer := range earlier {
		m.spoil(buffer.Bytes())
	}
	memory.ReleaseAll(earlier)
	data := m.client.zeros(t, size)
	for at := 0; at < size; at += size / 8 {
		m.move(testkit.Scramble(data[at:][:1000]), make([]byte, 1000), 1)
	}
}

func TestPagesPinnedForFormerOwnersAreBounded(t *testing.T) {
	m := newMover(t, connect(t, Config{}))
	lib := testkit.Must(m.client.library())
	lib.regions.spoiledBytes = maxSpoiledBytes - 5000
	for range 4 {
		m.spoil(hccltest.Map(t, 3000))
	}
	assert.Equal(t, []string{"3000", "3000"}, m.client.device.State()["leftover"])
}

func TestCopiesInFlightAreBounded(t *testing.T) {
	p := connect(t, Config{})
	data := testkit.RandomBytes(maxCopiedBytes + 1)
	var done []<-chan error
	sizes := []int{maxCopiedBytes / 2, maxCopiedBytes / 2, 1000, len(data)}
	for _, size := range sizes {
		done = append(done, send(p.near, whole(data[:size], nil)))
	}
	assert.EqualValues(t, 2, p.near.(*conn).Traffic()["sends"])
	destinations, outcomes := receiveInto(t, p.far)
	for i, size := range sizes {
		room := make([]byte, size)
		destinations <- whole(room, nil)
		require.NoError(t, testkit.Receive(t, outcomes))
		require.NoError(t, testkit.Receive(t, done[i]))
		require.True(t, bytes.Equal(data[:size], room))
	}
}
