package link

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestSixteenPeersLinkCheckAndUnlink(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client := newNode(t, o)
		var (
			servers []*node
			entries []entry
		)
		for i := range uint64(MaxEntries) {
			servers = append(servers, newNode(t, o))
			entries = append(entries, peerEntry(100+i, servers[i].address))
		}
		expect(t, client, OK, opLink, false, entries...)
		expect(t, client, AlreadyLinked, opLink, false, entries...)
		for i, server := range servers {
			assert.Equal(t, OK, check(client, entries[i].remoteID, testkit.Timeout))
			assert.NotNil(t, server.Find(ownID, false), "filed under the id of the hello")
		}
		expect(t, client, OK, opUnlink, false, entries...)
		expect(t, client, NotLinked, opUnlink, false, entries...)
		for _, server := range servers {
			assert.Empty(t, server.Links())
		}
		stats := client.Stats()
		assert.Equal(t, []int64{4, 16, 16, 32, 0},
			[]int64{stats.Requests, stats.Linked.Succeeded, stats.Linked.Failed, stats.Unlinked.Succeeded, stats.Unlinked.Failed})
		took := stats.Linked.Time
		assert.IsNonDecreasing(t, []float64{math.SmallestNonzeroFloat64, took.MinSeconds, took.MeanSeconds, took.MaxSeconds})
	})
}

func TestServerUnlinkDropsSixteenClientsForGood(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		server := newNode(t, o)
		var (
			clients        []*node
			dialed, served []entry
		)
		for i := range uint64(MaxEntries) {
			e := peerEntry(1, server.address)
			e.localID, e.local = 100+i, peerEntry(0, fmt.Sprintf("127.0.0.%d:0", 2+i%4)).remote
			clients, dialed = append(clients, newNode(t, o)), append(dialed, e)
			served = append(served, peerEntry(e.localID, e.local.String()))
			expect(t, clients[i], OK, opLink, false, e)
		}
		expect(t, server, InvalidParameter, opUnlink, false, served[0])
		expect(t, server, InvalidParameter, opServerUnlink, false, peerEntry(100, "127.0.0.3:0"))
		expect(t, server, NotLinked, opServerUnlink, false, peerEntry(100, "127.0.0.99:0"))
		expect(t, server, OK, opServerUnlink, false, served...)
		testkit.Eventually(t, func() bool { return server.Stats().Linked.Failed >= 2*MaxEntries })
		assert.Empty(t, server.Links(), "the clients have redialed in vain")

		assert.Zero(t, clients[0].Stats().Reconnections)
		assert.Equal(t, Failed, check(clients[0], 1, testkit.Timeout))
		expect(t, clients[0], GoodbyeFailed, opUnlink, false, dialed[0])
		expect(t, clients[0], OK, opLink, false, dialed[0])
		assert.Equal(t, OK, check(clients[0], 1, testkit.Timeout))
	})
}

func TestAbsentPeerHoldsUpNoOther(t *testing.T) {
	client, present, absent := newNode(t, nodeOptions{}), newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
	absent.Close()
	stalled := make(chan []Code)
	go func() {
		_, results := run(client.Handler, pack(opLink, math.MaxUint64, false, peerEntry(1, absent.address), peerEntry(2, present.address)))
		stalled <- results
	}()
	testkit.Eventually(t, func() bool { return check(client, 2, testkit.Timeout) == OK })
	expect(t, client, Busy, opLink, false, peerEntry(1, present.address))
	expect(t, client, OK, opUnlink, false, peerEntry(2, present.address))

	code, results := run(client.Handler, pack(opLink, 1, false, peerEntry(3, absent.address)))
	assert.Equal(t, []Code{TimedOut, TimedOut}, append(results, code))
	newNode(t, nodeOptions{listen: absent.address})
	assert.Equal(t, []Code{OK, OK}, <-stalled)
}

func TestRequestsAndLinkShareOneTable(t *testing.T) {
	client, server := newNode(t, nodeOptions{}), newNode(t, nodeOptions{clusterID: 9})
	e := peerEntry(9, server.address)
	client.linkTo(t, server)
	expect(t, client, AlreadyLinked, opLink, false, e)
	expect(t, client, OK, opUnlink, false, e)

	expect(t, client, OK, opLink, false, e)
	l, err := client.Link(context.Background(), server.address)
	require.NoError(t, err)
	assert.Same(t, client.Find(9, true), l)
}

func TestOverlappingRequestsLinkAnIDOnce(t *testing.T) {
	client, server := newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
	var requests sync.WaitGroup
	for range 8 {
		requests.Go(func() {
			_, results := run(client.Handler, pack(opLink, 0, false, peerEntry(1, server.address)))
			assert.Subset(t, []Code{OK, AlreadyLinked, Busy}, results)
		})
	}
	requests.Wait()
	assert.EqualValues(t, 1, client.Stats().Linked.Succeeded)
	assert.Len(t, server.Links(), 1)
}

