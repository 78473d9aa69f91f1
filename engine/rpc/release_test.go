package rpc

import (
	"encoding/hex"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

// The first release encoded the frames in this file. They are checked even in a checkout
// whose history is too short for tests/compat to build that release.
const (
	releasedOpen          = "010500000000000000010000000700000000000000030000006f6c64"
	releasedUnknownMethod = "\x03\a\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\f\x00\x00\x00:\x00\x00\x00" +
		"this node has no method \"a.b\"; it may run an older release\x00\x00\x00\x00"
)

func TestFramesAreThoseOfTheFirstRelease(t *testing.T) {
	for recorded, want := range map[string]frame{
		releasedOpen: {kind: kindOpen, id: 5, ids: []uint64{7}, name: []byte("old"), body: []byte{}},
		"02070000000000000001000000060000000000000003000000612e6200ca9a3b000000000071": {
			kind: kindCall, id: 7, ids: []uint64{6}, name: []byte("a.b"), timeout: time.Second, body: []byte("q"),
		},
		"03070000000000000000000000010000000072":     {kind: kindReply, id: 7, cached: true, body: []byte("r")},
		"04070000000000000000000000":                 {kind: kindCancel, id: 7, body: []byte{}},
		"050000000000000000010000000700000000000000": {kind: kindAcknowledge, ids: []uint64{7}, body: []byte{}},
	} {
		assert.Equal(t, recorded, hex.EncodeToString(want.encode()))
		assert.Equal(t, want, testkit.Must(parseFrame(testkit.Must(hex.DecodeString(recorded)))))
	}
}

// openedBy returns the session that the first release's open starts, with more bytes after it.
func openedBy(t *testing.T, more ...byte) *Session {
	e := endpoint{newPeer(NewHub(link.Config{}), new(link.Link))}
	e.Connected(discardingConn{})
	require.NoError(t, e.Receive(headerOnly(slices.Concat(testkit.Must(hex.DecodeString(releasedOpen)), more))))
	return e.Current()
}

func TestAnOpenMayHaveAnyNumberOfFeatureBytes(t *testing.T) {
	assert.Empty(t, openedBy(t).Stats().Features)
	assert.Equal(t, "columns", openedBy(t, 1).Stats().Features)
	assert.Equal(t, "columns,bit 9", openedBy(t, 1, 2, 0, 0, 0, 0, 0, 0, 0xff, 0xff).Stats().Features)
}

func TestTheFirstReleasesAnswerToAnUnknownMethodIsExplained(t *testing.T) {
	reply := testkit.Must(parseFrame([]byte(releasedUnknownMethod)))
	testkit.RequireCode(t, status.Unimplemented, openedBy(t).explain("a.b", reply.err), `peer "old" cannot serve "a.b": it runs an older release`)
}
