package pod

import (
	"container/list"
	"sync/atomic"

	"podlink/engine/internal/syncx"
	"podlink/engine/metrics"
	"podlink/engine/status"
)

// Cache keeps compiled programs within a budget. It is a Resource, and its
// methods may be called from any goroutine.
//
// Eviction has two stages. The least recently used entries are marked until the
// others fit the budget, and a marked entry goes with its last reference. Until
// then it can be looked up, and asking for its key revives it.
type Cache struct {
	counted
	budget   int64
	meters   cacheMeters
	disabled atomic.Bool

	mu          syncx.ReleasingMutex[removedCore]
	byName      map[string]*entry
	byAlias     map[alias]*entry
	byUID       map[int64]*entry // lacks the entries that are being compiled
	unmarked    list.List        // the most recently used comes first
	bytes       int64            // of the unmarked entries
	markedBytes int64
	waiting     int
}

// entry is guarded by its cache's lock. Its uid and cores never change once set.
type entry struct {
	identity
	name    string
	waiters []*waiter // while it is being compiled

	uid     int64
	cores   []Core // nil while it is being compiled
	bytes   int64
	refs    int           // counts references of every kind
	manual  int           // counts those among them that Cache.Release drops
	recency *list.Element // nil while it is marked
}

type cacheMeters struct {
	hits, compilations, failures, takeovers, evictions *metrics.Counter
	compileTime                                        *metrics.Histogram
}

// NewCache returns a cache with a budget in bytes. registry may be nil.
func NewCache(budget int64, registry *metrics.Registry) (*Cache, error) {
	if err := checkBudget(budget); err != nil {
		return nil, status.Annotate(err, "create a compilation cache")
	}
	if registry == nil {
		registry = new(metrics.Registry)
	}
	c := &Cache{
		budget: budget, byName: map[string]*entry{}, byAlias: map[alias]*entry{}, byUID: map[int64]*entry{},
		meters: cacheMeters{
			hits:         registry.Counter("pod_cache_hits_total"),
			compilations: registry.Counter("pod_compilations_total"),
			failures:     registry.Counter("pod_compilations_failed_total"),
			takeovers:    registry.Counter("pod_takeovers_total"),
			evictions:    registry.Counter("pod_evictions_total"),
			compileTime:  registry.Histogram("pod_compile_seconds"),
		},
	}
	c.destroy = c.clear
	return c, nil
}

func checkBudget(budget int64) error {
	if budget < 0 {
		return status.Errorf(status.InvalidArgument, "the budget is %d bytes, but must be 0 or more", budget)
	}
	return nil
}

var errCacheClosed = status.Errorf(status.FailedPrecondition, "the compilation cache is closed")

// releaseLater unloads programs once the lock is free.
func (c *Cache) releaseLater(cores []Core) {
	for _, core := range cores {
		c.mu.ReleaseLater(removedCore(core))
	}
}

// clear ends the cache. Entries that a Ref pins go when it does.
func (c *Cache) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range c.byUID {
		e.refs, e.manual = e.refs-e.manual, 0
		c.mark(e)
	}
}

// SetCompilationDisabled makes a miss fail with NOT_FOUND, or compile again.
func (c *Cache) SetCompilationDisabled(disabled bool) { c.disabled.Store(disabled) }

// use makes an entry the most recently used, revives it if it is marked, and
// returns a reference to it.
func (c *Cache) use(e *entry) *Ref {
	if e.recency != nil {
		c.unmarked.MoveToFront(e.recency)
	} else {
		e.recency = c.unmarked.PushFront(e)
		c.bytes, c.markedBytes = c.bytes+e.bytes, c.markedBytes-e.bytes
	}
	for c.bytes > c.budget && c.unmarked.Len() > 1 {
		c.mark(c.unmarked.Back().Value.(*entry))
	}
	return c.pin(e, 0)
}

func (c *Cache) mark(e *entry) {
	if e.recency != nil {
		c.unmarked.Remove(e.recency)
		e.recency = nil
		c.bytes, c.markedBytes = c.bytes-e.bytes, c.markedBytes+e.bytes
	}
	c.removeIfUnused(e)
}

