package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// outgoing is a frame on its way into a pipe.
type outgoing struct {
	message      fabric.Message // its Buffers are the ones that were not lent
	rest         fabric.Cursor
	size, left   int
	scatterBytes int
	gate         *memory.Gate
	trailer      [trailerBytes]byte
	fewPieces    [3][]byte
	splices      []splice
	manyPieces   *fabric.Pieces // or nil

	wanted    context.Context // or nil
	unwatch   func() bool     // or nil
	state     atomic.Uint32
	lends     bool
	withdrawn bool
	// marks counts the marks still to send, whose bytes are in neither rest nor left.
	// untilMark is the bytes before the next one, and markSent how much of it has left.
	marks, untilMark, markSent int
	mark                       [markBytes]byte

	// references counts the writer and, if it is awaited, the confirmation.
	references atomic.Int32
	err        atomic.Pointer[error]
}

func (c *conn) encode(kind frameKind, m fabric.Message) *outgoing {
	checksums := c.terms.checksums
	f := &outgoing{message: m, scatterBytes: m.Scatter.Len(), wanted: m.Wanted}
	f.references.Store(1)

	head := make(wire.Writer, 0, prefixBytes+len(m.Header)+len(m.Buffers)*tableEntryBytes+checksumBytes)
	prefix{kind, m.Confirm, len(m.Header), len(m.Buffers), uint64(f.scatterBytes)}.write(&head, checksums)
	head.Raw(m.Header)
	f.message.Header = nil // head has a copy, and a queued frame should not keep both
	f.message.Buffers, f.lends = c.writeTable(&head, m)
	head.U32(checksumIf(checksums, head[prefixBytes:]))

	pieces := f.fewPieces[:0]
	if len(m.Scatter.Pieces) > 1 {
		f.manyPieces = fabric.NewPieces()
		pieces = f.manyPieces.List
	}
	pieces = append(pieces, head)
	f.left = len(head)
	if payloadBytes := f.message.PayloadBytes(); payloadBytes > 0 {
		for _, b := range f.message.Buffers {
			pieces = append(pieces, b.Bytes())
		}
		pieces = append(pieces, m.Scatter.Pieces...)
		if f.scatterBytes > 0 {
			f.gate = m.Scatter.Gate
		}
		binary.LittleEndian.PutUint32(f.trailer[:], markWhole)
		// If the gate is closed, the writer finds it so too, and withdraws the scatter.
		if checksums && f.gate.Enter() {
			binary.LittleEndian.PutUint32(f.trailer[4:], checksum(0, pieces[1:]...))
			f.gate.Leave()
		}
		pieces = append(pieces, f.trailer[:])
		f.left += payloadBytes + trailerBytes
		if c.terms.parts {
			f.marks, f.untilMark = (payloadBytes-1)/partBytes, len(head)+partBytes
		}
		if m.Kept && c.canSplice() {
			f.findSplices(len(head))
		}
	}
	if f.manyPieces != nil {
		f.manyPieces.List = pieces
	}
	f.rest, f.size = fabric.NewCursor(pieces), f.left
	return f
}

// writeTable lends what it can, and returns the buffers that must be copied.
func (c *conn) writeTable(w *wire.Writer, m fabric.Message) (copied []memory.Buffer, lends bool) {
	for _, b := range m.Buffers {
		entry := tableEntry{size: uint64(b.Len())}
		if c.lender != nil {
			entry.loan = c.lender.Lend(b)
		}
		switch {
		case entry.loan.ID != 0:
			lends = true
		case m.LendOnly:
			entry.size = 0
			b.Release()
		default:
			copied = append(copied, b)
		}
		entry.write(w)
	}
	return copied, lends
}

var filler [64 << 10]byte

// withdraw lets go of a scatter whose gate has closed. Zeros keep the pipe
// usable up to the next mark or the trailer, which tells the peer.
func (f *outgoing) withdraw() {
	f.gate = nil
	unsent := min(f.left-trailerBytes, f.scatterBytes)
	if unsent <= 0 {
		return
	}
	f.withdrawn = true
	var pieces [][]byte
	for before := f.left - trailerBytes - unsent; before > 0; {
		pieces = append(pieces, f.rest.Next())
		before -= f.rest.Advance(len(f.rest.Next()))
	}
	for ; unsent > 0; unsent -= len(filler) {
		pieces = append(pieces, filler[:min(unsent, len(filler))])
	}
	binary.LittleEndian.PutUint32(f.trailer[:], markWithdrawn)
	f.rest = fabric.NewCursor(append(pieces, f.trailer[:]))
	f.err.CompareAndSwap(nil, &fabric.ErrFenced)
}

func (f *outgoing) fail(err error) {
	if f.take() {
		f.err.CompareAndSwap(nil, &err)
		f.release()
	}
}

func (f *outgoing) release() {
	if f.references.Add(-1) > 0 {
		return
	}
	f.manyPieces.Free()
	if err := f.err.Load(); err != nil {
		f.message.Finish(*err)
	} else {
		f.message.Finish(nil)
	}
}

// MaxQueuedFrames is the most that may wait on one lane. Calls have lower limits
// of their own, so only a peer that asks without reading gets this far.
const MaxQueuedFrames = 1 << 17

// writer is the sending side of a lane. It has no goroutine while it is idle.
type writer struct {
	queuedFrames, queuedBytes atomic.Int64
	sentBytes                 atomic.Uint64

	mu          sync.Mutex
	queue       []*outgoing
	unconfirmed []*outgoing
	busy        bool // someone is writing, and owns the fields below
	err         error

	batch  []*outgoing
	vector [][]byte
}

