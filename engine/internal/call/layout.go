package call

import (
	"slices"
	"sync"

	"podlink/engine/rpc"
)

// Layout describes the message of a T by showing its fields to a Coder in order.
// The field functions, such as Text and U64, are layouts themselves. A nil layout
// describes an empty message.
type Layout[T any] func(*Coder, *T)

// None is the request or the reply of a method that has none.
type None = struct{}

// Encode returns a message that has its own references to the value's buffers.
func (l Layout[T]) Encode(value T) (rpc.Message, error) { return new(codec[T]).encode(l, nil, value) }

// Decode returns a value that shares the message's references to its buffers.
// A message with bytes or buffers left over is malformed.
func (l Layout[T]) Decode(m rpc.Message) (T, error) { return new(codec[T]).decode(l, m) }

// codec runs a layout without allocating. Both arguments of a layout escape to the
// heap, so it keeps them in a pool.
type codec[T any] struct{ frames sync.Pool }

type frame[T any] struct {
	coder Coder
	value T
}

// maxScratchBytes is the most room for a body that a pooled frame keeps.
const maxScratchBytes = 64 << 10

func (p *codec[T]) get() *frame[T] {
	if f, ok := p.frames.Get().(*frame[T]); ok {
		return f
	}
	return new(frame[T])
}

func (p *codec[T]) put(f *frame[T]) {
	*f = frame[T]{coder: Coder{writer: f.coder.writer[:0]}}
	p.frames.Put(f)
}

func (p *codec[T]) encode(l Layout[T], s *rpc.Session, value T) (rpc.Message, error) {
	if l == nil {
		return rpc.Message{}, nil
	}
	f := p.get()
	defer p.put(f)
	c := &f.coder
	f.value, c.session = value, s
	l(c, &f.value)
	m := c.message
	if cap(c.writer) > maxScratchBytes {
		m.Body, c.writer = c.writer, nil
	} else {
		m.Body = slices.Clone(c.writer)
	}
	if c.err != nil {
		m.Release()
		return rpc.Message{}, c.err
	}
	return m, nil
}

func (p *codec[T]) decode(l Layout[T], m rpc.Message) (value T, err error) {
	if l == nil && len(m.Body) == 0 && len(m.Buffers) == 0 {
		return value, nil
	}
	f := p.get()
	defer p.put(f)
	c := &f.coder
	c.startReading(m)
	if l != nil {
		l(c, &f.value)
	}
	if err := c.finishReading(); err != nil {
		return value, err
	}
	return f.value, nil
}
