package shm

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
)

const dialVariable = "SHM_TEST_DIAL"

func TestAnotherUserIsRefused(t *testing.T) {
	if name := os.Getenv(dialVariable); name != "" {
		require.NoError(t, syscall.Setuid(65534))
		_, err := New(stream.Config{}).Dial(t.Context(), fabric.Route{Remote: name})
		fmt.Println("dialer:", err)

		// A dialer that skips its own check still gets no further.
		fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
		require.NoError(t, err)
		require.NoError(t, syscall.Connect(fd, &syscall.SockaddrUnix{Name: "@" + name}))
		answer := make([]byte, 1024)
		n, err := syscall.Read(fd, answer)
		require.NoError(t, err)
		fmt.Printf("listener: %q\n", answer[:n])
		return
	}
	if os.Geteuid() != 0 {
		t.Skip("only root can start a process as another user")
	}
	name := fmt.Sprintf("podlink-test-%d", os.Getpid())
	listener, err := New(stream.Config{}).Listen(name)
	require.NoError(t, err)
	defer listener.Close()

	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run", t.Name())
	child.Env = append(os.Environ(), dialVariable+"="+name)
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Regexp(t, `dialer: .*same user.*ids 65534 and 0`, string(output))
	assert.Regexp(t, `listener: .*same user.*ids 0 and 65534`, string(output))
}
