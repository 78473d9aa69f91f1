package rpc

import (
	"time"

	"podlink/engine/wire"
)

// frameKind is the first byte of a message's header.
type frameKind uint8

const (
	// kindOpen starts each connection: first from the dialer, then in answer.
	kindOpen frameKind = iota + 1
	kindCall
	kindReply
	kindCancel
	kindAcknowledge
)

// frame holds the fields of every kind. Its byte slices alias the header.
type frame struct {
	kind frameKind
	// id is a session's in an open, and otherwise a call's. An acknowledgement
	// has 0, or names a call whose reply nobody waits for.
	id uint64
	// ids are the calls that the sender still waits for in an open, and
	// otherwise those that it acknowledges.
	ids []uint64
	// name is the sender's in an open, and the method's in a call.
	name      []byte
	timeout   time.Duration // of a call; 0 for none
	cancelled bool          // a call that is sent again after it was cancelled
	cached    bool          // a reply that needs acknowledging
	err       error         // of a reply
	body      []byte
}

func (f *frame) encode() []byte {
	w := make(wire.Writer, 0, 32+8*len(f.ids)+len(f.name)+len(f.body))
	w.U8(uint8(f.kind))
	w.U64(f.id)
	w.Count(len(f.ids))
	for _, id := range f.ids {
		w.U64(id)
	}
	switch f.kind {
	case kindOpen:
		w.Bytes(f.name)
	case kindCall:
		w.Bytes(f.name)
		w.I64(int64(f.timeout))
		w.Bool(f.cancelled)
	case kindReply:
		w.Bool(f.cached)
		w.Status(f.err)
	}
	w.Raw(f.body)
	return w
}

func parseFrame(header []byte) (frame, error) {
	r := wire.NewReader(header)
	f := frame{kind: frameKind(r.U8()), id: r.U64()}
	if n := r.Count(8); n > 0 {
		f.ids = make([]uint64, n)
		for i := range f.ids {
			f.ids[i] = r.U64()
		}
	}
	switch f.kind {
	case kindOpen:
		f.name = r.Bytes()
	case kindCall:
		f.name, f.timeout, f.cancelled = r.Bytes(), time.Duration(r.I64()), r.Bool()
	case kindReply:
		f.cached, f.err = r.Bool(), r.Status()
	case kindCancel, kindAcknowledge:
	default:
		r.Failf("unknown kind of call frame %d", f.kind)
	}
	f.body = r.Raw(r.Len())
	return f, r.Err()
}
