package memory

import (
	"cmp"
	"io"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"podlink/engine/status"
)

// Import is a segment as another process sees it. Its views are copy-on-write:
// they follow what the owner writes, and writes to a view stay in that view.
//
// Views come from one lasting mapping, so that memory which the owner reuses
// costs no page faults the second time. Where the process cannot spare the
// descriptor or a mapping, they are copies.
type Import struct {
	size int
	// One of the two is set. A read-only mapping stands in for a descriptor that cannot be spared.
	fd       int
	readable []byte
	// source counts the users of those two, of which an open Import is one.
	source Buffer

	mu      sync.Mutex
	lasting []byte      // made for the first view
	inUse   []pageRange // in order
	closed  bool
}

// pageRange is a span of whole pages, in bytes from the start of the segment.
type pageRange struct{ start, end int }

var errSegmentGone = status.Errorf(status.Unavailable, "the shared segment is gone")

// ImportSegment opens the segment behind fd and takes the descriptor over.
func ImportSegment(fd int) (*Import, error) {
	size, err := sealedSize(fd)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	im := &Import{size: size, fd: fd}
	if !keepDescriptor(fd, passingEighths) {
		if im.readable = mapImported(fd, pageRange{0, size}, false); im.readable != nil {
			_ = unix.Close(fd)
			im.fd, im.source = -1, Wrap(nil, func() { unmapImported(im.readable) })
			return im, nil
		}
		descriptors.Add(1) // there is no other way to its bytes
	}
	im.source = Wrap(nil, func() { closeDescriptor(fd) })
	return im, nil
}

func sealedSize(fd int) (int, error) {
	// Reading past the end of a file that shrank would end this process.
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return 0, status.Errorf(status.InvalidArgument, "shared memory is not sealed against shrinking")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return 0, status.Errorf(status.Internal, "measure shared memory: %w", err)
	}
	return int(min(stat.Size, MaxBytes)) / pageBytes * pageBytes, nil
}

// open returns the pages of n bytes at offset, with a reference to the source.
func (im *Import) open(offset, n int) (pageRange, error) {
	if offset < 0 || n <= 0 || n > im.size-offset {
		return pageRange{}, status.Errorf(status.OutOfRange, "%d bytes at offset %d lie outside a shared segment of %d", n, offset, im.size)
	}
	im.mu.Lock()
	defer im.mu.Unlock()
	if im.closed {
		return pageRange{}, errSegmentGone
	}
	im.source.Retain()
	return pageRange{offset / pageBytes * pageBytes, roundUp(offset+n, pageBytes)}, nil
}

// View returns n bytes at offset, and calls released once it no longer needs them: after
// their last Release, or at once if it has made a copy. A view outlives Close and the
// segment's owner.
func (im *Import) View(offset, n int, released func()) (Buffer, error) {
	pages, err := im.open(offset, n)
	if err != nil {
		return Buffer{}, err
	}
	defer im.source.Release()
	data, giveUp := im.claim(pages)
	// An earlier view's writes, or the host's mlockall, leave pages that no longer follow the owner.
	if data != nil && mayHaveWrites(data) && discardWrites(data) != nil {
		giveUp()
		data = nil
	}
	if data == nil {
		copied, err := im.copyOut(offset, n)
		if err == nil {
			released()
		}
		return copied, err
	}
	readOnly := false
	view := Wrap(data, func() {
		if readOnly {
			_ = unix.Mprotect(data, unix.PROT_READ|unix.PROT_WRITE)
		}
		giveUp()
		released()
	})
	view.block.borrowed = true
	view.block.protect = func() { readOnly = unix.Mprotect(data, unix.PROT_READ) == nil }
	return view.Slice(offset-pages.start, n), nil
}

// claim returns a mapping of pages that no other view is using, or nil.
func (im *Import) claim(pages pageRange) (data []byte, giveUp func()) {
	if im.fd < 0 {
		return nil, nil
	}
	im.mu.Lock()
	defer im.mu.Unlock()
	at := im.placeOf(pages)
	if im.closed || at > 0 && im.inUse[at-1].end > pages.start || at < len(im.inUse) && im.inUse[at].start < pages.end {
		data = mapImported(im.fd, pages, true)
		return data, func() { unmapImported(data) }
	}
	if im.lasting == nil {
		if im.lasting = mapImported(im.fd, pageRange{0, im.size}, true); im.lasting == nil {
			return nil, nil
		}
	}
	im.inUse = slices.Insert(im.inUse, at, pages)
	return im.lasting[pages.start:pages.end], func() {
		im.mu.Lock()
		defer im.mu.Unlock()
		at := im.placeOf(pages)
		im.inUse = slices.Delete(im.inUse, at, at+1)
		im.unmapIfUnused()
	}
}

func (im *Import) placeOf(pages pageRange) int {
	at, _ := slices.BinarySearchFunc(im.inUse, pages, func(a, b pageRange) int { return cmp.Compare(a.start, b.start) })
	return at
}

func (im *Import) copyOut(offset, n int) (Buffer, error) {
	shareFailures.Add(1)
	copiedBytes.Add(int64(n))
	if im.fd < 0 {
		return Clone(im.readable[offset : offset+n])
	}
	copied, err := Alloc(n)
	if err != nil {
		return Buffer{}, err
	}
	for done := 0; done < n; {
		read, err := unix.Pread(im.fd, copied.data[done:], int64(offset+done))
		if read <= 0 {
			copied.Release()
			return Buffer{}, status.Errorf(status.Internal, "read shared memory: %w", cmp.Or(err, io.ErrUnexpectedEOF))
		}
		done += read
	}
	return copied, nil
}

// Follow is View for bytes that must show what the owner writes later. They are read-only,
// so ulimit -d does not count them. If they cannot be mapped, the result is empty.
func (im *Import) Follow(offset, n int, released func()) (Buffer, error) {
	pages, err := im.open(offset, n)
	if err != nil {
		return Buffer{}, err
	}
	var data []byte
	giveUp := im.source.Release
	if im.fd < 0 {
		data = im.readable[pages.start:pages.end]
	} else {
		defer im.source.Release()
		data, giveUp = mapImported(im.fd, pages, false), func() { unmapImported(data) }
	}
	if data == nil {
		shareFailures.Add(1)
		released()
		return Buffer{}, nil
	}
	return WrapReadOnly(data, func() {
		giveUp()
		released()
	}).Slice(offset-pages.start, n), nil
}

// Follow makes a view read-only, so that it follows its owner for as long as it
// is held. A writable one stops doing so if the host locks all its memory. Follow
// does nothing to a buffer that is no view. Call it before sharing the buffer.
func (b Buffer) Follow() {
	if b.block != nil && b.block.protect != nil {
		b.block.protect()
	}
}

// Close gives the mapping up once its last view is released. Call it once.
func (im *Import) Close() {
	im.mu.Lock()
	defer im.mu.Unlock()
	im.closed = true
	im.source.Release()
	im.unmapIfUnused()
}

func (im *Import) unmapIfUnused() {
	if im.closed && len(im.inUse) == 0 {
		unmapImported(im.lasting)
	}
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
