package pod

import (
	"sync"

	"podlink/engine/status"
)

// Ref pins an entry, and points at one program of one of its cores. It may
// outlive its cache.
type Ref struct {
	cache *Cache
	entry *entry
	core  int

	// The cache's lock guards the rest.
	target   Target
	released bool
}

func (c *Cache) pin(e *entry, core int) *Ref {
	e.refs++
	return &Ref{cache: c, entry: e, core: core, target: Main}
}

// UID returns the entry's random, non-negative id.
func (r *Ref) UID() int64 { return r.entry.uid }

// Cores returns the entry's programs, which are valid until r is released.
func (r *Ref) Cores() []Core { return r.entry.cores }

// ProtoKey returns the key by which Lookup finds a core's programs.
func (r *Ref) ProtoKey(core int) string { return protoKey(r.entry.name, core) }

var errRefReleased = status.Errorf(status.FailedPrecondition, "the reference to the cache entry was released")

// Get returns the program, which the caller releases.
func (r *Ref) Get() (Program, error) {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	if r.released {
		return Program{}, errRefReleased
	}
	return r.entry.cores[r.core].program(r.target).Retain(), nil
}

// Clone returns another reference to the same core's main program.
func (r *Ref) Clone() (*Ref, error) {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	if r.released {
		return nil, errRefReleased
	}
	return r.cache.pin(r.entry, r.core), nil
}

// ToSubEntryRef points r at another program of the same core.
func (r *Ref) ToSubEntryRef(target Target) error {
	if err := target.check(); err != nil {
		return err
	}
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	r.target = target
	return nil
}

// Release drops the reference. It may be repeated.
func (r *Ref) Release() { r.end(func(e *entry) { e.refs-- }) }

// KeepManually turns r into a manual reference, which Cache.Release drops.
func (r *Ref) KeepManually() {
	if !r.cache.Ref() {
		r.Release() // the cache has ended, so nobody could call its Release
		return
	}
	defer r.cache.Unref()
	r.end(func(e *entry) { e.manual++ })
}

func (r *Ref) end(account func(*entry)) {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	if !r.released {
		r.released = true
		account(r.entry)
		r.cache.removeIfUnused(r.entry)
	}
}

// RefHolder collects the references of one step. It keeps its cache alive.
type RefHolder struct {
	mu    sync.Mutex
	cache *Cache // nil once closed
	refs  []*Ref
}

// MakePerStepRefHolder returns an empty holder.
func (c *Cache) MakePerStepRefHolder() (*RefHolder, error) {
	if !c.Ref() {
		return nil, errCacheClosed
	}
	return &RefHolder{cache: c}, nil
}

// Add takes a reference over. A holder that is closed drops it at once.
func (h *RefHolder) Add(r *Ref) {
	h.mu.Lock()
	open := h.cache != nil
	if open {
		h.refs = append(h.refs, r)
	}
	h.mu.Unlock()
	if !open {
		r.Release()
	}
}

// Close drops the references. It may be repeated.
func (h *RefHolder) Close() {
	h.mu.Lock()
	cache, refs := h.cache, h.refs
	h.cache, h.refs = nil, nil
	h.mu.Unlock()
	for _, r := range refs {
		r.Release()
	}
	if cache != nil {
		cache.Unref()
	}
}
