package stream

import (
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/cores"
	"podlink/engine/fabric"
	"podlink/engine/memory"
)

// callBytes is the most that one system call moves, which bounds the wait to close its gate.
// It has room for one part of a frame and the headers around it.
const callBytes = partBytes + smallBytes

// Socket is a connected stream socket, such as a *net.TCPConn.
type Socket interface {
	syscall.Conn
	io.Closer
}

// SocketPipe moves bytes with vectored calls, straight to and from the pieces.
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
	return p.send(wait)
}

// writeFile is Write for n bytes of a file. They must not change until the peer has received them.
func (p *SocketPipe) writeFile(file, offset, n int) (int, error) {
	p.write.prepare(nil, nil)
	p.write.file, p.write.offset, p.write.size = file, offset, n
	return p.send(true)
}

func (p *SocketPipe) send(wait bool) (int, error) {
	p.write.wait = wait
	n, err := p.write.result(p.raw.Write(p.write.bound))
	cores.YieldAfterSend(n)
	return n, err
}

// LimitUnsent bounds the bytes that a TCP socket queues and has not yet sent.
func (p *SocketPipe) LimitUnsent(bytes int) {
	_ = p.raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) // only a hint
	})
}

// Close shuts the socket down first, because a forked child may have it open too.
func (p *SocketPipe) Close() error {
	_ = p.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
	return p.Socket.Close()
}

// vectorCall holds the state of one direction, so that a call allocates nothing.
type vectorCall struct {
	trap, flags uintptr
	// bound is the method value of attempt, which would be allocated each time it was taken.
	bound func(fd uintptr) bool

	vector []unix.Iovec
	header unix.Msghdr
	// A call with an empty vector sends from a file.
	file, offset int
	// size is the length of all the pieces. The vector holds at most callBytes of them.
	size int
	gate *memory.Gate
	wait bool

	n   int
	err error
}

func (v *vectorCall) prepare(pieces [][]byte, gate *memory.Gate) {
	v.vector, v.size, v.gate, v.n, v.err = v.vector[:0], 0, gate, 0, nil
	for _, piece := range pieces {
		if room := callBytes - v.size; room > 0 && len(piece) > 0 {
			v.vector = append(v.vector, unix.Iovec{Base: &piece[0], Len: uint64(min(len(piece), room))})
		}
		v.size += len(piece)
	}
	v.header = unix.Msghdr{Iov: unsafe.SliceData(v.vector), Iovlen: uint64(len(v.vector))}
}

// attempt makes one system call that does not block, and reports whether the read or write is over.
// If not, Go's network poller waits for the socket and tries again, and the gate is left meanwhile.
func (v *vectorCall) attempt(fd uintptr) bool {
	if !v.gate.Enter() {
		v.err = fabric.ErrFenced
		return true
	}
	defer v.gate.Leave()
	for {
		switch n, errno := v.call(fd); errno {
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

func (v *vectorCall) call(fd uintptr) (n uintptr, errno unix.Errno) {
	if len(v.vector) == 0 {
		return sendFile(fd, v.file, v.offset, min(v.size, callBytes))
	}
	n, _, errno = unix.Syscall(v.trap, fd, uintptr(unsafe.Pointer(&v.header)), v.flags)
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
