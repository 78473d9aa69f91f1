// Package wire encodes the small little-endian records that describe payloads.
// Payload bytes never pass through it.
package wire

import (
	"encoding/binary"

	"podlink/engine/status"
)

// Writer is a record under construction. The zero value is empty.
type Writer []byte

// U8 appends one byte.
func (w *Writer) U8(v uint8) { *w = append(*w, v) }

// U16 appends two bytes.
func (w *Writer) U16(v uint16) { *w = binary.LittleEndian.AppendUint16(*w, v) }

// U32 appends four bytes.
func (w *Writer) U32(v uint32) { *w = binary.LittleEndian.AppendUint32(*w, v) }

// U64 appends eight bytes.
func (w *Writer) U64(v uint64) { *w = binary.LittleEndian.AppendUint64(*w, v) }

// I64 appends eight bytes.
func (w *Writer) I64(v int64) { w.U64(uint64(v)) }

// Bool appends 0 or 1.
func (w *Writer) Bool(v bool) {
	if v {
		w.U8(1)
	} else {
		w.U8(0)
	}
}

// Count appends the length of a list.
func (w *Writer) Count(n int) { w.U32(uint32(n)) }

// Raw appends v with no length.
func (w *Writer) Raw(v []byte) { *w = append(*w, v...) }

// Bytes appends v after its length.
func (w *Writer) Bytes(v []byte) {
	w.Count(len(v))
	w.Raw(v)
}

// Text appends v after its length.
func (w *Writer) Text(v string) {
	w.Count(len(v))
	*w = append(*w, v...)
}

// Status appends an error, which may be nil, with its code, text and type.
func (w *Writer) Status(err error) {
	if err == nil {
		w.U32(uint32(status.OK))
		return
	}
	described := status.From(err)
	if described.Code == status.OK {
		described.Code = status.Unknown
	}
	w.U32(uint32(described.Code))
	w.Text(described.Message)
	w.Text(described.Type)
}

// Reader takes a record apart. After its first failure every method returns a
// zero value, so a decoder checks Err or Finish once, at the end.
type Reader struct {
	rest []byte
	err  error
}

// NewReader reads record without copying it.
func NewReader(record []byte) *Reader { return &Reader{rest: record} }

// Failf marks the record as malformed, unless it already is.
func (r *Reader) Failf(format string, args ...any) {
	if r.err == nil {
		r.rest, r.err = nil, status.Errorf(status.InvalidArgument, "malformed message: "+format, args...)
	}
}

// Err returns the first failure.
func (r *Reader) Err() error { return r.err }

// Finish is Err for a record that must have been read to its end.
func (r *Reader) Finish() error {
	if len(r.rest) > 0 {
		r.Failf("%d bytes are left over", len(r.rest))
	}
	return r.err
}

// Len returns the number of bytes not yet read.
func (r *Reader) Len() int { return len(r.rest) }

// Raw returns the next n bytes, which alias the record, or nil on failure.
func (r *Reader) Raw(n int) []byte {
	if n < 0 || n > len(r.rest) {
		r.Failf("a field needs %d bytes, but %d are left", n, len(r.rest))
		return nil
	}
	field := r.rest[:n:n]
	r.rest = r.rest[n:]
	return field
}

var zeros [8]byte

func (r *Reader) fixed(n int) []byte {
	if field := r.Raw(n); field != nil {
		return field
	}
	return zeros[:n]
}

// U8 reads one byte.
func (r *Reader) U8() uint8 { return r.fixed(1)[0] }

// U16 reads two bytes.
func (r *Reader) U16() uint16 { return binary.LittleEndian.Uint16(r.fixed(2)) }

// U32 reads four bytes.
func (r *Reader) U32() uint32 { return binary.LittleEndian.Uint32(r.fixed(4)) }

// U64 reads eight bytes.
func (r *Reader) U64() uint64 { return binary.LittleEndian.Uint64(r.fixed(8)) }

// I64 reads eight bytes.
func (r *Reader) I64() int64 { return int64(r.U64()) }

// Bool reads one byte.
func (r *Reader) Bool() bool { return r.U8() != 0 }

// Count reads the length of a list whose items take at least itemBytes each. It
// refuses a list that the record cannot hold, so the result is safe to allocate.
func (r *Reader) Count(itemBytes int) int {
	n := int(r.U32())
	if n > len(r.rest)/itemBytes {
		r.Failf("a list of %d items does not fit in the %d bytes left", n, len(r.rest))
		return 0
	}
	return n
}

// Bytes reads what Writer.Bytes wrote. The result aliases the record.
func (r *Reader) Bytes() []byte { return r.Raw(r.Count(1)) }

// Text reads what Writer.Text wrote.
func (r *Reader) Text() string { return string(r.Bytes()) }

// Status reads what Writer.Status wrote.
func (r *Reader) Status() error {
	code := status.Code(r.U32())
	if code == status.OK {
		return nil
	}
	return &status.Error{Code: code, Message: r.Text(), Type: r.Text()}
}
