package memory_test

import (
	"bytes"
	"os"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

const shareable = memory.ShareThreshold

func holdsOnly(b memory.Buffer, fill byte) bool {
	return bytes.Count(b.Bytes(), []byte{fill}) == b.Len()
}

func address(b memory.Buffer) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b.Bytes()))) }

func TestLiveBuffersAreAlignedAndNeverOverlap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pool := memory.NewSharedPool()
		defer pool.Close()
		live := map[byte]memory.Buffer{}
		for range 100 {
			fill := rapid.ByteMax(20).Draw(t, "fill")
			if b, held := live[fill]; held {
				require.True(t, holdsOnly(b, fill))
				b.Release()
				delete(live, fill)
				continue
			}
			live[fill] = testkit.Filled(t, pool, rapid.IntRange(0, 3*shareable).Draw(t, "size"), fill)
			require.Zero(t, address(live[fill])%memory.Alignment)
		}
		for fill, b := range live {
			require.True(t, holdsOnly(b, fill))
			b.Release()
		}
	})
}

func TestAPoolReusesMemoryAndGivesItBackWhenIdle(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		pool := memory.NewSharedPool()
		first := testkit.Filled(t, pool, 1<<20, 1)
		segment, _ := first.Segment()
		var unmapped atomic.Bool
		segment.Watch(t, func() { unmapped.Store(true) })
		first.Release()

		second := testkit.Filled(t, pool, 1<<20, 2)
		assert.Equal(t, address(first), address(second))
		time.Sleep(time.Minute)
		assert.False(t, unmapped.Load(), "memory in use was given back")
		second.Release()
		time.Sleep(time.Minute)
		assert.True(t, unmapped.Load())
	})
}

func TestImpossibleSizesAreErrors(t *testing.T) {
	for _, size := range []int{-1, memory.MaxBytes, memory.MaxBytes + 1} {
		_, err := memory.AllocShared(size)
		assert.Equal(t, status.ResourceExhausted, status.CodeOf(err), "%d bytes", size)
	}
}

func TestWrappedMemoryIsReleasedOnceAtTheLastReference(t *testing.T) {
	releases := 0
	b := memory.Wrap(make([]byte, 8), func() { releases++ })
	part := b.Slice(2, 4).Retain()
	b.Release()
	assert.Zero(t, releases)
	part.Release()
	assert.Equal(t, 1, releases)
	assert.Panics(t, b.Release)
}

// borrow maps b as another process would.
func borrow(t *testing.T, b memory.Buffer) (view func() memory.Buffer) {
	segment, offset := b.Segment()
	fd, err := unix.Dup(segment.FD())
	require.NoError(t, err)
	imported, err := memory.ImportSegment(fd)
	require.NoError(t, err)
	t.Cleanup(imported.Close)
	return func() memory.Buffer {
		v, err := imported.View(offset, b.Len(), func() {})
		require.NoError(t, err)
		return v
	}
}

func TestWritesToAViewStayInIt(t *testing.T) {
	t.Run("small pages", func(t *testing.T) { testWritesToAViewStayInIt(t, shareable+100) })
	t.Run("huge pages", func(t *testing.T) { testWritesToAViewStayInIt(t, 5<<20) })
}

func testWritesToAViewStayInIt(t *testing.T, size int) {
	pool := memory.NewSharedPool()
	defer pool.Close()
	owned := testkit.Filled(t, pool, size, 1)
	defer owned.Release()
	isolate := func() memory.Buffer {
		v, err := owned.Isolate()
		require.NoError(t, err)
		return v
	}
	for _, view := range []func() memory.Buffer{borrow(t, owned), isolate} {
		first, second := view(), view()
		first.Bytes()[shareable] = 9
		assert.True(t, holdsOnly(owned, owned.Bytes()[0]))
		assert.Equal(t, owned.Bytes(), second.Bytes())
		first.Release()
		second.Release()

		// The lasting mapping forgets the write, and follows the owner again.
		copy(owned.Bytes(), bytes.Repeat([]byte{owned.Bytes()[0] + 1}, owned.Len()))
		third := view()
		assert.Equal(t, address(first), address(third))
		assert.Equal(t, owned.Bytes(), third.Bytes())
		third.Release()
	}
}

