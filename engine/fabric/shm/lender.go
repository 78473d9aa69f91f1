package shm

import (
	"sync"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// lender tracks what one connection has lent and what it has borrowed.
//
// A lent buffer is retained until the peer gives it back. If the connection ends
// first, the peer may still be using it, so its memory is never reused.
type lender struct {
	channel channel

	mu      sync.Mutex
	offered *sync.Cond
	closed  bool
	lastID  uint64
	exports map[*memory.Segment]uint64
	loans   map[uint64]memory.Buffer
	imports map[uint64]imported
}

// imported is a peer's segment, or the reason that it could not be mapped.
type imported struct {
	segment *memory.Import
	err     error
}

func (i imported) close() {
	if i.segment != nil {
		i.segment.Close()
	}
}

func newLender(pipe *unixPipe) *lender {
	l := &lender{
		channel: channel{pipe: pipe},
		exports: map[*memory.Segment]uint64{}, loans: map[uint64]memory.Buffer{}, imports: map[uint64]imported{},
	}
	l.offered = sync.NewCond(&l.mu)
	return l
}

func (l *lender) Lend(b memory.Buffer) stream.Loan {
	segment, offset := b.Segment()
	if segment == nil {
		return stream.Loan{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return stream.Loan{}
	}
	segmentID, known := l.exports[segment]
	if !known {
		l.lastID++
		segmentID = l.lastID
		l.exports[segment] = segmentID
		segment.Watch(l, func() { l.forget(segment) })
		l.channel.post(notice{kind: segmentOffered, id: segmentID, pin: b.Retain()})
	}
	l.lastID++
	l.loans[l.lastID] = b
	return stream.Loan{ID: l.lastID, Segment: segmentID, Offset: uint64(offset)}
}

func (l *lender) forget(segment *memory.Segment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if id, known := l.exports[segment]; known {
		delete(l.exports, segment)
		l.channel.post(notice{kind: segmentGone, id: id})
	}
}

func (l *lender) Borrow(loan stream.Loan, size int) (memory.Buffer, error) {
	return l.borrow(loan, size, (*memory.Import).View)
}

// Follow implements stream.Follower.
func (l *lender) Follow(loan stream.Loan, size int) (memory.Buffer, error) {
	return l.borrow(loan, size, (*memory.Import).Follow)
}

func (l *lender) borrow(loan stream.Loan, size int, open func(*memory.Import, int, int, func()) (memory.Buffer, error)) (memory.Buffer, error) {
	giveBack := func() { l.channel.giveBack(loan.ID, size) }
	l.mu.Lock()
	source, known := l.imports[loan.Segment]
	// The message may have overtaken the offer.
	for ; !known && !l.closed; source, known = l.imports[loan.Segment] {
		l.offered.Wait()
	}
	l.mu.Unlock()
	if !known {
		return memory.Buffer{}, fabric.ErrClosed
	}
	view, err := memory.Buffer{}, source.err
	if err == nil {
		view, err = open(source.segment, int(loan.Offset), size, giveBack)
	}
	if err != nil {
		giveBack()
	}
	return view, err
}

func (l *lender) Serve() error { return l.channel.serve(l.handle) }

func (l *lender) handle(kind noticeKind, id uint64, fd int) error {
	switch kind {
	case segmentOffered:
		offer := imported{err: status.Errorf(status.ResourceExhausted, "receive shared memory: too many open files; raise ulimit -n")}
		if fd >= 0 {
			offer.segment, offer.err = memory.ImportSegment(fd)
		}
		l.mu.Lock()
		if !l.closed {
			l.imports[id], offer = offer, l.imports[id]
		}
		l.offered.Broadcast()
		l.mu.Unlock()
		offer.close() // whichever was not kept
	case segmentGone:
		l.mu.Lock()
		gone := l.imports[id]
		delete(l.imports, id)
		l.mu.Unlock()
		gone.close()
	case loanReturned:
		l.mu.Lock()
		returned := l.loans[id]
		delete(l.loans, id)
		l.mu.Unlock()
		returned.Release()
	default:
		return status.Errorf(status.InvalidArgument, "malformed message: unknown notice %d", kind)
	}
	return nil
}

func (l *lender) Close() {
	_ = l.channel.pipe.Close()
	l.mu.Lock()
	exports, loans, imports := l.exports, l.loans, l.imports
	l.exports, l.loans, l.imports, l.closed = nil, nil, nil, true
	l.offered.Broadcast()
	l.mu.Unlock()
	for segment := range exports {
		segment.Unwatch(l)
	}
	for _, lent := range loans {
		lent.Abandon()
	}
	for _, source := range imports {
		source.close()
	}
}
