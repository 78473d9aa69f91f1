package main

// #include "bridge.h"
import "C"

import "podlink/capi/internal/handle"

// handles is handle.Objects for exports: it takes C's type, and refuses a bad handle.
type handles[T any] struct{ objects *handle.Objects[T] }

// newHandles declares a kind, at package level. PodlinkRelease calls end, which
// may be nil, once for each object.
func newHandles[T any](name string, end func(T)) handles[T] {
	return handles[T]{handle.NewObjects(name, end)}
}

// add returns a new handle. If the table is full it ends the object and refuses.
func (t handles[T]) add(object T) C.PodlinkHandle {
	h, err := t.objects.Add(object)
	check(err)
	return C.PodlinkHandle(h)
}

// find is get for a caller that must not be refused yet.
func (t handles[T]) find(h C.PodlinkHandle) (T, bool) { return t.objects.Find(handle.Handle(h)) }

// get returns the object, or refuses.
func (t handles[T]) get(h C.PodlinkHandle) T {
	object, ok := t.objects.Find(handle.Handle(h))
	if !ok {
		t.refuse(h)
	}
	return object
}

// take ends the handle and returns its object without ending that, or refuses.
func (t handles[T]) take(h C.PodlinkHandle) T {
	object, ok := t.objects.Take(handle.Handle(h))
	if !ok {
		t.refuse(h)
	}
	return object
}

func (t handles[T]) refuse(h C.PodlinkHandle) { check(t.objects.Invalid(handle.Handle(h))) }

// lockEntry returns the handle's entry with its lock held, or refuses.
func lockEntry[T any](table *handle.Table[T], h C.PodlinkHandle) *handle.Entry[T] {
	e := table.Lock(handle.Handle(h))
	if e == nil {
		check(table.Invalid(handle.Handle(h)))
	}
	return e
}

// releaseLent ends a handle, if not 0, that the host was at most shown. The host
// may have released it against the rules, so a stale one is no error.
func releaseLent(h C.PodlinkHandle) {
	if h != 0 {
		_ = handle.Release(handle.Handle(h))
	}
}

//export goPodlinkRelease
func goPodlinkRelease(h C.PodlinkHandle, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if h != 0 {
			check(handle.Release(handle.Handle(h)))
		}
		return nil
	})
}
