package memory

import (
	"encoding/binary"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/status"
)

// Import is a segment as another process sees it. Its views are copy-on-write:
// they follow what the owner writes, and writes to a view stay in that view.
//
// Views come from one lasting mapping, so that memory which the owner reuses
// costs no page faults the second time.
type Import struct {
	fd   int
	data []byte

	mu     sync.Mutex
	inUse  map[pageRange]struct{}
	closed bool
}

// pageRange is a span of whole pages, in bytes from the start of the segment.
type pageRange struct{ start, end int }

// ImportSegment maps the segment behind fd and takes the descriptor over.
func ImportSegment(fd int) (*Import, error) {
	data, err := mapSealed(fd)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return &Import{fd: fd, data: data, inUse: map[pageRange]struct{}{}}, nil
}

func mapSealed(fd int) ([]byte, error) {
	// Reading past the end of a file that shrank would end this process.
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, status.Errorf(status.InvalidArgument, "shared memory is not sealed against shrinking")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, status.Errorf(status.Internal, "measure shared memory: %w", err)
	}
	return mapCopyOnWrite(fd, pageRange{0, int(stat.Size) / pageBytes * pageBytes})
}

func mapCopyOnWrite(fd int, pages pageRange) ([]byte, error) {
	size := pages.end - pages.start
	// After mlockall(MCL_FUTURE), a writable mapping would be copied whole as it is made.
	data, err := mapFile(fd, pages.start, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_NORESERVE)
	if err == nil {
		_ = unix.Munlock(data)
		if err = unix.Mprotect(data, unix.PROT_READ|unix.PROT_WRITE); err != nil {
			unmap(data)
		}
	}
	if err != nil {
		return nil, status.Errorf(status.ResourceExhausted, "map %d bytes of shared memory: %w", size, err)
	}
	return data, nil
}

// View returns n bytes at offset, and calls released after their last Release.
// A view outlives Close and the segment's owner.
func (im *Import) View(offset, n int, released func()) (Buffer, error) {
	if offset < 0 || n <= 0 || n > len(im.data)-offset {
		return Buffer{}, status.Errorf(status.OutOfRange, "%d bytes at offset %d lie outside a shared segment of %d", n, offset, len(im.data))
	}
	pages := pageRange{offset / pageBytes * pageBytes, roundUp(offset+n, pageBytes)}
	data, giveUp, err := im.claim(pages)
	if err != nil {
		return Buffer{}, err
	}
	// An earlier view's writes, or the host's mlockall, leave pages that no longer follow the owner.
	if mayHaveWrites(data) {
		if err := discardWrites(data); err != nil {
			giveUp()
			return Buffer{}, status.Errorf(status.Internal, "refresh shared memory: %w", err)
		}
	}
	readOnly := false
	view := Wrap(data, func() {
		if readOnly {
			_ = unix.Mprotect(data, unix.PROT_READ|unix.PROT_WRITE)
		}
		giveUp()
		released()
	})
	view.block.protect = func() { readOnly = unix.Mprotect(data, unix.PROT_READ) == nil }
	return view.Slice(offset-pages.start, n), nil
}

// claim returns a mapping of pages that no other view is using.
func (im *Import) claim(pages pageRange) (data []byte, giveUp func(), err error) {
	im.mu.Lock()
	defer im.mu.Unlock()
	if im.closed {
		return nil, nil, status.Errorf(status.Unavailable, "the shared segment is gone")
	}
	for used := range im.inUse {
		if pages.start < used.end && used.start < pages.end {
			data, err = mapCopyOnWrite(im.fd, pages)
			return data, func() { unmap(data) }, err
		}
	}
	im.inUse[pages] = struct{}{}
	return im.data[pages.start:pages.end], func() {
		im.mu.Lock()
		defer im.mu.Unlock()
		delete(im.inUse, pages)
		im.unmapIfUnused()
	}, nil
}

// Follow makes a view read-only, so that it follows its owner for as long as it
// is held. A writable one stops doing so if the host locks all its memory. Follow
// does nothing to a buffer that is no view. Call it before sharing the buffer.
func (b Buffer) Follow() {
	if b.block != nil && b.block.protect != nil {
		b.block.protect()
	}
}

func discardWrites(data []byte) error {
	// MADV_DONTNEED refuses pages that the host locked.
	_ = unix.Munlock(data)
	return unix.Madvise(data, unix.MADV_DONTNEED)
}

// Close gives the mapping up once its last view is released. Call it once.
func (im *Import) Close() {
	im.mu.Lock()
	defer im.mu.Unlock()
	im.closed = true
	_ = unix.Close(im.fd)
	im.unmapIfUnused()
}

func (im *Import) unmapIfUnused() {
	if im.closed && len(im.inUse) == 0 {
		unmap(im.data)
	}
}

var pagemap = sync.OnceValues(func() (int, error) {
	return unix.Open("/proc/self/pagemap", unix.O_RDONLY|unix.O_CLOEXEC, 0)
})

// mayHaveWrites asks the kernel whether any page of a copy-on-write mapping has
// been copied. That is several times cheaper than dropping the pages unseen and
// faulting them in again.
func mayHaveWrites(data []byte) bool {
	const (
		entryBytes       = 8
		presentOrSwapped = 3 << 62
		fileBacked       = 1 << 61
	)
	fd, err := pagemap()
	if err != nil {
		return true
	}
	var table [1024 * entryBytes]byte
	page := int(uintptr(unsafe.Pointer(&data[0]))) / pageBytes
	for end := page + len(data)/pageBytes; page < end; page += len(table) / entryBytes {
		entries := table[:min(len(table), (end-page)*entryBytes)]
		// The call is short, and telling the scheduler of it would wake its monitor thread.
		n, _, errno := unix.RawSyscall6(unix.SYS_PREAD64, uintptr(fd), uintptr(unsafe.Pointer(&entries[0])), uintptr(len(entries)), uintptr(page*entryBytes), 0, 0)
		if errno != 0 || int(n) != len(entries) {
			return true
		}
		for ; len(entries) > 0; entries = entries[entryBytes:] {
			if entry := binary.NativeEndian.Uint64(entries); entry&presentOrSwapped != 0 && entry&fileBacked == 0 {
				return true
			}
		}
	}
	return false
}

// Isolate returns a new buffer with b's contents that can be written to without
// changing b. It copies only if b is not shareable.
func (b Buffer) Isolate() (Buffer, error) {
	segment, offset := b.Segment()
	if segment == nil {
		return Clone(b.data)
	}
	local, err := segment.importLocally()
	if err != nil {
		return Clone(b.data)
	}
	view, err := local.View(offset, b.Len(), b.Retain().Release)
	if err != nil {
		b.Release()
	}
	return view, err
}

func (s *Segment) importLocally() (*Import, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.local != nil {
		return s.local, nil
	}
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		s.local, err = ImportSegment(fd)
	}
	return s.local, err
}
