package hccltest

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func mapAt(t testing.TB, address unsafe.Pointer, size, flags int) []byte {
	start, err := unix.MmapPtr(-1, 0, address, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags)
	require.NoError(t, err)
	return unsafe.Slice((*byte)(start), size)
}

// Map returns a mapping of zeros that lasts until the test ends, as a host's memory.
func Map(t testing.TB, size int) []byte {
	data := mapAt(t, nil, size, 0)
	t.Cleanup(func() { require.NoError(t, unix.MunmapPtr(unsafe.Pointer(&data[0]), uintptr(size))) })
	return data
}

// Remap puts fresh pages in the place of Map's, as a host does that frees memory and allocates again.
func Remap(t testing.TB, data []byte) { mapAt(t, unsafe.Pointer(&data[0]), len(data), unix.MAP_FIXED) }

// MakeReadOnly protects Map's memory.
func MakeReadOnly(t testing.TB, data []byte) { require.NoError(t, unix.Mprotect(data, unix.PROT_READ)) }
