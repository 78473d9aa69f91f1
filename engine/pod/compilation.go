package pod

import (
	"context"
	"slices"
	"time"

	"podlink/engine/internal/random"
	"podlink/engine/status"
)

// Compilation is the exclusive right to compile one key. It keeps its cache
// alive, and ends with the first of Complete, Fail and Abandon.
type Compilation struct {
	cache *Cache
	entry *entry
	start time.Time

	// The cache's lock guards the rest.
	ended bool
	cores []Core
}

// waiter is a caller of Begin. One of its outcomes is set before settled closes.
type waiter struct {
	settled     chan struct{}
	ref         *Ref
	compilation *Compilation
	err         error
}

// CompileIfKeyAbsent returns a reference to the key's entry. The first caller of
// a key runs compile, with no lock held, which adds the programs. The others
// share the outcome.
func (c *Cache) CompileIfKeyAbsent(ctx context.Context, key Key, compile func(*Compilation) error) (*Ref, error) {
	ref, compilation, err := c.Begin(ctx, key)
	if compilation == nil {
		return ref, err
	}
	defer compilation.Abandon()
	if err := compile(compilation); err != nil {
		compilation.Fail(err)
		return nil, err
	}
	return compilation.Complete()
}

// Begin returns either a reference to the key's entry or the right to compile it.
// While another caller is compiling it waits, and shares that caller's error.
func (c *Cache) Begin(ctx context.Context, key Key) (*Ref, *Compilation, error) {
	if !c.Ref() {
		return nil, nil, errCacheClosed
	}
	defer c.Unref()
	w := &waiter{settled: make(chan struct{})}
	e, err := c.enter(key, w)
	if err != nil {
		return nil, nil, status.Annotate(err, "compile %s", key)
	}
	select {
	case <-w.settled:
	case <-ctx.Done():
		if c.leave(e, w) {
			return nil, nil, status.Annotate(status.FromContext(ctx), "wait for the compilation of %s", key)
		}
	}
	return w.ref, w.compilation, w.err
}

// enter settles w, or queues it on the entry that it returns.
func (c *Cache) enter(key Key, w *waiter) (*entry, error) {
	if err := key.check(); err != nil {
		return nil, err
	}
	id := identity{prefix: key.Prefix, hasConstants: key.HasGuaranteedConst}
	if id.hasConstants {
		id.sessionHandle = key.SessionHandle
		if e := c.joinBySessionHandle(id, w); e != nil {
			return e, nil
		}
		var err error
		if id.fingerprint, err = key.Fingerprint(); err != nil {
			return nil, err
		}
		if err := checkKeyPart("fingerprint", id.fingerprint); err != nil {
			return nil, err
		}
	}
	name := id.name()

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range c.candidates(id, name) {
		if e != nil {
			c.join(e, w)
			return e, nil
		}
	}
	if c.disabled.Load() {
		return nil, status.Errorf(status.NotFound, "it is not in the cache, and compilation is disabled")
	}
	e := &entry{identity: id, name: name}
	c.byName[name] = e
	if id.hasConstants {
		c.byAlias[id.bySessionHandle()], c.byAlias[id.byFingerprint()] = e, e
	}
	c.startCompilation(e, w)
	return e, nil
}

// candidates returns the entries that could match. It includes the one for the key's
// session handle, which may have appeared while the fingerprint was computed.
func (c *Cache) candidates(id identity, name string) [2]*entry {
	if id.hasConstants {
		return [2]*entry{c.byAlias[id.bySessionHandle()], c.byAlias[id.byFingerprint()]}
	}
	return [2]*entry{c.byName[name]}
}

func (c *Cache) joinBySessionHandle(id identity, w *waiter) *entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.byAlias[id.bySessionHandle()]
	if e != nil {
		c.join(e, w)
	}
	return e
}

func (c *Cache) join(e *entry, w *waiter) {
	if e.cores == nil {
		e.waiters = append(e.waiters, w)
		c.waiting++
		return
	}
	c.meters.hits.Add(1)
	w.ref = c.use(e)
	close(w.settled)
}

