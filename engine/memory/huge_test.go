package memory

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// hugeKibibytes says how much of the mapping that starts at data is in huge pages.
func hugeKibibytes(t *testing.T, data []byte) (size int) {
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	_, own, _ := strings.Cut(string(maps), fmt.Sprintf("\n%x-", uintptr(unsafe.Pointer(&data[0]))))
	_, own, _ = strings.Cut(own, "ShmemPmdMapped:")
	_, err = fmt.Sscan(own, &size)
	require.NoError(t, err)
	return size
}

func TestLargeSharedBuffersAndTheirViewsGetHugePages(t *testing.T) {
	probe, err := newSegment(hugePageBytes, sharedAlone)
	require.NoError(t, err)
	defer probe.unmap()
	if probe.data[0] = 1; !hugePagesAllowed() || unix.Madvise(probe.data, unix.MADV_COLLAPSE) != nil {
		t.Skip("this kernel gives shared memory no huge pages")
	}
	fromNewPool := func(n int) (Buffer, error) {
		pool := NewSharedPool()
		defer pool.Close()
		return pool.Alloc(n)
	}
	for _, allocate := range []func(int) (Buffer, error){fromNewPool, AllocShared} {
		var b Buffer
		// A busy kernel may have none to give just then.
		for try := 0; try < 20 && (b.Len() == 0 || hugeKibibytes(t, b.data) < 4096); try++ {
			b.Release()
			b, err = allocate(2 * hugePageBytes)
			require.NoError(t, err)
			clear(b.data)
		}
		assert.Equal(t, 4096, hugeKibibytes(t, b.data), "the slots that are not in use take no memory")
		view, err := b.Isolate()
		require.NoError(t, err)
		assert.Zero(t, uintptr(unsafe.Pointer(&view.data[0]))%hugePageBytes)
		view.Release()
		b.Release()
	}
}

func TestACacheThatMayNotFitIsNotTouched(t *testing.T) {
	b, err := AllocShared(max(spareBytes()/4*3, 2*maxSlabBytes))
	require.NoError(t, err)
	defer b.Release()
	assert.Zero(t, hugeKibibytes(t, b.data))
}
