package stream

import (
	"crypto/hmac"
	"crypto/sha256"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/wire"
)

// memoryPipe is a Pipe over one end of net.Pipe.
type memoryPipe struct{ net.Conn }

func (p memoryPipe) Read(pieces [][]byte, _ *memory.Gate) (int, error) { return p.Conn.Read(pieces[0]) }

func (p memoryPipe) Write(pieces [][]byte, _ *memory.Gate, _ bool) (int, error) {
	return p.Conn.Write(pieces[0])
}

// shakeHands runs dial against a node with the secret, and returns what each made of it.
func shakeHands(secret string, dial func(Pipe) error) (dialed, accepted error) {
	near, far := net.Pipe()
	answered := make(chan error)
	go func() {
		_, _, err := Config{Secret: secret}.withDefaults().answer(memoryPipe{far}, func(place) error { return nil })
		if err != nil {
			Refuse(memoryPipe{far}, err)
		}
		answered <- err
	}()
	return dial(memoryPipe{near}), <-answered
}

func TestWhiteSpaceAroundASecretDoesNotCount(t *testing.T) {
	tests := []struct {
		dialer, acceptor string
		same             bool
	}{
		{"key\n", "key", true}, {"key", "key\r\n", true}, {"\uFEFFkey\n", " key\t", true}, {"\n", "\n", true},
		{"k ey", "key", false}, {"key\n", "other\n", false}, {"\n", " ", false},
	}
	for _, tt := range tests {
		dialed, accepted := shakeHands(tt.acceptor, func(pipe Pipe) error {
			_, err := Config{Secret: tt.dialer}.withDefaults().greet(pipe, fabric.Route{}, place{})
			return err
		})
		for _, err := range []error{dialed, accepted} {
			if tt.same {
				assert.NoError(t, err, "%+v", tt)
			} else {
				assert.ErrorContains(t, err, "different secrets", "%+v", tt)
			}
		}
	}
}

func TestAnOlderPeerProvesItsSecretByteForByte(t *testing.T) {
	olderDialer := func(secret string) func(Pipe) error {
		return func(pipe Pipe) error {
			older := Config{Secret: secret}.withDefaults().greeting()
			older.trimsSecret = false
			sent := older.encode()
			received, err := exchange(pipe, sent)
			require.NoError(t, err)
			var transcript wire.Writer
			transcript.Text("dialer")
			transcript.Bytes(sent)
			transcript.Bytes(received)
			mac := hmac.New(sha256.New, []byte(secret))
			mac.Write(transcript)
			_, err = exchange(pipe, mac.Sum(nil))
			return err
		}
	}
	dialed, _ := shakeHands("key\n", olderDialer("key\n"))
	require.NoError(t, dialed)
	dialed, _ = shakeHands("key", olderDialer("key\n"))
	assert.ErrorContains(t, dialed, "newline")
}
