package hccl

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/link"
	"podlink/engine/status"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

// These are the rules of LLM-DataDist's links that no recorded trace shows.

func newHandler(t *testing.T, s side, clusterID uint64) *link.Handler {
	h := link.NewHandler(link.Config{Fabric: s.Fabric, ClusterID: clusterID})
	t.Cleanup(h.Close)
	return h
}

func soloServer(t *testing.T) (*link.Handler, *hccltest.Device) {
	s := newSide(t, hccltest.Solo, Config{})
	h := newHandler(t, s, 0)
	_, err := h.Listen("127.0.0.1:7000")
	require.NoError(t, err)
	s.device.Script()
	return h, s.device
}

func sayHello(t *testing.T, h *link.Handler, device *hccltest.Device, ip string, clusterID uint64) {
	before := h.Stats().Linked.Succeeded
	device.Arrive(ip)
	device.Inject(ip, binary.LittleEndian.AppendUint64(nil, clusterID))
	testkit.Eventually(t, func() bool { return h.Stats().Linked.Succeeded > before })
}

func TestOneIDFromTwoIPsStaysLinkedUntilBothAreGone(t *testing.T) {
	h, device := soloServer(t)
	for _, order := range [][2]string{{"127.0.0.2", "127.0.0.3"}, {"127.0.0.3", "127.0.0.2"}} {
		sayHello(t, h, device, "127.0.0.2", 5)
		sayHello(t, h, device, "127.0.0.3", 5)
		assert.Equal(t, "127.0.0.2:0", h.Find(5, false).Address(), "the id names the older one")
		device.Inject(order[0], nil)
		testkit.Eventually(t, func() bool { return len(device.State()["open"]) == 1 })
		assert.Equal(t, order[1]+":0", h.Find(5, false).Address())
		device.Inject(order[1], nil)
		testkit.Eventually(t, func() bool { return len(device.State()["open"]) == 0 })
		assert.Nil(t, h.Find(5, false))
	}
}

func TestConnectionWithoutAHelloIsReplacedByTheNextFromItsIP(t *testing.T) {
	h, device := soloServer(t)
	device.Arrive("127.0.0.2")
	testkit.Eventually(t, func() bool { return h.Connections() == 1 })
	sayHello(t, h, device, "127.0.0.2", 5)
	assert.Equal(t, []string{"127.0.0.2 true"}, device.Events()["closed"])
}

func TestStraysAreDroppedAndAMalformedRequestLeavesTheLinkListed(t *testing.T) {
	h, device := soloServer(t)
	h.SetService(func(*link.Operation, []byte) error { return errors.New("malformed") })
	sayHello(t, h, device, "127.0.0.2", 5)
	for _, size := range []int{2, 8, 63} {
		device.Inject("127.0.0.2", make([]byte, size))
	}
	testkit.Eventually(t, func() bool { return len(device.State()["unread"]) == 0 })
	l := h.Find(5, false)
	assert.Equal(t, link.StateUp, l.Stats().State)
	assert.EqualValues(t, 4, l.Stats().Traffic["receives_completed"])

	device.Inject("127.0.0.2", make([]byte, 64))
	testkit.Eventually(t, func() bool { return l.Stats().State == link.StateBroken })
	assert.Equal(t, []string{"127.0.0.2"}, device.State()["open"])
	sayHello(t, h, device, "127.0.0.2", 6)
	assert.Nil(t, h.Find(5, false), "until it is replaced")
}

func TestFailedCheckKeepsTheLinkUsable(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	l, err := newHandler(t, s, 0).Link(t.Context(), "127.0.0.1:7000")
	require.NoError(t, err)
	for _, rule := range []string{"isend * 0 19", "test * 0 4", "test * 0 status_error"} {
		s.device.Script(rule)
		assert.Equal(t, link.Failed, link.CodeOf(l.Check(testkit.Within(t, testkit.Timeout))), rule)
		s.device.Script()
		assert.NoError(t, l.Check(testkit.Within(t, testkit.Timeout)), rule)
	}
	assert.NoError(t, l.Unlink(testkit.Within(t, testkit.Timeout), false))
}

func TestFailedMessageOfAnExchangeBreaksTheLink(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	l, err := newHandler(t, s, 0).Link(t.Context(), "127.0.0.1:7000")
	require.NoError(t, err)
	op, err := l.Hold(t.Context())
	require.NoError(t, err)
	defer op.Release()
	s.device.Script("isend * 0 0 19 0")
	require.Error(t, op.Exchange(testkit.Within(t, testkit.Timeout), []fabric.Scatter{whole([]byte{1}, nil), whole([]byte{2}, nil), whole([]byte{3}, nil)}, nil))
	assert.Equal(t, link.StateBroken, l.Stats().State)
	assert.Equal(t, []string{"127.0.0.1 01"}, s.device.Events()["sent"], "the peer must not take the third for the second")
}

func TestCloseSaysGoodbyeAndLeavesNothingBehind(t *testing.T) {
	network := hccltest.NewNetwork()
	near, far := newSide(t, network, Config{Local: netip.MustParseAddr("127.0.0.2")}), newSide(t, network, Config{})
	client, server := newHandler(t, near, 5), newHandler(t, far, 0)
	address, err := server.Listen("127.0.0.1:0")
	require.NoError(t, err)
	l, err := client.Link(testkit.Within(t, testkit.Timeout), address)
	require.NoError(t, err)
	require.NoError(t, l.Check(testkit.Within(t, testkit.Timeout)))
	assert.Equal(t, "127.0.0.2:0", server.Find(5, false).Address())
	client.Close()
	assert.Empty(t, near.device.State())
	testkit.Eventually(t, func() bool { return server.Connections() == 0 })
	server.Close()
	assert.Empty(t, far.device.State())
}

func TestEndsThatDisagreeOnTheProtocolFailToLink(t *testing.T) {
	network := hccltest.NewNetwork()
	server := newHandler(t, newSide(t, network, Config{}), 0)
	address, err := server.Listen("127.0.0.1:0")
	require.NoError(t, err)
	_, err = newHandler(t, newSide(t, network, Config{Native: true}), 0).Link(testkit.Within(t, 300*time.Millisecond), address)
	assert.Equal(t, status.DeadlineExceeded, status.CodeOf(err))
	assert.Empty(t, server.Links())

	server = newHandler(t, newSide(t, network, Config{Native: true}), 0)
	address, err = server.Listen("127.0.0.1:0")
	require.NoError(t, err)
	l, err := newHandler(t, newSide(t, network, Config{}), 0).Link(testkit.Within(t, testkit.Timeout), address)
	require.NoError(t, err, "a hello has no answer")
	testkit.Eventually(t, func() bool { return l.Check(testkit.Within(t, testkit.Timeout)) != nil })
	assert.Empty(t, server.Links())
}
