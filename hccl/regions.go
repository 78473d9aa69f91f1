package hccl

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
)

// The vendor finds the registration of a buffer by its address alone, and keeps it for
// as long as it has a use. It never gives back the use of a scatter receive, of a call
// that it refuses, or of a request that a close cuts off. If such memory is unmapped, all
// later transfers at that address move the old pages, and report success.
//
// So the vendor is given no memory but that of a region, whose uses are counted here too.
// With uses left, a region of the arena stays mapped, and the address of any other is
// never given to the vendor again. All other memory is copied through the arena.

// maxSpoiledBytes bounds the pages that the vendor pins for owners who have taken
// them back. Past it, no more of their memory is registered.
const maxSpoiledBytes = 1 << 30

// region is one global registration.
type region struct {
	start, end uintptr
	// borrowed is true if the memory is not the arena's.
	borrowed bool
	// scatters is true if a message may be scattered into it.
	scatters bool
	uses     atomic.Int64
	// shunned is true once its messages have to be copied.
	shunned atomic.Bool
}

func newRegion(data []byte) *region {
	return &region{start: startOf(data), end: startOf(data) + uintptr(len(data))}
}

func (r *region) holds(start uintptr, size int) bool {
	return r != nil && r.start <= start && start+uintptr(size) <= r.end
}

// giveBack ends a use that the vendor is known to have ended. r may be nil.
func (r *region) giveBack() {
	if r != nil {
		r.uses.Add(-1)
	}
}

// regions is podlink's copy of the vendor's table.
type regions struct {
	mu           sync.RWMutex
	sorted       []*region // none overlap
	spoiledBytes uintptr
}

// firstPast returns the place of the first region that ends after an address. It needs the lock.
func (t *regions) firstPast(address uintptr) int {
	i, _ := slices.BinarySearchFunc(t.sorted, address+1, func(r *region, end uintptr) int { return cmp.Compare(r.end, end) })
	return i
}

// find needs the lock.
func (t *regions) find(start uintptr, size int) *region {
	if i := t.firstPast(start); i < len(t.sorted) && t.sorted[i].holds(start, size) && !t.sorted[i].shunned.Load() {
		return t.sorted[i]
	}
	return nil
}

// add reports whether the region may be registered.
func (t *regions) add(r *region) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	i := t.firstPast(r.start)
	if (i < len(t.sorted) && t.sorted[i].start < r.end) || (r.borrowed && t.spoiledBytes >= maxSpoiledBytes) {
		return false
	}
	t.sorted = slices.Insert(t.sorted, i, r)
	return true
}

// remove reports whether the vendor has let go of a region that was unregistered. If
// not, the region stays in the way of any other at its address.
func (t *regions) remove(r *region) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r.uses.Load() > 0 {
		r.shunned.Store(true)
		t.spoiledBytes += r.end - r.start
		return false
	}
	i := t.firstPast(r.start)
	t.sorted = slices.Delete(t.sorted, i, i+1)
	return true
}

// use counts a use of the region that holds a buffer. It returns nil if there is none.
func (t *regions) use(start uintptr, size int) *region {
	t.mu.RLock()
	defer t.mu.RUnlock()
	r := t.find(start, size)
	if r != nil {
		r.uses.Add(1)
	}
	return r
}

// useForScatter reports whether a message may be scattered into the pieces. Their
// regions are then in use for good.
func (t *regions) useForScatter(starts []uintptr, sizes []int32) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var room [MaxPieces]*region
	found := room[:0]
	for i, start := range starts {
		if len(found) > 0 && found[len(found)-1].holds(start, int(sizes[i])) {
			continue
		}
		r := t.find(start, int(sizes[i]))
		if r == nil || !r.scatters {
			return false
		}
		found = append(found, r)
	}
	for _, r := range found {
		r.uses.Add(1)
	}
	return true
}

// Register lets messages move straight from and into memory outside the Go heap, unless
// they are scattered. The memory must stay mapped until unregister has been called,
// which may be repeated. Memory at the address of a registration that the vendor has
// kept is left out, and its messages are copied.
func (f *Fabric) Register(data []byte) (unregister func() error, err error) {
	lib, err := f.library()
	if err != nil {
		return nil, err
	}
	r := newRegion(data)
	r.borrowed = true
	if len(data) == 0 || !lib.regions.add(r) {
		return func() error { return nil }, nil
	}
	if err := f.callAlone(lib, fnRegister, r.start, r.end-r.start); err != nil {
		lib.regions.remove(r)
		return nil, err
	}
	return sync.OnceValue(func() error {
		err := f.callAlone(lib, fnUnregister, r.start)
		if err != nil {
			r.uses.Add(1)
		}
		if !lib.regions.remove(r) {
			f.config.Log.Warn("HCCL may keep memory registered that was given back, so messages at its address will be copied", "bytes", len(data))
		}
		return err
	}), nil
}