// leave reports false if w was settled first.
func (c *Cache) leave(e *entry, w *waiter) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(e.waiters, w)
	if i >= 0 {
		e.waiters = slices.Delete(e.waiters, i, i+1)
		c.waiting--
	}
	return i >= 0
}

// takeWaiters removes the n that came first.
func (c *Cache) takeWaiters(e *entry, n int) []*waiter {
	taken := slices.Clone(e.waiters[:n])
	e.waiters = slices.Delete(e.waiters, 0, n)
	c.waiting -= n
	return taken
}

func (c *Cache) startCompilation(e *entry, w *waiter) {
	c.Ref() // cannot fail: w's call has a reference
	c.meters.compilations.Add(1)
	w.compilation = &Compilation{cache: c, entry: e, start: time.Now()}
	close(w.settled)
}

var errEnded = status.Errorf(status.Aborted, "the compilation has already ended, so this result is dropped")

// Add takes a program over, whatever the outcome. A main program starts the next
// core, and the others belong to the latest one. Nobody sees it before Complete.
func (k *Compilation) Add(target Target, p Program) error {
	k.cache.mu.Lock()
	defer k.cache.mu.Unlock()
	err := target.check()
	switch last := len(k.cores) - 1; {
	case err != nil:
	case k.ended:
		err = errEnded
	case target == Main:
		k.cores = append(k.cores, Core{Main: p})
	case last < 0 || !k.cores[last].program(target).IsEmpty():
		err = status.Errorf(status.InvalidArgument, "a core has at most one sharding and one unsharding program, which come after its main one")
	default:
		*k.cores[last].program(target) = p
	}
	if err != nil {
		k.cache.mu.ReleaseLater(removedCore{Main: p})
	}
	return status.Annotate(err, "add a program to %.200q", k.entry.name)
}

// end runs settle under the cache's lock, unless the compilation has ended.
// Programs that settle leaves in the compilation are dropped.
func (k *Compilation) end(settle func(c *Cache, e *entry)) {
	c := k.cache
	c.mu.Lock()
	if k.ended {
		c.mu.Unlock()
		return
	}
	defer c.Unref()
	defer c.mu.Unlock()
	k.ended = true
	settle(c, k.entry)
	c.releaseLater(k.cores)
	k.cores = nil
}

// Complete publishes the entry, whole, and returns a reference to it.
func (k *Compilation) Complete() (ref *Ref, err error) {
	err = errEnded
	k.end(func(c *Cache, e *entry) {
		if len(k.cores) == 0 {
			err = status.Errorf(status.InvalidArgument, "compile %.200q: the compiler gave no program", e.name)
			c.fail(e, err)
			return
		}
		c.meters.compileTime.Since(k.start)
		ref, err, k.cores = c.publish(e, k.cores), nil, nil
	})
	return ref, err
}

func (c *Cache) publish(e *entry, cores []Core) *Ref {
	e.uid, e.cores = random.Int64(), cores
	for c.byUID[e.uid] != nil {
		e.uid = random.Int64()
	}
	c.byUID[e.uid] = e
	for _, core := range cores {
		e.bytes += core.bytes()
	}
	c.markedBytes += e.bytes // until use, just below, revives it
	ref := c.use(e)
	// Each waiter gets its reference now, so that no eviction can come before it wakes.
	for _, w := range c.takeWaiters(e, len(e.waiters)) {
		c.join(e, w)
	}
	return ref
}

// Fail gives err, which is not nil, to every waiter. The next caller compiles again.
func (k *Compilation) Fail(err error) { k.end(func(c *Cache, e *entry) { c.fail(e, err) }) }

func (c *Cache) fail(e *entry, err error) {
	c.meters.failures.Add(1)
	c.forgetKey(e)
	for _, w := range c.takeWaiters(e, len(e.waiters)) {
		w.err = err
		close(w.settled)
	}
}

// Abandon passes the right to compile on to the caller that has waited longest.
func (k *Compilation) Abandon() {
	k.end(func(c *Cache, e *entry) {
		if len(e.waiters) == 0 {
			c.forgetKey(e)
			return
		}
		c.meters.takeovers.Add(1)
		c.startCompilation(e, c.takeWaiters(e, 1)[0])
	})
}
