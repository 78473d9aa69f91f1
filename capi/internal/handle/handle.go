// Package handle maps the integers that a host holds to the library's objects.
//
// A handle is a kind, a generation and a slot, from the top bit down. Each kind
// has a Table. Each use of a slot has a new generation, so a handle that was
// released does not reach the slot's next object.
//
// A host makes and releases a handle for every array that it receives. Entries
// are therefore reused through a sync.Pool, which takes no lock and no allocation.
package handle

import (
	"crypto/rand"
	"encoding/binary"
	"runtime"
	"sync"
	"sync/atomic"

	"podlink/engine/status"
)

// Handle names one use of a slot. 0 names none.
type Handle uint64

// MaxSlots is the most handles of one kind that can be live.
const MaxSlots = 1 << 24

const (
	kindShift      = 56
	generationMask = 1<<kindShift - MaxSlots
	pageSlots      = 1 << 12
)

func (h Handle) nextGeneration() Handle { return h&^generationMask | (h+MaxSlots)&generationMask }

// firstGeneration is random, because a forked child may load a copy of the library, which must
// refuse the handles that the child has inherited. Such a copy would draw the same from math/rand.
var firstGeneration = sync.OnceValue(func() Handle {
	var bits [8]byte
	_, _ = rand.Read(bits[:]) // cannot fail
	return Handle(binary.LittleEndian.Uint64(bits[:])) & generationMask
})

type kind struct {
	name    string
	release func(Handle) error
}

var kinds [1 << (64 - kindShift)]kind

// Release ends a handle of any kind, and its object.
func Release(h Handle) error {
	if release := kinds[h>>kindShift].release; release != nil {
		return release(h)
	}
	return status.Errorf(status.InvalidArgument, "%#x is not a handle", h)
}

// Table holds the entries of one kind. An entry goes round: Reserve, Publish,
// any number of Lock, then Retire and Recycle.
type Table[T any] struct {
	kind  Handle
	pages [MaxSlots / pageSlots]atomic.Pointer[page[T]]
	spare sync.Pool // of recycled entries, each with its slot

	mu    sync.Mutex
	slots int        // how many have been made
	free  []*slot[T] // those whose entries the collector took from spare
}

type page[T any] [pageSlots]atomic.Pointer[slot[T]]

// slot is never freed, because it remembers its generation.
type slot[T any] struct {
	entry  atomic.Pointer[Entry[T]] // nil unless published
	latest Handle
}

// Entry is the object behind a handle. While it is published, its lock guards Value.
type Entry[T any] struct {
	sync.Mutex
	Value T

	handle atomic.Uint64 // a copy of slot.latest for look-ups
	slot   *slot[T]
	table  *Table[T]
}

// NewTable declares a kind, and must be called as a package is initialised.
// Release calls end with the entry retired and still locked, and end unlocks it.
func NewTable[T any](name string, end func(*Entry[T])) *Table[T] {
	t := &Table[T]{kind: 1}
	for kinds[t.kind].release != nil {
		t.kind++
	}
	kinds[t.kind] = kind{name, func(h Handle) error {
		e := t.Lock(h)
		if e == nil {
			return t.Invalid(h)
		}
		e.Retire()
		end(e)
		return nil
	}}
	return t
}

// Reserve returns an entry that only the caller has. Its Value is zero, or as it
// was recycled.
func (t *Table[T]) Reserve() (*Entry[T], error) {
	if e, ok := t.spare.Get().(*Entry[T]); ok {
		return e, nil
	}
	s := t.takeSlot()
	if s == nil {
		return nil, status.Errorf(status.ResourceExhausted, "all %d %s handles are in use; release some", MaxSlots, kinds[t.kind].name)
	}
	e := &Entry[T]{slot: s, table: t}
	runtime.AddCleanup(e, t.freeSlot, s)
	return e, nil
}

func (t *Table[T]) takeSlot() (s *slot[T]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.free) - 1; last >= 0 {
		s, t.free = t.free[last], t.free[:last]
		return s
	}
	if t.slots == MaxSlots {
		return nil
	}
	if t.slots%pageSlots == 0 {
		t.pages[t.slots/pageSlots].Store(new(page[T]))
	}
	s = &slot[T]{latest: t.kind<<kindShift | firstGeneration() | Handle(t.slots)}
	t.pages[t.slots/pageSlots].Load()[t.slots%pageSlots].Store(s)
	t.slots++
	return s
}

func (t *Table[T]) freeSlot(s *slot[T]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.free = append(t.free, s)
}

// Publish gives a reserved entry a new handle.
func (e *Entry[T]) Publish() Handle {
	h := e.slot.latest.nextGeneration()
	e.slot.latest = h
	e.handle.Store(uint64(h))
	e.slot.entry.Store(e)
	return h
}

// Retire ends the entry's handle. It needs the lock, and may be repeated.
func (e *Entry[T]) Retire() { e.slot.entry.Store(nil) }

// Recycle gives up a retired entry, which the caller must not touch again.
func (e *Entry[T]) Recycle() { e.table.spare.Put(e) }

// find returns the entry that has the handle at this moment, or nil.
func (t *Table[T]) find(h Handle) *Entry[T] {
	if page := t.pages[h%MaxSlots/pageSlots].Load(); page != nil {
		if s := page[h%pageSlots].Load(); s != nil {
			if e := s.entry.Load(); e != nil && e.has(h) {
				return e
			}
		}
	}
	return nil
}

// has reads the slot first. Publish writes it last, so an entry that is seen to
// be published again is also seen with its new handle.
func (e *Entry[T]) has(h Handle) bool {
	return e.slot.entry.Load() == e && e.handle.Load() == uint64(h)
}

// Lock returns the handle's entry with its lock held, or nil.
func (t *Table[T]) Lock(h Handle) *Entry[T] {
	e := t.find(h)
	if e == nil {
		return nil
	}
	if e.Lock(); !e.has(h) {
		e.Unlock()
		return nil
	}
	return e
}

// Invalid says why the table does not have a handle.
func (t *Table[T]) Invalid(h Handle) error {
	needed := kinds[t.kind].name
	switch given := h >> kindShift; {
	case given == t.kind:
		return status.Errorf(status.InvalidArgument, "the %s is closed: its handle %#x was released", needed, h)
	case kinds[given].release != nil:
		return status.Errorf(status.InvalidArgument, "handle %#x is of kind %q, but %q is needed", h, kinds[given].name, needed)
	default:
		return status.Errorf(status.InvalidArgument, "%#x is not a handle, but one of kind %q is needed", h, needed)
	}
}
