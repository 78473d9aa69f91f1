package hccl

import (
	"cmp"
	"slices"
	"sync"

	"podlink/engine/memory"
	"podlink/engine/status"
)

const (
	// Alignment is that of the memory that Allocate returns.
	Alignment = 512

	// An area for small blocks has a quarter of the size of all others together, within these.
	leastAreaBytes, mostAreaBytes = 256 << 10, 64 << 20
	// maxIdleBytes is how much is kept that could be unmapped, since registering is slow.
	maxIdleBytes = 128 << 20
)

// arena hands out registered memory, and reuses it. It unmaps none that the vendor still knows.
type arena struct {
	mu    sync.Mutex
	areas []*area
}

// area is one mapping, and one region.
type area struct {
	memory.Buffer
	region *region
	gaps   []gap // in order, and none adjacent
}

type gap struct{ offset, size int }

// idle reports whether the area could be unmapped.
func (a *area) idle() bool {
	return len(a.gaps) == 1 && a.gaps[0].size == a.Len() && a.region.uses.Load() == 0
}

// block is memory of the arena. The zero block is empty.
type block struct {
	data  []byte
	area  *area
	place gap
}

func (a *area) cut(i, size int) block {
	g := &a.gaps[i]
	b := block{a.Bytes()[g.offset:][:size:size], a, gap{g.offset, roundUp(size, Alignment)}}
	if g.offset, g.size = g.offset+b.place.size, g.size-b.place.size; g.size == 0 {
		a.gaps = slices.Delete(a.gaps, i, i+1)
	}
	return b
}

func (a *area) restore(g gap) {
	from, _ := slices.BinarySearchFunc(a.gaps, g, func(x, y gap) int { return cmp.Compare(x.offset, y.offset) })
	to := from
	if to < len(a.gaps) && a.gaps[to].offset == g.offset+g.size {
		g.size += a.gaps[to].size
		to++
	}
	if from > 0 && a.gaps[from-1].offset+a.gaps[from-1].size == g.offset {
		from--
		g = gap{a.gaps[from].offset, a.gaps[from].size + g.size}
	}
	a.gaps = slices.Replace(a.gaps, from, to, g)
}

// take cuts a block from the smallest gap that fits. If none does, it returns the size for a new area.
func (r *arena) take(size int) (b block, areaBytes int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var (
		best                  *area
		index, total, largest int
	)
	for _, a := range r.areas {
		total += a.Len()
		for i, g := range a.gaps {
			if largest = max(largest, g.size); g.size >= size && (best == nil || g.size < best.gaps[index].size) {
				best, index = a, i
			}
		}
	}
	if best != nil {
		return best.cut(index, size), 0
	}
	// Requests that grow little by little must not leave an area behind at each step.
	return block{}, roundUp(max(size, largest+largest/4, min(total/4, mostAreaBytes)), leastAreaBytes)
}

// takeIdle removes idle areas, until those that are left have at most keepBytes.
func (r *arena) takeIdle(keepBytes int) (idle []*area) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.areas = slices.DeleteFunc(r.areas, func(a *area) bool {
		switch {
		case !a.idle():
			return false
		case a.Len() <= keepBytes:
			keepBytes -= a.Len()
			return false
		}
		idle = append(idle, a)
		return true
	})
	return idle
}

// allocate returns at least one byte, with arbitrary contents.
func (f *Fabric) allocate(lib *library, size int) (block, error) {
	b, areaBytes := lib.arena.take(size)
	if areaBytes == 0 {
		return b, nil
	}
	a := &area{gaps: []gap{{0, areaBytes}}}
	var err error
	// The memory is shared, so that a fork does not move its pages from under the vendor.
	a.Buffer, err = memory.AllocCacheWhere(areaBytes, func(data []byte) bool {
		a.region = newRegion(data)
		return lib.regions.add(a.region)
	})
	if err != nil {
		return block{}, err
	}
	if err := f.callAlone(lib, fnRegister, a.region.start, uintptr(areaBytes)); err != nil {
		f.config.Log.Warn("could not register memory with HCCL; messages will be slower", "error", err)
	} else {
		a.region.scatters = true
	}
	lib.arena.mu.Lock()
	defer lib.arena.mu.Unlock()
	lib.arena.areas = append(lib.arena.areas, a)
	return a.cut(0, size), nil
}

func (f *Fabric) free(lib *library, b block) {
	if b.area == nil {
		return
	}
	lib.arena.mu.Lock()
	b.area.restore(b.place)
	idle := b.area.idle()
	lib.arena.mu.Unlock()
	if idle {
		f.trim(lib)
	}
}

// trim gives idle memory back to the system: all of it, once the fabric is closed.
func (f *Fabric) trim(lib *library) {
	keepBytes := maxIdleBytes
	if f.closed.Load() {
		keepBytes = 0
	}
	for _, a := range lib.arena.takeIdle(keepBytes) {
		if a.region.scatters && f.callAlone(lib, fnUnregister, a.region.start) != nil {
			a.region.uses.Add(1)
		}
		lib.regions.remove(a.region)
		a.Release()
	}
}

// Allocate returns zeros that messages move straight from and into, scattered or not.
// The memory may outlive the fabric.
func (f *Fabric) Allocate(size int) (memory.Buffer, error) {
	if size < 1 || size > memory.MaxBytes {
		return memory.Buffer{}, status.Errorf(status.ResourceExhausted, "allocate %d bytes: the size must be between 1 and %d", size, memory.MaxBytes)
	}
	lib, err := f.library()
	if err != nil {
		return memory.Buffer{}, err
	}
	b, err := f.allocate(lib, size)
	if err != nil {
		return memory.Buffer{}, err
	}
	memory.Clear(b.data)
	return memory.Wrap(b.data, func() { f.free(lib, b) }), nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
