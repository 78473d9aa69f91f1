package shm

import (
	"cmp"
	"errors"
	"io"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// A notice is a kind and an id, of eight bytes each.
const noticeBytes = 16

type noticeKind uint64

const (
	// segmentOffered comes with the segment's descriptor.
	segmentOffered noticeKind = iota + 1
	segmentGone
	loanReturned
)

type notice struct {
	kind noticeKind
	id   uint64
	// pin keeps an offered segment's descriptor open until it has been sent.
	pin memory.Buffer
}

func (n notice) write(w *wire.Writer) {
	w.U64(uint64(n.kind))
	w.U64(n.id)
}

// Each write wakes the lender, which costs about a tenth of what a batch of 128 KiB does.
// So loans that come back in quick succession share one, within these bounds and
// timers.LoanReturnDelay.
const (
	maxDelayedBytes = 512 << 10
	maxDelayedLoans = 16
)

// channel carries notices about loans, beside the lanes that carry messages.
type channel struct {
	pipe *unixPipe

	mu    sync.Mutex
	queue []notice // only delayed returns, unless busy
	busy  bool     // drain is running

	delayedBytes int
	lastFlush    time.Time
	flushPlanned bool
}

// post never blocks. If the notice cannot be sent, the connection ends.
func (c *channel) post(n notice) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue = append(c.queue, n)
	c.startDrain()
}

// giveBack posts the return of a loan. One that follows a pause goes at once.
func (c *channel) giveBack(loan uint64, size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue = append(c.queue, notice{kind: loanReturned, id: loan})
	c.delayedBytes += size
	switch {
	case c.delayedBytes >= maxDelayedBytes || len(c.queue) >= maxDelayedLoans || time.Since(c.lastFlush) >= timers.LoanReturnDelay:
		c.flush()
	case !c.flushPlanned:
		c.flushPlanned = true
		time.AfterFunc(timers.LoanReturnDelay, c.flushLate)
	}
}

func (c *channel) flushLate() {
	defer status.Recover(func(error) { _ = c.pipe.Close() })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flushPlanned = false
	c.flush()
}

// flush needs the lock. It writes directly if the socket has room, which saves waking
// a goroutine. A Unix socket takes a write this small either whole or not at all.
func (c *channel) flush() {
	c.delayedBytes = 0
	if c.busy || len(c.queue) == 0 {
		return
	}
	c.lastFlush = time.Now()
	records := make(wire.Writer, 0, len(c.queue)*noticeBytes)
	for _, n := range c.queue {
		n.write(&records)
	}
	if written, _ := c.pipe.Write([][]byte{records}, nil, false); written > 0 {
		c.queue = c.queue[:0]
		return
	}
	c.startDrain() // it meets the same error, if there was one
}

func (c *channel) startDrain() {
	if !c.busy {
		c.busy = true
		go c.drain()
	}
}

func (c *channel) drain() {
	defer status.Recover(func(error) { _ = c.pipe.Close() })
	for {
		c.mu.Lock()
		batch := c.queue
		c.queue, c.busy = nil, len(batch) > 0
		c.mu.Unlock()
		if len(batch) == 0 {
			return
		}
		if c.write(batch) != nil {
			_ = c.pipe.Close()
		}
		for _, n := range batch {
			n.pin.Release()
		}
	}
}

// write gives each offer a call of its own, which ties the descriptor to it.
func (c *channel) write(batch []notice) error {
	var plain wire.Writer
	for _, n := range batch {
		n.write(&plain)
		if n.kind != segmentOffered {
			continue
		}
		before, offer := plain[:len(plain)-noticeBytes], plain[len(plain)-noticeBytes:]
		if err := c.writePlain(before); err != nil {
			return err
		}
		segment, _ := n.pin.Segment()
		if _, _, err := c.pipe.socket.WriteMsgUnix(offer, unix.UnixRights(segment.FD()), nil); err != nil {
			return err
		}
		plain = plain[:0]
	}
	return c.writePlain(plain)
}

func (c *channel) writePlain(data []byte) error {
	for len(data) > 0 {
		n, err := c.pipe.Write([][]byte{data}, nil, true)
		if err != nil {
			return err
		}
		data = data[n:]
	}
	return nil
}

// serve passes on each notice until the channel ends. With an offer, handle
// takes over the descriptor, which is -1 if this process had no room for it.
func (c *channel) serve(handle func(kind noticeKind, id uint64, fd int) error) error {
	socket, err := c.pipe.socket.SyscallConn()
	if err != nil {
		return err
	}
	r := noticeReader{socket: socket, handle: handle, fd: -1}
	defer func() { closeDescriptor(r.fd) }()
	reserve.ensure()
	for {
		n, dropped, err := r.peek()
		switch {
		case err != nil:
		case dropped:
			err = reserve.without(func() error {
				if n, _, err = r.peek(); err != nil {
					return err
				}
				return r.take(n)
			})
		default:
			err = r.take(n)
		}
		if err != nil {
			return err
		}
	}
}

type noticeReader struct {
	socket syscall.RawConn
	handle func(kind noticeKind, id uint64, fd int) error
	data   [64 * noticeBytes]byte
	filled int
	fd     int // for the next offer
}

// peek waits for bytes and leaves them in the socket, so that a descriptor for which
// there was no room can be asked for again.
func (r *noticeReader) peek() (n int, dropped bool, err error) {
	var (
		control             = make([]byte, unix.CmsgSpace(4))
		controlBytes, flags int
	)
	closed := r.socket.Read(func(socket uintptr) bool {
		n, controlBytes, flags, _, err = unix.Recvmsg(int(socket), r.data[r.filled:], control, unix.MSG_PEEK|unix.MSG_CMSG_CLOEXEC)
		return !errors.Is(err, unix.EAGAIN)
	})
	if err = cmp.Or(closed, err); err != nil {
		return 0, false, err
	}
	if n == 0 {
		return 0, false, io.EOF
	}
	// The kernel ends a read at the first descriptor, so there is one at most.
	for _, received := range descriptors(control[:controlBytes]) {
		closeDescriptor(r.fd)
		r.fd = received
	}
	return n, flags&unix.MSG_CTRUNC != 0, nil
}

// take reads the n bytes that peek has seen, and handles the notices that they complete.
func (r *noticeReader) take(n int) (err error) {
	closed := r.socket.Control(func(socket uintptr) { n, err = unix.Read(int(socket), r.data[r.filled:r.filled+n]) })
	if err = cmp.Or(closed, err); err != nil {
		return err
	}
	notices := wire.NewReader(r.data[:r.filled+n])
	for notices.Len() >= noticeBytes {
		kind, id, attached := noticeKind(notices.U64()), notices.U64(), -1
		if kind == segmentOffered {
			attached, r.fd = r.fd, -1
		}
		if err := r.handle(kind, id, attached); err != nil {
			return err
		}
	}
	r.filled = copy(r.data[:], notices.Raw(notices.Len()))
	return nil
}
