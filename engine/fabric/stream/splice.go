package stream

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// minSpliceBytes is the size from which saving a copy is worth the extra system calls.
const minSpliceBytes = 1 << 20

// splice is a buffer of a frame whose pages go into the socket without a copy.
type splice struct {
	file, offset int
	// The frame has that many bytes left at the buffer's start, and at its end.
	start, end int
}

// canSplice is false with checksums, since a peer that drops a message may answer it
// first, and would then check bytes that have been reused.
func (c *conn) canSplice() bool {
	_, plain := c.lanes[0].pipe.(*SocketPipe)
	return plain && !c.terms.checksums
}

// findSplices needs the frame to be whole, with its buffers after headBytes.
func (f *outgoing) findSplices(headBytes int) {
	left := f.left - headBytes
	for _, b := range f.message.Buffers {
		if segment, offset := b.Segment(); segment != nil && b.Len() >= minSpliceBytes {
			f.splices = append(f.splices, splice{segment.FD(), offset, left, left - b.Len()})
		}
		left -= b.Len()
	}
}

// writeSpliced writes a part of the frame's next splice, or of what comes before that.
func (l *lane) writeSpliced(f *outgoing) (int, error) {
	s := f.splices[0]
	if f.left > s.start || f.partLeft() == 0 {
		l.out.appendPart(f, f.left-s.start)
		return l.pipe.Write(l.out.vector, nil, true)
	}
	n, err := l.pipe.(*SocketPipe).writeFile(s.file, s.offset+s.start-f.left, min(f.left-s.end, f.partLeft()))
	switch {
	case err != nil:
		f.splices = nil // a sandbox may refuse sendfile, and a plain write finds a broken socket too
	case f.left-n == s.end:
		f.splices = f.splices[1:]
	}
	return n, nil
}

// sendFile does not block. sendfile has no flag against SIGPIPE, which could kill the
// host, so the signal is blocked around the call and consumed if it was raised.
func sendFile(socket uintptr, file, offset, n int) (uintptr, unix.Errno) {
	const setBytes = 8
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var usual uint64
	pipe, position := uint64(1)<<(unix.SIGPIPE-1), int64(offset)
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_BLOCK, uintptr(unsafe.Pointer(&pipe)), uintptr(unsafe.Pointer(&usual)), setBytes, 0, 0)
	sent, _, errno := unix.Syscall6(unix.SYS_SENDFILE, socket, uintptr(file), uintptr(unsafe.Pointer(&position)), uintptr(n), 0, 0)
	if errno != unix.EAGAIN && int(sent) != n { // a call that fails half way returns what it had sent
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(&pipe)), 0, uintptr(unsafe.Pointer(new(unix.Timespec))), setBytes, 0, 0)
	}
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, uintptr(unsafe.Pointer(&usual)), 0, setBytes, 0, 0)
	return sent, errno
}
