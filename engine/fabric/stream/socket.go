package stream

import (
	"io"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/cores"
	"podlink/engine/fabric"
	"podlink/engine/memory"
)

const (
	// callBytes keeps a system call so short that the scheduler need not hear of it. That
	// would wake its monitor thread, which costs more than most calls. It has room
	// for a part with what stands around it.
	callBytes = partBytes + smallBytes
	// gatherBytes is how much a sleeping reader lets arrive. Woken for every packet, it would
	// cost the sender's core a third of its time.
	gatherBytes = 1 << 20
	// sleepPatience is how long a thread stays with a transfer that stands still.
	sleepPatience = 2 * time.Millisecond
)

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
	p.read = vectorCall{trap: unix.SYS_RECVMSG, event: unix.POLLIN, wait: true}
	// The host may have its own handler for SIGPIPE.
	p.write = vectorCall{trap: unix.SYS_SENDMSG, event: unix.POLLOUT, flags: unix.MSG_NOSIGNAL}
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

// writeFile is Write for n bytes of a file, which the kernel reads until the peer has them.
func (p *SocketPipe) writeFile(file, offset, n int) (int, error) {
	p.write.prepare(nil, nil)
	p.write.file, p.write.offset, p.write.size = file, offset, n
	return p.send(true)
}

func (p *SocketPipe) send(wait bool) (int, error) {
	p.write.wait = wait
	n, err := p.write.result(p.raw.Write(p.write.bound))
	if n >= gatherBytes/2 {
		cores.GiveWay()
	}
	return n, err
}

// LimitUnsent bounds the bytes that a TCP socket holds besides those on their way.
func (p *SocketPipe) LimitUnsent(bytes int) {
	_ = p.raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) // only a hint
	})
}

// Close shuts the socket down first, because a forked child may hold it too.
func (p *SocketPipe) Close() error {
	_ = p.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
	return p.Socket.Close()
}

// vectorCall holds the state of one direction, so that a call allocates nothing.
type vectorCall struct {
	trap, flags uintptr
	event       int16
	bound       func(fd uintptr) bool
	lowWater    int // the socket's SO_RCVLOWAT, or 0 for the default

	vector []unix.Iovec
	header unix.Msghdr
	// A call with an empty vector sends from a file.
	file, offset int
	// size is that of the call's pieces, of which vector may hold only the first.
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

// attempt reports whether the call is settled. If not, the runtime waits for the socket.
func (v *vectorCall) attempt(fd uintptr) bool {
	for !v.enterKernel(fd) {
		if v.size <= 2*smallBytes || !cores.TrySleep(func() bool { return v.sleep(fd) }) {
			v.setLowWater(fd, 0)
			return false
		}
	}
	return true
}

// sleep waits on this thread, and reports whether the socket became ready. The kernel then
// knows which thread feeds which, and keeps the two ends of a transfer near their data.
func (v *vectorCall) sleep(fd uintptr) bool {
	if v.event == unix.POLLIN {
		v.setLowWater(fd, min(v.size-readAheadBytes, gatherBytes))
	}
	socket := [1]unix.PollFd{{Fd: int32(fd), Events: v.event}}
	ready, _ := unix.Poll(socket[:], int(sleepPatience/time.Millisecond))
	return ready > 0
}

// setLowWater wakes the socket's waiters if that many bytes are there already.
func (v *vectorCall) setLowWater(fd uintptr, bytes int) {
	if bytes != v.lowWater {
		v.lowWater = bytes
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, max(1, bytes)) // only a hint
	}
}

// enterKernel makes one call that does not block, and reports whether that settles it.
func (v *vectorCall) enterKernel(fd uintptr) bool {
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
	n, _, errno = unix.RawSyscall(v.trap, fd, uintptr(unsafe.Pointer(&v.header)), v.flags)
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
