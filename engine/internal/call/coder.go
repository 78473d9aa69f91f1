package call

import (
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// Coder either writes the fields that it is shown or fills them in, so that one
// function describes both directions. After a failure it reads zero values.
// It is valid only while its Layout runs.
type Coder struct {
	reading bool
	reader  wire.Reader
	writer  wire.Writer
	message rpc.Message
	session *rpc.Session
	err     error
}

func (c *Coder) startReading(m rpc.Message) {
	c.reading, c.reader, c.message.Buffers = true, *wire.NewReader(m.Body), m.Buffers
}

func (c *Coder) finishReading() error {
	if left := len(c.message.Buffers); left > 0 {
		c.Failf("%d buffers are left over", left)
	}
	c.Fail(c.reader.Finish())
	return c.Err()
}

// Reading reports whether the coder fills fields in.
func (c *Coder) Reading() bool { return c.reading }

// Reader returns the record that is being read, for a layout that parses by hand.
func (c *Coder) Reader() *wire.Reader { return &c.reader }

// Writer returns the record that is being written.
func (c *Coder) Writer() *wire.Writer { return &c.writer }

// Message returns all of the message but its body. A writer may set Scatter, Pieces
// and LendOnly, and may add Buffers, whose references it thereby hands over. For a
// reader, Buffers holds those that are not taken yet, and must end up empty.
func (c *Coder) Message() *rpc.Message { return &c.message }

// Session returns the session that a message is written for. It is nil while
// reading, and in Layout.Encode.
func (c *Coder) Session() *rpc.Session { return c.session }

// Fail makes err the outcome, unless there has been a failure already.
func (c *Coder) Fail(err error) {
	if c.Err() == nil {
		c.err = err
	}
}

// Failf refuses a record that is being read as malformed. A writer ignores it, so
// a layout can state its checks once.
func (c *Coder) Failf(format string, args ...any) {
	if c.reading {
		c.reader.Failf(format, args...)
	}
}

// Err returns the first failure.
func (c *Coder) Err() error {
	if c.err != nil {
		return c.err
	}
	return c.reader.Err()
}

// Integer is any type that the integer fields convert to and from.
type Integer interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr
}

// U8 codes an integer in one byte.
func U8[T Integer](c *Coder, p *T) {
	if c.reading {
		*p = T(c.reader.U8())
	} else {
		c.writer.U8(uint8(*p))
	}
}

// U16 codes an integer in two bytes.
func U16[T Integer](c *Coder, p *T) {
	if c.reading {
		*p = T(c.reader.U16())
	} else {
		c.writer.U16(uint16(*p))
	}
}

// U32 codes an integer in four bytes. Only an int32 keeps a negative value.
func U32[T Integer](c *Coder, p *T) {
	if c.reading {
		*p = T(c.reader.U32())
	} else {
		c.writer.U32(uint32(*p))
	}
}

// U64 codes an integer, signed or not, in eight bytes.
func U64[T Integer](c *Coder, p *T) {
	if c.reading {
		*p = T(c.reader.U64())
	} else {
		c.writer.U64(uint64(*p))
	}
}

// Bounded is U32 for a value that a reader refuses unless it is from least to most.
func Bounded[T Integer](c *Coder, p *T, what string, least, most T) {
	if !c.reading {
		c.writer.U32(uint32(*p))
	} else if n := int64(c.reader.U32()); n < int64(least) || n > int64(most) {
		c.Failf("%s is %d, but must be from %d to %d", what, n, int64(least), int64(most))
		*p = least
	} else {
		*p = T(n)
	}
}

// Bool codes one byte.
func Bool(c *Coder, p *bool) {
	if c.reading {
		*p = c.reader.Bool()
	} else {
		c.writer.Bool(*p)
	}
}

// Text codes a string after its length.
func Text(c *Coder, p *string) {
	if c.reading {
		*p = c.reader.Text()
	} else {
		c.writer.Text(*p)
	}
}

// Bytes codes bytes after their length. What is read aliases the record.
func Bytes(c *Coder, p *[]byte) {
	if c.reading {
		*p = c.reader.Bytes()
	} else {
		c.writer.Bytes(*p)
	}
}

// Rest codes a string or bytes with no length, as the rest of the record.
func Rest[T ~string | ~[]byte](c *Coder, p *T) {
	if c.reading {
		*p = T(c.reader.Raw(c.reader.Len()))
	} else {
		c.writer = append(c.writer, *p...)
	}
}

// Status codes an error, which may be nil, with its code, text and type.
func Status(c *Coder, p *error) {
	if c.reading {
		*p = c.reader.Status()
	} else {
		c.writer.Status(*p)
	}
}

// List codes up to limit items, each of which takes at least itemBytes of the record.
func List[T any](c *Coder, items *[]T, limit, itemBytes int, item Layout[T]) {
	const tooLong = "a list has %d items, but the limit is %d"
	n := len(*items)
	if c.reading {
		n = c.reader.Count(itemBytes)
	}
	switch {
	case n > limit && c.reading:
		c.Failf(tooLong, n, limit)
	case n > limit:
		c.Fail(status.Errorf(status.ResourceExhausted, tooLong, n, limit))
	case !c.reading:
		c.writer.Count(n)
	case n > 0:
		*items = make([]T, n)
	}
	for i := 0; i < n && c.Err() == nil; i++ {
		item(c, &(*items)[i])
	}
}

// Buffer codes the message's next buffer. A written message gets its own reference.
func Buffer(c *Coder, p *memory.Buffer) {
	switch buffers := &c.message.Buffers; {
	case !c.reading:
		*buffers = append(*buffers, p.Retain())
	case len(*buffers) == 0:
		c.Failf("a buffer is missing")
	default:
		*p, *buffers = (*buffers)[0], (*buffers)[1:]
	}
}

// Buffers is Buffer for all the remaining buffers, however many there are.
func Buffers(c *Coder, p *[]memory.Buffer) {
	if c.reading {
		*p, c.message.Buffers = c.message.Buffers, nil
		return
	}
	for i := range *p {
		Buffer(c, &(*p)[i])
	}
}

// Optional reports whether the fields at the end of a record are there. A writer
// decides that with present. A peer that does not know them refuses the record.
func Optional(c *Coder, present bool) bool {
	if c.reading {
		return c.reader.Len() > 0
	}
	return present
}
