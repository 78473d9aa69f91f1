package rpc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/link"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// discardingConn is the connection to a peer that is played by the test.
type discardingConn struct{ fabric.Conn }

func (discardingConn) Info() fabric.Info     { return fabric.Info{} }
func (discardingConn) Send(m fabric.Message) { m.Finish(nil) }

type headerOnly []byte

func (h headerOnly) Header() []byte                             { return h }
func (headerOnly) ScatterLen() int                              { return 0 }
func (headerOnly) Read(fabric.Scatter) ([]memory.Buffer, error) { return nil, nil }

// playedPeer returns an open session whose "count" method answers at once.
func playedPeer(t testing.TB) (receive func(header []byte) error, s *Session, runs *int) {
	hub := NewHub(link.Config{})
	runs = new(int)
	hub.Handle("count", Handler{Serve: func(r *Incoming) {
		*runs++
		r.Reply(Message{})
	}})
	e := endpoint{newPeer(hub, new(link.Link))}
	e.Connected(discardingConn{})
	require.NoError(t, e.Receive(headerOnly((&frame{kind: kindOpen}).encode())))
	t.Cleanup(func() { e.Closed(fabric.ErrClosed) })
	return func(header []byte) error { return e.Receive(headerOnly(header)) }, e.Current(), runs
}

func countCall(id uint64) []byte {
	return (&frame{kind: kindCall, id: id, name: []byte("count")}).encode()
}

func TestACancellationThatOvertakesItsCallStopsIt(t *testing.T) {
	receive, s, runs := playedPeer(t)
	require.NoError(t, receive((&frame{kind: kindCancel, id: 1}).encode()))
	require.NoError(t, receive(countCall(1)))
	assert.Zero(t, *runs)
	require.NoError(t, receive((&frame{kind: kindAcknowledge, ids: []uint64{1}}).encode()))
	assert.Empty(t, s.requests)
	assert.Zero(t, s.replies.Size())
}

func TestAPeerThatNeverAcknowledgesIsCutOff(t *testing.T) {
	receive, s, _ := playedPeer(t)
	for id := range uint64(MaxUnacknowledged) {
		require.NoError(t, receive(countCall(id)))
	}
	assert.Equal(t, status.ResourceExhausted, status.CodeOf(receive(countCall(MaxUnacknowledged))))
	assert.Equal(t, MaxUnacknowledged, s.replies.Size())
}

func FuzzCallFrames(f *testing.F) {
	seeds := []frame{
		{kind: kindOpen, id: 3, ids: []uint64{1}, name: []byte("peer")},
		{kind: kindCall, id: 1, name: []byte("count"), timeout: time.Second, body: []byte("body")},
		{kind: kindReply, id: 1, cached: true, err: status.Errorf(status.NotFound, "gone")},
		{kind: kindCancel, id: 1},
		{kind: kindAcknowledge, ids: []uint64{1, 2}},
	}
	for _, first := range seeds {
		for _, second := range seeds {
			f.Add(first.encode(), second.encode())
		}
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		finished := 0
		t.Cleanup(func() { require.Equal(t, 1, finished, "a call must be done exactly once") })
		receive, s, _ := playedPeer(t)
		s.Start(Request{Method: "any"}, func(Message, error) { finished++ })
		for _, header := range [][]byte{first, second, first} {
			if receive(header) != nil {
				return
			}
		}
	})
}