func (c *Cache) removeIfUnused(e *entry) {
	if e.refs > 0 || e.recency != nil {
		return
	}
	c.forgetKey(e)
	delete(c.byUID, e.uid)
	c.markedBytes -= e.bytes
	c.releaseLater(e.cores)
	c.meters.evictions.Add(1)
}

func (c *Cache) forgetKey(e *entry) {
	delete(c.byName, e.name)
	if e.hasConstants {
		delete(c.byAlias, e.bySessionHandle())
		delete(c.byAlias, e.byFingerprint())
	}
}

// Release drops one of the references that Ref.KeepManually made.
func (c *Cache) Release(uid int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch e := c.byUID[uid]; {
	case e == nil:
		return status.Errorf(status.NotFound, "release entry %d: the compilation cache has no such uid", uid)
	case e.manual == 0:
		return status.Errorf(status.FailedPrecondition, "release entry %d: it has no manual reference left", uid)
	default:
		e.manual--
		e.refs--
		c.removeIfUnused(e)
		return nil
	}
}

// MarkEntryForEviction marks an entry now. It does nothing to one that is
// unknown or already marked.
func (c *Cache) MarkEntryForEviction(uid int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch e := c.byUID[uid]; {
	case e == nil:
	case e.manual > 0:
		return status.Errorf(status.Internal, "mark entry %d for eviction: it has %d manual references; release them first", uid, e.manual)
	default:
		c.mark(e)
	}
	return nil
}

// Lookup returns a reference to the main program behind a proto key. It does not
// count as use.
func (c *Cache) Lookup(protoKey string) (*Ref, error) {
	name, core, ok := splitProtoKey(protoKey)
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.byName[name]; ok && e != nil && core >= 0 && core < len(e.cores) {
		return c.pin(e, core), nil
	}
	return nil, status.Errorf(status.NotFound, "the compilation cache has no program with proto key %.200q", protoKey)
}

// LookupUID is Lookup by an entry's uid and the index of a core.
func (c *Cache) LookupUID(uid int64, core int) (*Ref, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch e := c.byUID[uid]; {
	case e == nil:
		return nil, status.Errorf(status.NotFound, "the compilation cache has no entry with uid %d", uid)
	case core < 0 || core >= len(e.cores):
		return nil, status.Errorf(status.NotFound, "entry %d has programs for %d cores, so none has index %d", uid, len(e.cores), core)
	default:
		return c.pin(e, core), nil
	}
}

// CacheStats describes a cache at one moment.
type CacheStats struct {
	BudgetBytes int64 `json:"budget_bytes"`
	// Entries and Bytes leave out what is marked.
	Entries       int   `json:"entries"`
	Bytes         int64 `json:"bytes"`
	MarkedEntries int   `json:"marked_entries"`
	MarkedBytes   int64 `json:"marked_bytes"`
	Compiling     int   `json:"compiling"`
	Waiting       int   `json:"waiting"`

	// Hits counts the callers that got an entry without compiling it.
	Hits         int64 `json:"hits"`
	Compilations int64 `json:"compilations"`
	Failures     int64 `json:"failures"`
	Takeovers    int64 `json:"takeovers"`
	Evictions    int64 `json:"evictions"`
}

// Stats returns the current figures.
func (c *Cache) Stats() CacheStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return CacheStats{
		BudgetBytes: c.budget, Entries: c.unmarked.Len(), Bytes: c.bytes,
		MarkedEntries: len(c.byUID) - c.unmarked.Len(), MarkedBytes: c.markedBytes,
		Compiling: len(c.byName) - len(c.byUID), Waiting: c.waiting,
		Hits: c.meters.hits.Value(), Compilations: c.meters.compilations.Value(), Failures: c.meters.failures.Value(),
		Takeovers: c.meters.takeovers.Value(), Evictions: c.meters.evictions.Value(),
	}
}
