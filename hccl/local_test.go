package hccl

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/status"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

// sibling is another node of the same process, which knows the library by another name.
func (s side) sibling(t *testing.T) *Fabric {
	alias := filepath.Join(t.TempDir(), "alias.so")
	require.NoError(t, os.Symlink(s.device.Library, alias))
	f := New(Config{Library: alias})
	t.Cleanup(f.Close)
	return f
}

func requireBothIPs(t *testing.T, err error) {
	t.Helper()
	testkit.RequireCode(t, status.FailedPrecondition, err, "local IP 127.0.0.3", "on 127.0.0.2")
}

func TestSecondLocalIPIsRefusedUntilTheFirstIsFree(t *testing.T) {
	for name, occupy := range map[string]func(s side) fabric.Conn{
		"dialed": func(s side) fabric.Conn { return testkit.Must(s.Dial(t.Context(), route("127.0.0.2", "127.0.0.8:1"))) },
		"accepted": func(s side) fabric.Conn {
			listener := testkit.Must(s.Listen("127.0.0.2:1"))
			defer listener.Close()
			s.device.Arrive("127.0.0.8")
			return testkit.Must(listener.Accept())
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSide(t, hccltest.Solo, Config{})
			first, second := occupy(s), s.sibling(t)
			requireBothIPs(t, testkit.ErrOf(second.Dial(t.Context(), route("127.0.0.3", "127.0.0.9:1"))))
			requireBothIPs(t, testkit.ErrOf(second.Listen("127.0.0.3:1")))
			require.NoError(t, first.Close())
			assert.NoError(t, testkit.ErrOf(second.Dial(t.Context(), route("127.0.0.3", "127.0.0.9:1"))))
			assert.NoError(t, testkit.ErrOf(second.Listen("127.0.0.3:1")))
		})
	}
}

type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	l <- strings.TrimSpace(string(line))
	return len(line), nil
}

func TestListenerIsInTheWayOfAnotherButNotOfADial(t *testing.T) {
	lines := make(logLines, 10)
	s := newSide(t, hccltest.Solo, Config{Config: stream.Config{Log: slog.New(slog.NewTextHandler(lines, nil))}})
	listener, second := testkit.Must(s.Listen("127.0.0.2:1")), s.sibling(t)
	requireBothIPs(t, testkit.ErrOf(second.Listen("127.0.0.3:1")))
	requireBothIPs(t, testkit.ErrOf(second.Dial(t.Context(), route("127.0.0.3", listener.Address()))))

	dialed := testkit.Must(s.Dial(t.Context(), route("127.0.0.3", "127.0.0.9:1")))
	s.device.Arrive("127.0.0.8")
	assert.Contains(t, testkit.Receive(t, lines), "local IP 127.0.0.2 while this process has connections on 127.0.0.3")
	require.NoError(t, dialed.Close())
	s.device.Arrive("127.0.0.8")
	assert.NoError(t, testkit.ErrOf(listener.Accept()))
}

func TestDialWithoutALocalIPUsesThatOfTheProcess(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	for _, remote := range []string{"127.0.0.8:1", "127.0.0.9:1"} {
		conn := testkit.Must(s.Dial(t.Context(), fabric.Route{Remote: remote}))
		assert.Equal(t, "127.0.0.8:0", conn.Info().Local.String())
	}
}