// refusingFabric reaches nobody, so any address is safe with it.
type refusingFabric struct{ fabric.Fabric }

func (refusingFabric) Dial(context.Context, fabric.Route) (fabric.Conn, error) {
	return nil, status.Errorf(status.Internal, "refused")
}

func TestMalformedRequests(t *testing.T) {
	two := pack(opLink, 0, false, peerEntry(1, "127.0.0.1:1"), peerEntry(2, "127.0.0.1:1"))
	hugeCount := slices.Clone(two)
	le.PutUint32(hugeCount[headerBytes+16:], math.MaxUint32)
	tests := []struct {
		name    string
		request []byte
		code    Code
		results []Code
	}{
		{"nothing", nil, InvalidParameter, nil},
		{"short header writes no slot", two[:headerBytes-1], InvalidParameter, nil},
		{"header alone", two[:headerBytes], InvalidParameter, []Code{InvalidParameter, InvalidParameter}},
		{"first entry without its addresses", two[:headerBytes+entryBytes], InvalidParameter, []Code{InvalidParameter, InvalidParameter}},
		{"last entry one byte short", two[:len(two)-1], OK, []Code{LinkFailed, InvalidParameter}},
		{"bytes after the last entry are ignored", append(slices.Clone(two), 1, 2, 3), OK, []Code{LinkFailed, LinkFailed}},
		{"address count that overflows", hugeCount, InvalidParameter, []Code{InvalidParameter, InvalidParameter}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			h := NewHandler(Config{Fabric: refusingFabric{}})
			defer h.Close()
			code, results := run(h, tt.request)
			assert.Equal(t, tt.code, code)
			assert.Equal(t, tt.results, results)
			assert.EqualValues(t, len(results), h.Stats().Linked.Failed)
		})
	}
	for _, size := range []int{0, checkRequestBytes - 1, checkRequestBytes + 1} {
		assert.Equal(t, InvalidParameter, NewHandler(Config{}).HandleCheck(make([]byte, size)))
	}
}

func TestLimitOf512AppliesToLinksOnly(t *testing.T) {
	client, server := newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
	defer fillTable(client.Handler, MaxRequestedLinks-1)()
	first, second := peerEntry(1, server.address), peerEntry(2, server.address)
	expect(t, client, InvalidParameter, opLink, false, first, second)
	expect(t, client, OK, opLink, false, first)
	expect(t, client, InvalidParameter, opLink, false, second)
	assert.Zero(t, client.Stats().Linked.Failed, "no entry reached validation")
	expect(t, client, OK, opUnlink, false, first)
}

func TestHostCodes(t *testing.T) {
	assert.Equal(t, []uint32{0, 0x5010B001, 0x5010B01B, 0xFFFFFFFF, 0xFFFFFFFF},
		[]uint32{OK.Host(), TimedOut.Host(), Busy.Host(), Failed.Host(), DriverFailed.Host()})
}

func FuzzHandleRequest(f *testing.F) {
	for op := range operator(4) {
		f.Add(pack(op, 0, true, peerEntry(1, "127.0.0.1:1"), peerEntry(1, "127.0.0.2:1")), int64(0))
		f.Add(pack(op, math.MaxUint64, false, peerEntry(0, "127.0.0.1:1")), int64(math.MinInt64))
	}
	f.Add(make([]byte, checkRequestBytes), int64(1))
	f.Fuzz(func(t *testing.T, request []byte, deviceIndex int64) {
		h := NewHandler(Config{Fabric: refusingFabric{}})
		defer h.Close()
		results := [MaxEntries]int32(slices.Repeat([]int32{sentinel}, MaxEntries))
		answer := h.Run(Request{Packed: request, DeviceIndex: deviceIndex})
		requireReasons(t, answer)
		code := answer.CopyTo(&results)
		written := 0
		if header, ok := parseHeader(request); ok {
			if written = int(header.count); written == 0 || written > MaxEntries {
				written = MaxEntries
			}
		}
		require.Contains(t, []Code{OK, InvalidParameter, BadEntryCount}, code)
		require.NotContains(t, results[:written], int32(sentinel))
		require.NotContains(t, results[:written], int32(Failed), "an entry panicked")
		require.Subset(t, []int32{sentinel}, results[written:])
		require.Zero(t, h.Connections())
		require.Contains(t, []Code{NotLinked, InvalidParameter}, h.HandleCheck(request))
	})
}

func TestEveryTimeoutIsUsable(t *testing.T) {
	assert.Equal(t, time.Second, Timeout(0, time.Second))
	assert.Equal(t, 5*time.Microsecond, Timeout(5, time.Second))
	for _, micros := range []uint64{1 << 53, 1 << 63, math.MaxUint64} {
		assert.Greater(t, time.Until(time.Now().Add(Timeout(micros, 0))), 100*365*24*time.Hour)
	}
}
