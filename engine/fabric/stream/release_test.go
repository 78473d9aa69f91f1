package stream

import (
	"encoding/hex"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"podlink/engine/fabric"
	"podlink/tests/testkit"
)

// The first release made these, with the secret "s" and this greeting on both sides. They are
// checked even in a checkout whose history is too short for tests/compat to build that release.
const (
	releasedGreeting = "01000000000000000200000000000000010100ca9a3b00000000030000000000000004000000000000000103020000000000" +
		"a115c2e4196f0ee6199c559b87bb1092bb60272c32b7fc9e3c0e2f19326af52b"
	releasedProof = "d94cacb3cf7a4a8eecea84aaed2beaa8039c3898527ab0cb4f7d02caef5bf693"
)

func TestTheHandshakeIsThatOfTheFirstReleaseAndMayGrow(t *testing.T) {
	recorded := testkit.Must(hex.DecodeString(releasedGreeting))
	want := greeting{
		identity: fabric.Identity{Life: 1, ClusterID: 2}, hasSecret: true, checksums: true, silence: time.Second,
		linkToken: 3, place: place{connection: 4, index: 1, count: 3},
	}
	assert.Equal(t, want, testkit.Must(parseGreeting(recorded)))
	nonceAt := len(recorded) - nonceBytes
	assert.Equal(t, recorded[:nonceAt], want.encode()[:nonceAt])
	assert.Equal(t, releasedProof, hex.EncodeToString(Config{Secret: "s"}.proof("dialer", want, recorded, recorded)))

	want.parts, want.trimsSecret = true, true
	assert.Equal(t, want, testkit.Must(parseGreeting(slices.Concat(recorded, []byte("\x01\x01a later release's field")))))
}
