package stream

import (
	"encoding/binary"
	"errors"
	"math"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// serve reads frames until the peer's farewell, for which it returns nil.
func (l *lane) serve(receive func(fabric.Incoming) error) error {
	readAhead, err := memory.Alloc(readAheadBytes)
	if err != nil {
		return err
	}
	defer readAhead.Release()
	l.in.pipe, l.in.readAhead = l.pipe, readAhead.Bytes()

	in := &incoming{lane: l}
	for {
		if err := in.readHead(); err != nil {
			return err
		}
		switch in.prefix.kind {
		case kindMessage:
			err = in.deliver(receive)
		case kindConfirmation:
			err = l.confirmed()
		case kindHeartbeat:
			err = l.conn.heardHeartbeat(in.Header())
		case kindFarewell:
			l.conn.sawFarewell.Store(true)
			return nil
		}
		if err == nil {
			err = in.dropUnread()
		}
		if err != nil {
			return err
		}
	}
}

// incoming is the frame that a lane is reading. It is reused for the next one.
type incoming struct {
	lane        *lane
	prefix      prefix
	head        []byte // the header, the table and their checksum
	table       []tableEntry
	copiedBytes uint64 // of the buffers that are not lent
	read        bool
	follow      bool
	owed        bool // Read has made the confirmation due

	scratch [prefixBytes]byte
}

func (in *incoming) Header() []byte { return in.head[:in.prefix.headerBytes] }

func (in *incoming) ScatterLen() int { return int(in.prefix.scatterBytes) }

// Ended implements fabric.Overtaker.
func (in *incoming) Ended() <-chan struct{} { return in.lane.conn.ended }

// Follow implements fabric.Follower.
func (in *incoming) Follow() { in.follow = true }

func (in *incoming) readHead() (err error) {
	c, r := in.lane.conn, &in.lane.in
	if cap(in.head) > smallBytes {
		in.head, in.table = nil, nil
	}
	if err := r.await(); err != nil {
		return err
	}
	if err := r.readRecord(in.scratch[:]); err != nil {
		return err
	}
	if in.prefix, err = parsePrefix(in.scratch[:], c.terms.checksums); err != nil {
		return err
	}
	size := in.prefix.headerBytes + in.prefix.buffers*tableEntryBytes + checksumBytes
	if size > cap(in.head) {
		in.head = make([]byte, size)
	}
	in.head, in.read, in.follow, in.owed = in.head[:size], false, false, false
	if err := r.readRecord(in.head); err != nil {
		return err
	}
	if err := verify(in.head, c.terms.checksums); err != nil {
		return err
	}
	return in.parseTable()
}

func (in *incoming) parseTable() error {
	r := wire.NewReader(in.head[in.prefix.headerBytes:])
	in.table, in.copiedBytes = in.table[:0], 0
	for range in.prefix.buffers {
		entry := readTableEntry(r)
		switch {
		case entry.size > memory.MaxBytes:
			r.Failf("a buffer has %d bytes", entry.size)
		case entry.loan.ID == 0:
			in.copiedBytes += entry.size
		case in.lane.conn.lender == nil:
			r.Failf("a buffer is lent on a fabric that shares no memory")
		}
		in.table = append(in.table, entry)
	}
	if r.Err() != nil {
		return r.Err()
	}
	return fabric.CheckLimits(0, 0, in.copiedBytes+in.prefix.scatterBytes)
}

func (in *incoming) deliver(receive func(fabric.Incoming) error) error {
	c := in.lane.conn
	if ordered := in.prefix.headerBytes == 0 || in.prefix.confirm; ordered && in.lane != c.lanes[0] {
		return status.Errorf(status.InvalidArgument, "malformed message: an ordered message is not on the first lane")
	}
	if c.closing.Load() {
		return nil
	}
	if err := receive(in); err != nil || !in.prefix.confirm {
		return err
	}
	if !in.owed && !c.closing.Load() {
		c.owesConfirmation.Store(true)
	}
	c.confirmIfOwed()
	return nil
}

// dropUnread skips what receive left unread. It fails if the connection has ended.
func (in *incoming) dropUnread() error {
	if !in.read {
		buffers, _ := in.Read(fabric.Scatter{}) // only a broken connection matters here
		memory.ReleaseAll(buffers)
	}
	return in.lane.conn.cause()
}

func (in *incoming) Read(dst fabric.Scatter) ([]memory.Buffer, error) {
	if in.read {
		return nil, status.Errorf(status.Internal, "a message was read twice")
	}
	if err := fabric.CheckDestination(dst, in.ScatterLen()); err != nil {
		return nil, err
	}
	in.read = true
	buffers, refusal := in.obtainBuffers()
	var err error
	switch {
	case status.CodeOf(refusal) == status.Unavailable:
		err = refusal
	case in.copiedBytes+in.prefix.scatterBytes == 0:
	case refusal != nil:
		_, err = in.readPayload(nil, fabric.Scatter{})
	default:
		refusal, err = in.readPayload(buffers, dst)
	}
	if err != nil {
		in.lane.conn.abort(err)
		refusal = in.lane.conn.cause()
	}
	if refusal != nil {
		memory.ReleaseAll(buffers)
		return nil, refusal
	}
	// The confirmation is owed from here on, since receive may close the connection before it returns.
	if in.prefix.confirm && !in.lane.conn.closing.Load() {
		in.owed = true
		in.lane.conn.owesConfirmation.Store(true)
	}
	return buffers, nil
}

// obtainBuffers goes on after a failure, so that every loan is given back.
func (in *incoming) obtainBuffers() (buffers []memory.Buffer, first error) {
	if len(in.table) == 0 {
		return nil, nil
	}
	buffers = make([]memory.Buffer, len(in.table))
	for i, entry := range in.table {
		var err error
		if entry.loan.ID != 0 {
			buffers[i], err = in.borrow(entry)
		} else if first == nil {
			buffers[i], err = memory.Alloc(int(entry.size))
		}
		if first == nil {
			first = err
		}
	}
	return buffers, first
}

func (in *incoming) borrow(entry tableEntry) (memory.Buffer, error) {
	if follower, ok := in.lane.conn.lender.(Follower); ok && in.follow {
		return follower.Follow(entry.loan, int(entry.size))
	}
	return in.lane.conn.lender.Borrow(entry.loan, int(entry.size))
}

// readPayload reads to the end of the frame, and drops what has nowhere to go. A
// refusal spoils only this message.
func (in *incoming) readPayload(buffers []memory.Buffer, dst fabric.Scatter) (refusal, err error) {
	r := &in.lane.in
	if r.partLeft = math.MaxInt; in.lane.conn.terms.parts {
		r.partLeft = partBytes
	}
	var copied [][]byte
	for i, b := range buffers {
		if in.table[i].loan.ID == 0 {
			copied = append(copied, b.Bytes())
		}
	}
	trailer := in.scratch[:trailerBytes]
	if err = r.readParts(copied, int(in.copiedBytes), nil); err == nil {
		err = r.readParts(dst.Pieces, in.ScatterLen(), dst.Gate)
	}
	if errors.Is(err, fabric.ErrFenced) {
		refusal, err = err, nil
	}
	if err == nil {
		err = r.readRecord(trailer)
	}
	if err == nil {
		err = checkMark(trailer)
	}

	switch skipped := len(dst.Pieces) == 0 && in.ScatterLen() > 0 || len(copied) == 0 && in.copiedBytes > 0; {
	case errors.Is(err, fabric.ErrWithdrawn):
		return err, nil
	case err != nil:
		return nil, err
	case refusal != nil || skipped || !in.lane.conn.terms.checksums:
		return refusal, nil
	case !dst.Gate.Enter():
		return fabric.ErrFenced, nil
	}
	defer dst.Gate.Leave()
	if checksum(checksum(0, copied...), dst.Pieces...) != binary.LittleEndian.Uint32(trailer[4:]) {
		return nil, errChecksum
	}
	return nil, nil
}
