// Package stream is podlink's own protocol over byte pipes: the handshake and
// its authentication, framing, lanes, heartbeats and checksums. The tcp, shm and
// hccl fabrics bring the pipes.
//
// A connection has one pipe for each lane. Small and bare messages take the
// first lane, and large ones are spread over the others.
package stream

import (
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/fabric"
	"podlink/engine/memory"
)

// MaxPieces is the most pieces in one call on a Pipe: the kernel's limit for a
// vectored call.
const MaxPieces = 1024

// Pipe is a reliable stream of bytes. One goroutine may read while another
// writes. The pieces of a call are not all empty. They are touched only from
// inside the gate, which is not held while waiting for the peer; a closed gate
// gives 0 and fabric.ErrFenced.
type Pipe interface {
	// Read waits for at least one byte.
	Read(pieces [][]byte, gate *memory.Gate) (int, error)
	// Write takes at least one byte, or without wait perhaps none.
	Write(pieces [][]byte, gate *memory.Gate, wait bool) (int, error)
	// Close ends the calls in progress, and may be repeated.
	Close() error
}

// Socket is a connected stream socket, such as a *net.TCPConn.
type Socket interface {
	syscall.Conn
	io.Closer
}

// SocketPipe moves bytes with readv and writev, straight to and from the pieces.
type SocketPipe struct {
	Socket      Socket
	raw         syscall.RawConn
	read, write vectorCall
}

// NewSocketPipe takes the socket over.
func NewSocketPipe(socket Socket) (*SocketPipe, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	p := &SocketPipe{Socket: socket, raw: raw}
	p.read = vectorCall{trap: unix.SYS_RECVMSG, wait: true}
	// The host may have its own handler for SIGPIPE.
	p.write = vectorCall{trap: unix.SYS_SENDMSG, flags: unix.MSG_NOSIGNAL}
	p.read.bound, p.write.bound = p.read.attempt, p.write.attempt
	return p, nil
}

func (p *SocketPipe) Read(pieces [][]byte, gate *memory.Gate) (int, error) {
	p.read.prepare(pieces, gate)
	n, err := p.read.result(p.raw.Read(p.read.bound))
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (p *SocketPipe) Write(pieces [][]byte, gate *memory.Gate, wait bool) (int, error) {
	p.write.prepare(pieces, gate)
	p.write.wait = wait
	return p.write.result(p.raw.Write(p.write.bound))
}

// Close shuts the socket down first, because a forked child may hold it too.
func (p *SocketPipe) Close() error {
	_ = p.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
	return p.Socket.Close()
}

// vectorCall holds the state of one direction, so that a call allocates nothing.
type vectorCall struct {
	trap, flags uintptr
	bound       func(fd uintptr) bool

	vector []unix.Iovec
	header unix.Msghdr
	size   int
	gate   *memory.Gate
	wait   bool

	n   int
	err error
}

func (v *vectorCall) prepare(pieces [][]byte, gate *memory.Gate) {
	v.vector, v.size, v.gate, v.n, v.err = v.vector[:0], 0, gate, 0, nil
	for _, piece := range pieces {
		if len(piece) > 0 {
			v.vector = append(v.vector, unix.Iovec{Base: &piece[0], Len: uint64(len(piece))})
			v.size += len(piece)
		}
	}
	v.header = unix.Msghdr{Iov: unsafe.SliceData(v.vector), Iovlen: uint64(len(v.vector))}
}

// attempt makes one call that does not block, and reports whether that settles it.
func (v *vectorCall) attempt(fd uintptr) bool {
	if !v.gate.Enter() {
		v.err = fabric.ErrFenced
		return true
	}
	defer v.gate.Leave()
	for {
		switch n, errno := v.enterKernel(fd); errno {
		case 0:
			v.n = int(n)
			return true
		case unix.EINTR:
		case unix.EAGAIN:
			return !v.wait
		default:
			v.err = errno
			return true
		}
	}
}

// enterKernel keeps a short call from the scheduler, which would wake its monitor
// thread for it. That costs more than the call.
func (v *vectorCall) enterKernel(fd uintptr) (n uintptr, errno unix.Errno) {
	if v.size <= 2*smallBytes {
		n, _, errno = unix.RawSyscall(v.trap, fd, uintptr(unsafe.Pointer(&v.header)), v.flags)
	} else {
		n, _, errno = unix.Syscall(v.trap, fd, uintptr(unsafe.Pointer(&v.header)), v.flags)
	}
	return n, errno
}

func (v *vectorCall) result(pollErr error) (int, error) {
	clear(v.vector)
	v.gate = nil
	if pollErr != nil {
		return 0, pollErr
	}
	return v.n, v.err
}