func TestAbandonedMemoryIsNotReusedAndOutlivesItsPool(t *testing.T) {
	pool := memory.NewSharedPool()
	lent := testkit.Filled(t, pool, shareable, 1)
	view := borrow(t, lent)()
	defer view.Release()
	lent.Abandon()
	testkit.Filled(t, pool, shareable, 2).Release()
	pool.Close()
	assert.True(t, holdsOnly(view, 1))
}

func TestABorrowerCannotChangeASegment(t *testing.T) {
	b, err := memory.AllocShared(shareable)
	require.NoError(t, err)
	defer b.Release()
	segment, _ := b.Segment()
	assert.ErrorIs(t, unix.Ftruncate(segment.FD(), 0), unix.EPERM)
	_, err = unix.Mmap(segment.FD(), 0, shareable, unix.PROT_WRITE, unix.MAP_SHARED)
	assert.ErrorIs(t, err, unix.EPERM)
}

func TestImportRefusesWhatCouldCrashIt(t *testing.T) {
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	require.NoError(t, unix.Ftruncate(fd, int64(os.Getpagesize())))
	sealed, err := unix.Dup(fd)
	require.NoError(t, err)
	_, err = memory.ImportSegment(fd)
	assert.ErrorContains(t, err, "not sealed")

	_, err = unix.FcntlInt(uintptr(sealed), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	require.NoError(t, err)
	imported, err := memory.ImportSegment(sealed)
	require.NoError(t, err)
	defer imported.Close()
	for _, span := range [][2]int{{-1, 1}, {0, 0}, {1, os.Getpagesize()}, {1 << 62, 1 << 62}} {
		_, err := imported.View(span[0], span[1], nil)
		assert.Equal(t, status.OutOfRange, status.CodeOf(err), "span %v", span)
	}
}

func TestPrivateMemoryStandsInWhenNoDescriptorIsLeft(t *testing.T) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	before := memory.CurrentUsage().ShareFailures
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 0, Max: limit.Max}))
	b, err := memory.AllocShared(shareable)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	require.NoError(t, err)
	defer b.Release()
	segment, _ := b.Segment()
	assert.Nil(t, segment)
	assert.Equal(t, before+1, memory.CurrentUsage().ShareFailures)
}

func TestNobodyIsInsideAGateOnceItIsClosed(t *testing.T) {
	var parent memory.Gate
	child := memory.Gate{Parent: &parent}
	require.True(t, child.Enter())
	var closed atomic.Bool
	go func() {
		parent.Close()
		closed.Store(true)
	}()
	testkit.Eventually(t, func() bool {
		open := child.Enter()
		if open {
			child.Leave()
		}
		return !open
	})
	assert.False(t, closed.Load(), "Close returned with someone inside")
	child.Leave()
	testkit.Eventually(t, closed.Load)
	assert.False(t, child.Enter())
}

func TestViewsFollowTheirOwnerThoughTheHostLocksThem(t *testing.T) {
	owned, err := memory.AllocShared(shareable)
	require.NoError(t, err)
	defer owned.Release()
	view := borrow(t, owned)

	// Locking a writable mapping copies it, as mlockall does to those not in use.
	first := view()
	if err := unix.Mlock(first.Bytes()); err != nil {
		t.Skipf("cannot lock memory: %v", err)
	}
	first.Release()
	owned.Bytes()[0] = 1
	lasting := view()
	assert.EqualValues(t, 1, lasting.Bytes()[0])

	lasting.Follow()
	require.NoError(t, unix.Mlock(lasting.Bytes()))
	owned.Bytes()[0] = 2
	assert.EqualValues(t, 2, lasting.Bytes()[0])
	lasting.Release()

	again := view()
	defer again.Release()
	again.Bytes()[0] = 3
	assert.EqualValues(t, 2, owned.Bytes()[0])
}
