package shm

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"podlink/engine/fabric/stream"
	"podlink/engine/memory"
	"podlink/engine/wire"
)

func socketPair(t *testing.T) (ends [2]*net.UnixConn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "")
		conn, err := net.FileConn(file)
		require.NoError(t, err)
		require.NoError(t, file.Close())
		t.Cleanup(func() { _ = conn.Close() })
		ends[i] = conn.(*net.UnixConn)
	}
	return ends
}

// FuzzNotices sends notices with a real segment attached, and then names a loan.
func FuzzNotices(f *testing.F) {
	const segmentBytes = memory.ShareThreshold
	shared, err := memory.AllocShared(segmentBytes)
	require.NoError(f, err)
	defer shared.Release()
	segment, _ := shared.Segment()

	var seed wire.Writer
	for _, n := range []notice{{kind: segmentOffered, id: 1}, {kind: segmentOffered, id: 2}, {kind: loanReturned, id: 3}, {kind: segmentGone, id: 2}} {
		seed.U64(uint64(n.kind))
		seed.U64(n.id)
	}
	f.Add([]byte(seed), uint64(64), uint32(100))
	f.Add([]byte(seed[:20]), uint64(segmentBytes), uint32(1))
	f.Add([]byte(seed), uint64(1<<64-1), uint32(2))
	f.Fuzz(func(t *testing.T, notices []byte, offset uint64, size uint32) {
		ends := socketPair(t)
		pipe, err := newPipe(ends[0])
		require.NoError(t, err)
		l := newLender(pipe)
		defer l.Close()
		_, _, err = ends[1].WriteMsgUnix(notices[:min(len(notices), 4096)], unix.UnixRights(segment.FD()), nil)
		require.NoError(t, err)
		require.NoError(t, ends[1].CloseWrite())
		require.Error(t, l.Serve())

		for id := range l.imports {
			if view, err := l.Borrow(stream.Loan{ID: 1, Segment: id, Offset: offset}, int(size)); err == nil {
				require.True(t, size == 0 || offset <= segmentBytes && offset+uint64(size) <= segmentBytes)
				require.Equal(t, make([]byte, size), append([]byte{}, view.Bytes()...))
				view.Release()
			}
		}
	})
}
