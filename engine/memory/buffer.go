// Package memory owns payload bytes, which live outside the Go heap: counted
// buffers, the pools they come from, memory that other processes can map, and
// the gate that fences off memory which belongs to the host.
package memory

import "sync/atomic"

// Buffer is a view of a counted block of memory. Copying the value or slicing
// it adds no reference; Retain does. The zero Buffer is empty and needs no
// Release.
type Buffer struct {
	data  []byte
	block *block
}

type block struct {
	refs atomic.Int64
	// A block is either a slot of a slab or wrapped memory with a release function.
	slab    *slab
	slot    int
	release func()
	// protect is set for a view of an Import, and makes it read-only.
	protect  func()
	readOnly bool
	borrowed bool
}

// Wrap counts references to memory that belongs to someone else. The last
// Release calls release, if it is not nil, on whichever goroutine made it.
func Wrap(data []byte, release func()) Buffer {
	b := &block{release: release}
	b.refs.Store(1)
	return Buffer{data: data, block: b}
}

// WrapReadOnly is Wrap for memory that must not be written to.
func WrapReadOnly(data []byte, release func()) Buffer {
	b := Wrap(data, release)
	b.block.readOnly = true
	return b
}

// ReadOnly reports whether b must not be written to.
func (b Buffer) ReadOnly() bool { return b.block != nil && b.block.readOnly }

// Borrowed reports whether b is a view, whose owner may reuse the memory after the last
// Release. A forked child would see that.
func (b Buffer) Borrowed() bool { return b.block != nil && b.block.borrowed }

// InSharedPool reports whether b is a shared pool's own mapping, in which a parent and
// its forked child would see each other's writes.
func (b Buffer) InSharedPool() bool {
	return b.block != nil && b.block.slab != nil && b.block.slab.pool.shared && b.block.slab.segment.fd >= 0
}

// BlockID is equal for buffers that count their references together.
type BlockID struct{ block *block }

// Block identifies the memory that a reference to b keeps.
func (b Buffer) Block() BlockID { return BlockID{b.block} }

// Alias returns b's memory with a count of its own, which takes over one reference to b.
// Its last Release also calls released.
func (b Buffer) Alias(released func()) Buffer {
	alias := Wrap(b.data, func() {
		b.Release()
		released()
	})
	alias.block.readOnly, alias.block.borrowed = b.ReadOnly(), b.Borrowed()
	return alias
}

// Bytes returns the memory, which is valid while a reference is held.
func (b Buffer) Bytes() []byte { return b.data }

// Len returns the size in bytes.
func (b Buffer) Len() int { return len(b.data) }

// Slice returns a view of n bytes at offset that shares b's reference.
func (b Buffer) Slice(offset, n int) Buffer {
	return Buffer{data: b.data[offset : offset+n : offset+n], block: b.block}
}

// Retain adds a reference and returns b.
func (b Buffer) Retain() Buffer { return b.RetainMany(1) }

// RetainMany adds n references at the cost of one.
func (b Buffer) RetainMany(n int) Buffer {
	if b.block != nil && b.block.refs.Add(int64(n)) <= int64(n) {
		panic("memory: buffer retained after its last release")
	}
	return b
}

// Release drops a reference.
func (b Buffer) Release() { b.ReleaseMany(1) }

// ReleaseMany drops n references, of which there must be at least one.
func (b Buffer) ReleaseMany(n int) {
	if b.block == nil {
		return
	}
	switch refs := b.block.refs.Add(-int64(n)); {
	case refs > 0:
	case refs < 0:
		panic("memory: buffer released twice")
	case b.block.slab != nil:
		b.block.slab.pool.free(b.block.slab, b.block.slot)
	case b.block.release != nil:
		b.block.release()
	}
}

// RetainAll adds a reference to each buffer and returns a new list of them.
func RetainAll(buffers []Buffer) []Buffer {
	if len(buffers) == 0 {
		return nil
	}
	retained := make([]Buffer, len(buffers))
	for i, b := range buffers {
		retained[i] = b.Retain()
	}
	return retained
}

// ReleaseAll drops a reference to each buffer.
func ReleaseAll(buffers []Buffer) {
	for _, b := range buffers {
		b.Release()
	}
}
