package datadist

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/hccl"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

const (
	none      = uint64(None)
	promptID  = uint64(1)
	decoderID = uint64(2)
	// Operations that should succeed get this long, in microseconds.
	ample = uint64(60_000_000)

	uint8Type = int32(4)
)

func TestMain(m *testing.M) { testkit.Main(m) }

var promptIP, decoderIP = [4]byte{127, 0, 0, 1}, [4]byte{127, 0, 0, 2}

// pack lays fields end to end. The tests build every request with it, from the
// protocol's description and without the package's own codec.
func pack(fields ...any) (packed []byte) {
	for _, field := range fields {
		var err error
		if packed, err = binary.Append(packed, binary.LittleEndian, field); err != nil {
			panic(err)
		}
	}
	return packed
}

func count(list []uint64) uint32 { return uint32(len(list)) }

func list(items ...uint64) []uint64 { return items }

func valueOr[T any](p *T, fallback T) T {
	if p == nil {
		return fallback
	}
	return *p
}

// allocation is a cache of uint8, unless it says otherwise.
type allocation struct {
	id             int64
	prefix, blocks bool
	tensors        uint32
	dataType       *int32
	shape          []int64
	model          uint64
	ids            []uint64
}

func (a allocation) pack() []byte {
	var dims [32]int64
	copy(dims[:], a.shape)
	return pack(a.id, a.prefix, a.blocks, a.tensors, valueOr(a.dataType, uint8Type), int32(-1),
		uint32(len(a.shape)), dims, a.model, uint64(len(a.ids)), a.ids)
}

// pulling is a pull by the blocks key into cache 1, unless it says otherwise.
type pulling struct {
	request, prefix, peer  *uint64
	model                  uint64
	source, destination    *int64
	sourceRow, row         uint64
	timeout, length        uint64
	blocks, sourceBlocks   []uint64
	tensors, sourceTensors []uint64
	withOffset             uint32
	sourceOffset, offset   uint64
}

func (p pulling) pack() []byte {
	return pack(valueOr(p.request, none), valueOr(p.prefix, none), p.model, valueOr(p.peer, promptID),
		valueOr(p.source, -1), p.sourceRow, valueOr(p.destination, 1), p.row, cmp.Or(p.timeout, ample), p.length,
		count(p.blocks), count(p.sourceBlocks), count(p.tensors), count(p.sourceTensors),
		p.withOffset, p.sourceOffset, p.offset, p.blocks, p.sourceBlocks, p.tensors, p.sourceTensors)
}

// pushing is a push of a layer of 2 tensors from cache 1 into cache 1, unless it says otherwise.
type pushing struct {
	source, destination    *int64
	sourceRow, sourceLayer uint64
	peer, perLayer         *uint64
	timeout, length        uint64
	addresses              [2]uint64
	row, layer             uint64
	blocks, sourceBlocks   []uint64
}

func (p pushing) pack() []byte {
	return pack(valueOr(p.source, 1), p.sourceRow, p.sourceLayer, valueOr(p.peer, decoderID), cmp.Or(p.timeout, ample),
		p.addresses, p.length, count(p.blocks), count(p.sourceBlocks),
		valueOr(p.destination, 1), p.row, p.layer, valueOr(p.perLayer, 2), p.blocks, p.sourceBlocks)
}

var byAddress = new(int64(-1))

// node is a service under test.
type node struct {
	*Service
	t testing.TB
}

func newNode(t testing.TB, hub *rpc.Hub) node {
	n := node{NewService(hub), t}
	t.Cleanup(n.Close)
	return n
}

func loneNode(t testing.TB) node { return newNode(t, rpctest.NewHub(t, "tcp", rpctest.Options{})) }

// hcclNode reaches the stand-in library through purego.
func hcclNode(t testing.TB, device *hccltest.Device) node {
	fabric := hccl.New(hccl.Config{Library: device.Library})
	t.Cleanup(fabric.Close)
	hub := rpc.NewHub(link.Config{Fabric: fabric})
	t.Cleanup(hub.Close)
	return newNode(t, hub)
}

const (
	unlinkOperator, linkOperator = uint32(0), uint32(1)
	hcclPort                     = uint16(26000)
)

func (n node) linkRequest(operator uint32, port uint16) link.Code {
	var results [link.MaxEntries]int32
	n.HandleLinkRequest(pack(operator, uint32(1), ample, uint32(0),
		decoderID, promptID, uint32(1), decoderIP, uint16(0), promptIP, port), &results, 0)
	return link.Code(results[0])
}

func (n node) port() uint16 { return netip.MustParseAddrPort(n.hub.Address()).Port() }

func linkedPair(t testing.TB, fabricName string) (prompt, decoder node) {
	if fabricName == hccl.Name {
		network := hccltest.NewNetwork()
		prompt, decoder = hcclNode(t, hccltest.New(t, network)), hcclNode(t, hccltest.New(t, network))
		require.NoError(t, prompt.SwitchRole(pack(Prompt, promptIP, uint32(hcclPort))))
	} else {
		prompt = newNode(t, rpctest.NewHub(t, fabricName, rpctest.Options{}))
		decoder = newNode(t, rpctest.NewHub(t, fabricName, rpctest.Options{}))
	}
	require.Equal(t, link.OK, decoder.linkRequest(linkOperator, prompt.port()))
	testkit.Eventually(t, func() bool { return prompt.hub.Links().Find(decoderID, false) != nil }, "the prompt node files the link")
	return prompt, decoder
}

func onEveryFabric(t *testing.T, test func(t *testing.T, prompt, decoder node)) {
	for _, name := range append([]string{hccl.Name}, rpctest.Fabrics...) {
		t.Run(name, func(t *testing.T) {
			prompt, decoder := linkedPair(t, name)
			test(t, prompt, decoder)
		})
	}
}

func requireCode(t testing.TB, want link.Code, err error) {
	t.Helper()
	require.Equal(t, want, CodeOf(err), "error: %v", err)
}

// testCache holds a cache's tensors, so that they can be looked at even once it is freed.
type testCache struct {
	tensors   [][]byte
	addresses []uint64
}

// make allocates a cache and fills it with random bytes.
func (n node) make(a allocation) (c testCache) {
	n.t.Helper()
	var err error
	c.addresses, err = n.Allocate(a.pack(), nil)
	require.NoError(n.t, err)
	for i := range int64(a.tensors) {
		got, err := n.Get(pack(a.id, i))
		require.NoError(n.t, err)
		n.t.Cleanup(got.Release)
		c.tensors = append(c.tensors, testkit.Scramble(got.Data.Bytes()))
	}
	return c
}

func (c testCache) snapshot() (copies [][]byte) {
	for _, data := range c.tensors {
		copies = append(copies, append([]byte(nil), data...))
	}
	return copies
}

func (n node) has(id int64) bool {
	got, err := n.Get(pack(id, int64(0)))
	got.Release()
	return err == nil
}

func (n node) pull(p pulling) error { return n.Pull(n.t.Context(), p.pack()) }

func (n node) push(p pushing) error { return n.Push(n.t.Context(), p.pack()) }

// awaitServed waits until the node is done with that many pulls and pushes of its peers.
func (n node) awaitServed(requests int64) {
	n.t.Helper()
	testkit.Eventually(n.t, func() bool {
		s := n.Stats()
		return s.PullsServed.Succeeded+s.PullsServed.Failed+s.PushesTaken.Succeeded+s.PushesTaken.Failed >= requests
	}, "the requests are served")
}

// start runs an operation beside the test.
