package link

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestEachFailureHasItsReason(t *testing.T) {
	client, server, absent := newNode(t, nodeOptions{}), newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
	absent.Close()
	linked, unknown := peerEntry(1, server.address), peerEntry(2, absent.address)
	expect(t, client, OK, opLink, false, linked)
	one := func(op operator, entries ...entry) Request { return Request{Packed: pack(op, 1, false, entries...)} }
	uneven := pack(opLink, 1, false, linked, unknown)
	le.PutUint32(uneven[len(uneven)-pairBytes-4:], 9)

	tests := []struct {
		on      *node
		request Request
		code    Code // of the last entry
		reason  string
	}{
		{client, one(opLink), BadEntryCount, "0 entries, but must have 1 to 16"},
		{client, one(7, linked), InvalidParameter, "operation 7 is none of"},
		{client, one(opLink, linked), AlreadyLinked, "entry 0, link to cluster 1 at " + server.address + ": that id is linked already"},
		{client, one(opLink, linked, unknown), TimedOut, "entry 1, link to cluster 2 at " + absent.address + ": the deadline passed"},
		{client, one(opLink, linked, unknown, unknown), Duplicate, "entry 1 has the same id"},
		{client, Request{Packed: uneven}, InvalidParameter, "entry 1: it has 9 address pairs, but the first entry has 1"},
		{client, Request{Packed: uneven[:53]}, InvalidParameter, "ends at byte 84, but the request has 53"},
		{client, Request{Packed: uneven[:52], DeviceIndex: 1, Refusal: invalid("not today")}, InvalidParameter, "entry 1: not today"},
		{client, Request{Packed: pack(opLink, 1, false, unknown), DeviceIndex: 1}, InvalidParameter, "the device index is 1, but the entry has 1"},
		{client, one(opUnlink, unknown), NotLinked, "there is no such link"},
		{client, one(opUnlink, peerEntry(1, "127.0.0.9:1")), InvalidParameter, "does not run from 127.0.0.1 to 127.0.0.9"},
		{server, one(opUnlink, peerEntry(ownID, "127.0.0.1:0")), InvalidParameter, "takes a server unlink"},
		{server, one(opServerUnlink, peerEntry(ownID, "127.0.0.9:0")), NotLinked, "that id has linked from 127.0.0.1"},
		{absent, one(opLink, linked), Failed, "the node is closed"},
	}
	for _, tt := range tests {
		t.Run(tt.reason, func(t *testing.T) {
			answer := tt.on.Run(tt.request)
			last := answer.Entries[len(answer.Entries)-1]
			assert.Equal(t, tt.code, last.Code)
			assert.ErrorContains(t, last.Err, tt.reason)
			requireReasons(t, answer)
		})
	}
}

// requireReasons holds for every answer.
func requireReasons(t *testing.T, answer Answer) {
	for _, result := range append(slices.Clone(answer.Entries), answer.Result) {
		require.Equal(t, result.Code == OK, result.Err == nil, "%v", result)
		require.NotEqual(t, status.Unknown, status.CodeOf(result.Err))
	}
}

func TestOverlappingRequestsKeepTheirOwnReasons(t *testing.T) {
	client := newNode(t, nodeOptions{})
	var requests sync.WaitGroup
	for id := range uint64(32) {
		requests.Go(func() {
			answer := client.Run(Request{Packed: pack(opUnlink, 0, false, peerEntry(id, "127.0.0.1:1"))})
			assert.ErrorContains(t, answer.Entries[0].Err, fmt.Sprintf("cluster %d at", id))
		})
	}
	requests.Wait()
}

func TestTimeThatHasElapsedCountsAgainstTheTimeout(t *testing.T) {
	client, absent := newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
	absent.Close()
	const year = 365 * 24 * time.Hour
	request := Request{Packed: pack(opLink, uint64(year.Microseconds()), false, peerEntry(1, absent.address)), Elapsed: year}
	done := make(chan Code, 1)
	go func() { done <- client.Run(request).Code }()
	testkit.Eventually(t, func() bool { return len(done) > 0 })
	assert.Equal(t, TimedOut, <-done)
}
