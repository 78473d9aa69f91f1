package handle

import "sync/atomic"

// Objects is a Table of objects that many threads use at once. A look-up takes no
// lock, so a call can still be using an object when it is released, and each kind
// must allow for that.
type Objects[T any] struct {
	table *Table[atomic.Pointer[T]]
	end   func(T)
}

// NewObjects is like NewTable. Release calls end, which may be nil, once for each object.
func NewObjects[T any](name string, end func(T)) *Objects[T] {
	if end == nil {
		end = func(T) {}
	}
	return &Objects[T]{NewTable(name, func(e *Entry[atomic.Pointer[T]]) { end(vacate(e)) }), end}
}

// vacate unlocks and recycles a retired entry, and returns its object.
func vacate[T any](e *Entry[atomic.Pointer[T]]) T {
	object := e.Value.Swap(nil)
	e.Unlock()
	e.Recycle()
	return *object
}

// Add returns a new handle. If the table is full, it ends the object.
func (o *Objects[T]) Add(object T) (Handle, error) {
	e, err := o.table.Reserve()
	if err != nil {
		o.end(object)
		return 0, err
	}
	e.Value.Store(&object)
	return e.Publish(), nil
}

// Find returns the handle's object, if the handle is live.
func (o *Objects[T]) Find(h Handle) (object T, ok bool) {
	if e := o.table.find(h); e != nil {
		// The handle is checked again, because the entry may have been reused meanwhile.
		if found := e.Value.Load(); e.has(h) {
			return *found, true
		}
	}
	return object, false
}

// Take ends a live handle, and returns its object without ending that.
func (o *Objects[T]) Take(h Handle) (object T, ok bool) {
	e := o.table.Lock(h)
	if e == nil {
		return object, false
	}
	e.Retire()
	return vacate(e), true
}

// Invalid says why Find or Take failed.
func (o *Objects[T]) Invalid(h Handle) error { return o.table.Invalid(h) }