func (l *lane) send(f *outgoing) {
	w := &l.out
	small := f.left <= smallBytes
	if w.queuedFrames.Add(1) > MaxQueuedFrames {
		l.conn.abort(status.Errorf(status.ResourceExhausted, "the peer has left %d messages unread, which is the limit", MaxQueuedFrames))
	}
	w.mu.Lock()
	if err := w.err; err != nil {
		w.mu.Unlock()
		f.fail(err)
		return
	}
	if f.message.Confirm {
		f.references.Add(1)
		w.unconfirmed = append(w.unconfirmed, f)
	}
	w.queuedBytes.Add(int64(f.left))
	if w.busy {
		l.watch(f)
		w.queue = append(w.queue, f)
		w.mu.Unlock()
		return
	}
	w.busy = true
	w.batch = append(w.batch, f)
	w.mu.Unlock()
	// Writing here saves waking a goroutine, which costs more than the write.
	if small {
		l.writeSome(false)
	}
	if l.refill() {
		go l.drain()
	}
}

// refill moves the queue to the batch. If both are empty, the lane becomes idle.
func (l *lane) refill() bool {
	w := &l.out
	w.mu.Lock()
	defer w.mu.Unlock()
	w.batch = append(w.batch, w.queue...)
	clear(w.queue)
	w.queue = w.queue[:0]
	w.busy = len(w.batch) > 0
	return w.busy
}

func (l *lane) drain() {
	defer status.Recover(l.conn.abort)
	for more := true; more; more = l.refill() {
		l.writeSome(true)
	}
}

// write makes one write, of as many frames as share the first one's gate. It ends
// at a mark, since what follows depends on that.
func (l *lane) write(wait bool) (int, error) {
	w := &l.out
	first := w.batch[0]
	if len(first.splices) > 0 {
		return l.writeSpliced(first)
	}
	room := partBytes
	for _, f := range w.batch {
		if f.gate != first.gate || len(f.splices) > 0 || len(w.vector) == MaxPieces || f != first && f.size > room {
			break
		}
		if !l.begin(f) {
			continue
		}
		if f.marks > 0 {
			w.appendPart(f, f.untilMark)
			break
		}
		var added int
		w.vector, added = f.rest.AppendSome(w.vector, MaxPieces, callBytes)
		room -= added
	}
	return l.pipe.Write(w.vector, first.gate, wait)
}

// partLeft returns how much of the frame may be written before its next mark.
func (f *outgoing) partLeft() int {
	if f.marks > 0 {
		return f.untilMark
	}
	return f.left
}

// appendPart lists up to size bytes of the current part, and its mark if they reach that.
func (w *writer) appendPart(f *outgoing, size int) {
	var added int
	if size = min(size, f.partLeft()); size > 0 {
		w.vector, added = f.rest.AppendUpTo(w.vector, MaxPieces, size)
	}
	if f.marks > 0 && added == f.untilMark && len(w.vector) < MaxPieces {
		w.vector = append(w.vector, f.nextMark())
	}
}

// writeSome makes one write, and finishes the frames that it completes or fails.
func (l *lane) writeSome(wait bool) {
	w := &l.out
	for !l.begin(w.batch[0]) {
		w.batch[0] = nil
		if w.batch = w.batch[1:]; len(w.batch) == 0 {
			return
		}
	}
	n, err := l.write(wait)
	clear(w.vector)
	w.vector = w.vector[:0]
	switch {
	case errors.Is(err, fabric.ErrFenced):
		w.batch[0].withdraw()
	case err != nil:
		l.conn.abort(err)
		for _, f := range w.batch {
			f.fail(l.conn.cause())
		}
		w.batch = nil
	default:
		l.account(n)
	}
}

// account finishes the frames that n more written bytes complete.
func (l *lane) account(n int) {
	w := &l.out
	w.sentBytes.Add(uint64(n))
	finished := 0
	for n > 0 {
		if f := w.batch[finished]; f.state.Load() != dropped {
			taken := f.rest.Advance(min(n, f.partLeft()))
			w.queuedBytes.Add(-int64(taken))
			n, f.left, f.untilMark = n-taken, f.left-taken, f.untilMark-taken
			if f.marks > 0 {
				n -= l.passMark(f, n)
			}
			if f.left > 0 {
				break
			}
			w.queuedFrames.Add(-1)
			f.release()
		}
		w.batch[finished] = nil
		finished++
	}
	if finished == len(w.batch) {
		w.batch = w.batch[:0]
	} else {
		w.batch = w.batch[finished:]
	}
}

// confirmed finishes the oldest message that wanted a confirmation.
func (l *lane) confirmed() error {
	w := &l.out
	w.mu.Lock()
	if len(w.unconfirmed) == 0 {
		w.mu.Unlock()
		return status.Errorf(status.InvalidArgument, "malformed message: a confirmation of nothing")
	}
	f := w.unconfirmed[0]
	w.unconfirmed = w.unconfirmed[1:]
	w.mu.Unlock()
	f.release()
	return nil
}

func (l *lane) failQueued(err error) {
	w := &l.out
	w.mu.Lock()
	failed := append(w.queue, w.unconfirmed...) //nolint:gocritic // both lists are given up
	w.queue, w.unconfirmed, w.err = nil, nil, err
	w.mu.Unlock()
	for _, f := range failed {
		f.fail(err)
	}
}
