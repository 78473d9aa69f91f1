package kvcache

import (
	"unsafe"

	"podlink/engine/internal/procfs"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// RegionLayout describes a region: a cache that is one block of that many bytes, for byte ranges.
func RegionLayout(bytes int) (Layout, error) {
	if bytes <= 0 {
		return Layout{}, status.Errorf(status.InvalidArgument, "a region needs at least 1 byte, not %d", bytes)
	}
	l := Layout{Tensors: 1, DType: tensor.Uint8, Shape: []int64{1, int64(bytes)}}
	return l, l.check()
}

// WrapRegion makes a cache of host memory that stays valid until the cache is closed. Since such
// memory often comes as a bare address, it checks that the process has all of it.
func WrapRegion(data []byte) (*Cache, error) {
	layout, err := RegionLayout(len(data))
	if err != nil {
		return nil, err
	}
	address := uintptr(unsafe.Pointer(&data[0]))
	readable, writable, err := procfs.Mapped(address, uintptr(len(data)))
	switch {
	case err != nil:
		return nil, status.Errorf(status.Unavailable, "check the region's address: %w", err)
	case !readable:
		return nil, status.Errorf(status.InvalidArgument, "the %d bytes at address %#x are not all readable memory of this process; for a GPU's memory, name the device", len(data), address)
	}
	wrap := memory.WrapReadOnly
	if writable {
		wrap = memory.Wrap
	}
	buffer := wrap(data, nil)
	defer buffer.Release()
	return WrapStrided(layout, []memory.Buffer{buffer})
}
