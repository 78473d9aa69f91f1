package fabric

import (
	"podlink/engine/memory"
	"podlink/engine/status"
)

// PayloadBytes returns the size of the buffers and the scatter together.
func (m *Message) PayloadBytes() int {
	total := m.Scatter.Len()
	for _, b := range m.Buffers {
		total += b.Len()
	}
	return total
}

// Finish releases the message's buffers and reports its outcome. A fabric calls it once.
func (m *Message) Finish(err error) {
	memory.ReleaseAll(m.Buffers)
	if m.Done != nil {
		m.Done(err)
	}
}

// CheckLimits refuses a message that is too large.
func CheckLimits(headerBytes, buffers int, payloadBytes uint64) error {
	switch {
	case headerBytes > MaxHeaderBytes:
		return status.Errorf(status.ResourceExhausted, "a message's description has %d bytes, but the limit is %d", headerBytes, MaxHeaderBytes)
	case buffers > MaxBuffers:
		return status.Errorf(status.ResourceExhausted, "a message has %d buffers, but the limit is %d", buffers, MaxBuffers)
	case payloadBytes > MaxPayloadBytes:
		return status.Errorf(status.ResourceExhausted, "a message has %d bytes of payload, but the limit is %d", payloadBytes, MaxPayloadBytes)
	}
	return nil
}

// CheckDestination refuses a destination that does not fit a scatter of n bytes.
func CheckDestination(dst Scatter, n int) error {
	if len(dst.Pieces) > 0 && dst.Len() != n {
		return status.Errorf(status.InvalidArgument, "a message carries %d bytes, but its destination holds %d", n, dst.Len())
	}
	return nil
}

// Cursor walks a list of pieces without changing it.
type Cursor struct {
	pieces [][]byte
	offset int // into pieces[0], which is never used up
}

// NewCursor starts at the first byte of pieces.
func NewCursor(pieces [][]byte) Cursor {
	c := Cursor{pieces: pieces}
	c.Advance(0)
	return c
}

// Done reports whether no byte is left.
func (c *Cursor) Done() bool { return len(c.pieces) == 0 }

// Next returns the rest of the current piece. The cursor must not be done.
func (c *Cursor) Next() []byte { return c.pieces[0][c.offset:] }

// Advance skips up to n bytes and returns how many it skipped.
func (c *Cursor) Advance(n int) int {
	left := n
	for !c.Done() && left >= len(c.Next()) {
		left -= len(c.Next())
		c.pieces, c.offset = c.pieces[1:], 0
	}
	if c.Done() {
		return n - left
	}
	c.offset += left
	return n
}

// AppendSome appends whole pieces to list, until it has limit of them or they hold
// at least size bytes. It also returns their size.
func (c *Cursor) AppendSome(list [][]byte, limit, size int) (longer [][]byte, added int) {
	if c.Done() || len(list) >= limit {
		return list, 0
	}
	list, added = append(list, c.Next()), len(c.Next())
	rest, n := c.pieces[1:min(len(c.pieces), 1+limit-len(list))], 0
	for ; n < len(rest) && added < size; n++ {
		added += len(rest[n])
	}
	return append(list, rest[:n]...), added
}

// AppendUpTo is AppendSome, but shortens the last piece so as to add at most size bytes.
func (c *Cursor) AppendUpTo(list [][]byte, limit, size int) (longer [][]byte, added int) {
	if list, added = c.AppendSome(list, limit, size); added > size {
		last := &list[len(list)-1]
		*last = (*last)[:len(*last)-(added-size)]
	}
	return list, min(added, size)
}

// Fill copies from src into the pieces, advances, and returns the number of bytes.
func (c *Cursor) Fill(src []byte) int {
	n := 0
	for n < len(src) && !c.Done() {
		n += c.Advance(memory.Copy(c.Next(), src[n:]))
	}
	return n
}

// Drain copies from the pieces into dst, advances, and returns the number of bytes.
func (c *Cursor) Drain(dst []byte) int {
	n := 0
	for n < len(dst) && !c.Done() {
		n += c.Advance(memory.Copy(dst[n:], c.Next()))
	}
	return n
}
