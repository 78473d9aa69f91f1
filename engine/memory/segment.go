package memory

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/status"
)

var (
	pageBytes = unix.Getpagesize()

	mappedBytes   atomic.Int64
	shareFailures atomic.Int64
	copiedBytes   atomic.Int64
)

// Usage describes the memory that pools hold in this process.
type Usage struct {
	MappedBytes int64 `json:"mapped_bytes"`
	// ShareFailures counts the times that shareable memory could not be had, or a
	// peer's could not be mapped, so that bytes were copied instead.
	ShareFailures int64 `json:"share_failures"`
	// CopiedLoanBytes counts what peers lent and this process had to copy.
	CopiedLoanBytes int64 `json:"copied_loan_bytes"`
	// SegmentDescriptors and SegmentMappings are what shared segments take, peers' too.
	SegmentDescriptors int64 `json:"segment_descriptors"`
	SegmentMappings    int64 `json:"segment_mappings"`
}

// CurrentUsage reports on all pools together.
func CurrentUsage() Usage {
	return Usage{
		MappedBytes: mappedBytes.Load(), ShareFailures: shareFailures.Load(), CopiedLoanBytes: copiedBytes.Load(),
		SegmentDescriptors: descriptors.Load(), SegmentMappings: mappings.own.Load(),
	}
}

// Segment is one mapping made by a pool. A shareable one is a memfd, sealed so
// that no other process can resize it or write to it.
type Segment struct {
	data []byte
	fd   int // -1 for private memory
	// unguard, if set, ends the work of the ForkGuard.
	unguard func()

	mu       sync.Mutex
	watchers map[any]func()
	local    *Import // for Buffer.Isolate; made on first use
}

// ForkGuard keeps the writes of forked children out of AllocShared's memory, until
// unguard is called. Only a C host can fork, so its library sets this as it is loaded.
var ForkGuard func(data []byte, fd int) (unguard func())

// purpose is what a segment is for.
type purpose int

const (
	privateUse purpose = iota
	sharedSlab
	sharedAlone
	// A forked child shares a cache with its parent, as other processes do.
	sharedCache
)

func newSegment(size int, use purpose) (*Segment, error) {
	size = roundUp(size, pageBytes)
	s := &Segment{fd: -1}
	if use != privateUse && s.mapShareable(size, use) != nil {
		shareFailures.Add(1)
	}
	if s.fd >= 0 && use == sharedAlone && ForkGuard != nil {
		s.unguard = ForkGuard(s.data, s.fd)
	}
	if s.data == nil {
		var err error
		s.data, err = mapFile(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return nil, status.Errorf(status.ResourceExhausted, "allocate %d bytes: %w", size, err)
		}
	}
	if size >= hugePageBytes {
		_ = unix.Madvise(s.data, unix.MADV_HUGEPAGE) // only a hint
	}
	mappedBytes.Add(int64(size))
	return s, nil
}

func (s *Segment) mapShareable(size int, use purpose) error {
	// A memfd escapes the kernel's overcommit check, so an absurd size would
	// succeed here and end the process later, when its pages are touched.
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil && uint64(size) > (system.Totalram+system.Totalswap)*uint64(system.Unit) {
		return unix.ENOMEM
	}
	// A memfd counts as a file, and the signal for too large a one ends the process.
	var fileBytes unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &fileBytes) == nil && uint64(size) > fileBytes.Cur {
		return unix.EFBIG
	}
	eighths := lastingEighths
	if use == sharedSlab {
		if !mayMap(size, &sharedSlabBytes, false) {
			return unix.ENOMEM
		}
		eighths = passingEighths
	}
	fd, err := unix.MemfdCreate("podlink", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return err
	}
	if !keepDescriptor(fd, eighths) {
		_ = unix.Close(fd)
		return unix.EMFILE
	}
	data, err := mapAndSeal(fd, size)
	if err != nil {
		closeDescriptor(fd)
		return err
	}
	mappings.own.Add(1)
	s.data, s.fd = data, fd
	return nil
}

func mapAndSeal(fd, size int) ([]byte, error) {
	if err := unix.Ftruncate(fd, int64(size)); err != nil {
		return nil, err
	}
	data, err := mapFile(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	// Kernels before 5.1 lack this seal. Peers map copy-on-write in any case.
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_FUTURE_WRITE)
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		unmap(data)
		return nil, err
	}
	return data, nil
}

// FD returns the descriptor to pass to another process. It is valid while a
// buffer in the segment is held.
func (s *Segment) FD() int { return s.fd }

// Watch arranges for gone to be called when the segment is unmapped. The caller must hold a
// buffer in the segment.
func (s *Segment) Watch(key any, gone func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watchers == nil {
		s.watchers = map[any]func(){}
	}
	s.watchers[key] = gone
}

// Unwatch undoes Watch.
func (s *Segment) Unwatch(key any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.watchers, key)
}

func (s *Segment) unmap() {
	s.mu.Lock()
	watchers, local := s.watchers, s.local
	s.watchers, s.local = nil, nil
	s.mu.Unlock()
	for _, gone := range watchers {
		gone()
	}
	if local != nil {
		local.Close()
	}
	if s.unguard != nil {
		s.unguard()
	}
	mappedBytes.Add(-int64(len(s.data)))
	unmap(s.data)
	if s.fd >= 0 {
		mappings.own.Add(-1)
		closeDescriptor(s.fd)
	}
}

// Segment returns the shareable segment that holds b and b's offset in it, or
// nil if other processes cannot map b.
func (b Buffer) Segment() (segment *Segment, offset int) {
	if len(b.data) == 0 || b.block == nil || b.block.slab == nil || b.block.slab.segment.fd < 0 {
		return nil, 0
	}
	segment = b.block.slab.segment
	return segment, int(uintptr(unsafe.Pointer(&b.data[0])) - uintptr(unsafe.Pointer(&segment.data[0])))
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
