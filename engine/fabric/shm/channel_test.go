package shm

import (
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/wire"
	"podlink/tests/fakeclock"
)

func newChannel(t *testing.T) (c *channel, peer *net.UnixConn) {
	ends := socketPair(t)
	pipe, err := newPipe(ends[0])
	require.NoError(t, err)
	return &channel{pipe: pipe}, ends[1]
}

func idsIn(records []byte) (ids []uint64) {
	for r := wire.NewReader(records); r.Len() > 0; {
		_, id := r.U64(), r.U64()
		ids = append(ids, id)
	}
	return ids
}

// arrived returns the ids of the notices that lie in a socket, without waiting for any.
func arrived(t *testing.T, peer *net.UnixConn) []uint64 {
	synctest.Wait()
	socket, err := peer.SyscallConn()
	require.NoError(t, err)
	records, n := make([]byte, 4096), 0
	require.NoError(t, socket.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), records) }))
	return idsIn(records[:max(n, 0)])
}

func TestAReturnWaitsOnlyBehindAnotherAndNotForLong(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		c, peer := newChannel(t)
		for range 2 {
			c.giveBack(1, memory.ShareThreshold)
			assert.Equal(t, []uint64{1}, arrived(t, peer))
			c.giveBack(2, memory.ShareThreshold)
			c.giveBack(3, memory.ShareThreshold)
			assert.Empty(t, arrived(t, peer))
			time.Sleep(timers.LoanReturnDelay)
			assert.Equal(t, []uint64{2, 3}, arrived(t, peer))
			time.Sleep(timers.LoanReturnDelay)
		}
	})
}

func TestDelayedReturnsAreBounded(t *testing.T) {
	for size, loans := range map[int]int{maxDelayedBytes: 1, maxDelayedBytes / 4: 4, 1: maxDelayedLoans} {
		fakeclock.Run(t, func(t *testing.T) {
			c, peer := newChannel(t)
			c.giveBack(1, size)
			require.Len(t, arrived(t, peer), 1)
			for range 2 * loans {
				c.giveBack(2, size)
			}
			assert.Len(t, arrived(t, peer), 2*loans, "loans of %d bytes", size)
		})
	}
}

func TestAnotherNoticeTakesDelayedReturnsAlong(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		c, peer := newChannel(t)
		c.giveBack(1, 1)
		c.giveBack(2, 1)
		c.post(notice{kind: segmentGone, id: 3})
		assert.Equal(t, []uint64{1, 2, 3}, arrived(t, peer))
		time.Sleep(timers.LoanReturnDelay)
		assert.Empty(t, arrived(t, peer))
	})
}

func TestEveryLoanGoesBackOnceThroughAFullSocket(t *testing.T) {
	c, peer := newChannel(t)
	require.NoError(t, c.pipe.socket.SetWriteBuffer(1))
	want := make([]uint64, 10_001)
	for i := range want {
		want[i] = uint64(i)
		c.giveBack(want[i], memory.ShareThreshold)
	}
	records := make([]byte, len(want)*noticeBytes)
	require.NoError(t, peer.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err := io.ReadFull(peer, records)
	require.NoError(t, err)
	assert.Equal(t, want, idsIn(records))
}
