package cuda

import (
	"math/bits"
	"sync"
	"unsafe"

	"podlink/engine/memory"
)

const (
	minStagingBytes = 64 << 10
	// maxIdleStagingBytes is the most pinned memory that a GPU keeps for later. Pinning takes
	// milliseconds, and unpinning waits for all the host's kernels.
	maxIdleStagingBytes = 256 << 20
)

// stagingPool keeps pinned buffers by their size, which is a power of two.
type stagingPool struct {
	mu        sync.Mutex
	idle      map[int][][]byte
	idleBytes int
}

// AllocStaging is as in memory.Device. The memory is pinned.
func (d *Device) AllocStaging(size int) (memory.Buffer, error) {
	rounded := 1 << bits.Len(uint(max(size, minStagingBytes)-1))
	data := d.staging.take(rounded)
	if data == nil {
		err := d.blocking(func() (err error) {
			data, err = allocPinned[byte](rounded)
			return err
		})
		if err != nil {
			return memory.Buffer{}, err
		}
	}
	return memory.Wrap(data[:size:size], func() {
		if !d.staging.keep(data) {
			free := func() error { return call(cuMemFreeHost, uintptr(unsafe.Pointer(&data[0]))) }
			inBackground(func() error { return d.blocking(free) }, func(error) {}) // it fails only once CUDA is ruined
		}
	}), nil
}

// allocPinned needs the context. The GPU reaches the memory at the same address as the host.
func allocPinned[T any](count int) ([]T, error) {
	var first *T
	if err := call(cuMemHostAlloc, uintptr(unsafe.Pointer(&first)), uintptr(count)*unsafe.Sizeof(*first), hostAllocDeviceMap); err != nil {
		return nil, err
	}
	return unsafe.Slice(first, count), nil
}

func (p *stagingPool) take(size int) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	idle := p.idle[size]
	if len(idle) == 0 {
		return nil
	}
	p.idle[size], p.idleBytes = idle[:len(idle)-1], p.idleBytes-size
	return idle[len(idle)-1]
}

func (p *stagingPool) keep(data []byte) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.idleBytes+len(data) > maxIdleStagingBytes {
		return false
	}
	if p.idle == nil {
		p.idle = map[int][][]byte{}
	}
	p.idle[len(data)], p.idleBytes = append(p.idle[len(data)], data), p.idleBytes+len(data)
	return true
}
