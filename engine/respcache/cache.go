// Package respcache makes retries safe: the first request with an id does the
// work, and every duplicate gets the same answer.
//
// An id is absent, active (being computed) or finished. Every queued callback
// runs exactly once, on the goroutine of the call that triggers it and with no
// lock held, so it may use the cache.
package respcache

import (
	"sync"
	"time"

	"podlink/engine/status"
)

// Response is a counted value. The zero value of the type stands for no
// response, and its methods must be safe to call.
type Response interface {
	Retain()
	Release()
	Bytes() int
}

// Limits bound the finished entries; the oldest go first. Zero means no limit.
// An active entry is never evicted.
type Limits struct {
	// MaxBytes bounds the sum of the responses' Bytes.
	MaxBytes int64
	// MaxAge bounds the time since an entry finished.
	MaxAge time.Duration
}

// Token names one computation of a request. The zero Token names none.
type Token struct {
	RequestID int64
	Serial    uint64
}

// Context stands in for a closure where allocating one would cost too much. It
// has room for a C function and its argument, and the cache does not read it.
type Context struct{ Function, Data uintptr }

// Stats describes a cache at one moment.
type Stats struct {
	Entries int `json:"entries"`
	// Bytes is the size of the finished responses.
	Bytes int64 `json:"bytes"`
	// Hits counts duplicates, of active and finished requests alike.
	Hits int64 `json:"hits"`
	// Evictions counts the entries that a limit removed.
	Evictions int64 `json:"evictions"`
}

// Cache is safe for concurrent use.
type Cache[R Response] struct {
	limits Limits

	mu sync.Mutex
	entries[R]
	serial          uint64
	hits, evictions int64
	expiry          *time.Timer // not nil while it is pending
	closed          bool
}

// New returns an empty cache.
func New[R Response](limits Limits) *Cache[R] {
	return &Cache[R]{limits: limits, entries: newEntries[R]()}
}

// Queue arranges for done to get the response to a request, which it borrows
// until it returns. Unless the request is a duplicate, the caller must compute
// the response and pass it to Finish with the token. A closed cache answers
// ABORTED and reports a duplicate.
func (c *Cache[R]) Queue(requestID, stepID int64, done func(response R, err error)) (token Token, duplicate bool) {
	return c.queue(requestID, stepID, waiter[R]{done: done})
}

// QueueCallback is Queue without a closure.
func (c *Cache[R]) QueueCallback(requestID, stepID int64, done func(Context, R, error), context Context) (token Token, duplicate bool) {
	return c.queue(requestID, stepID, waiter[R]{callback: done, context: context})
}

func (c *Cache[R]) queue(requestID, stepID int64, w waiter[R]) (token Token, duplicate bool) {
	c.mu.Lock()
	position, e := c.byRequest.find(requestID)
	switch {
	case c.closed:
		c.mu.Unlock()
		w.abort(requestID, "the response cache is closed")
	case e == nil:
		c.serial++
		token = Token{requestID, c.serial}
		c.add(position, token, stepID).waiters.first = w
		c.mu.Unlock()
		return token, false
	case !e.finished:
		c.hits++
		e.waiters.later = append(e.waiters.later, w)
		c.mu.Unlock()
	default:
		c.hits++
		response, err := e.response, e.err
		response.Retain()
		c.mu.Unlock()
		defer response.Release()
		w.answer(response, err)
	}
	return Token{}, true
}

// Finish stores the outcome of a computation and answers its callbacks in order
// of arrival. It borrows response. It does nothing if the entry has finished
// already or has been removed, even if the id was queued again since.
func (c *Cache[R]) Finish(token Token, response R, err error) {
	if token.Serial != 0 {
		c.finish(token, response, err)
	}
}

// FinishID is Finish for whichever computation of the request is active.
func (c *Cache[R]) FinishID(requestID int64, response R, err error) {
	c.finish(Token{RequestID: requestID}, response, err)
}

func (c *Cache[R]) finish(token Token, response R, err error) {
	bytes := int64(response.Bytes())
	c.mu.Lock()
	e := c.active(token)
	if e == nil {
		c.mu.Unlock()
		return
	}
	waiters := e.waiters
	response.Retain()
	c.markFinished(e, &response, err, bytes)
	c.unlockWithinLimits(e)
	waiters.first.answer(response, err)
	for i := range waiters.later {
		waiters.later[i].answer(response, err)
	}
}

// HandOver is a quicker Finish for a request that QueueCallback queued and that
// has no duplicate. It takes over the reference to *response, which has that many
// bytes, and returns the callback's context for the caller to answer. For any
// other request it does nothing. A token with no serial matches any computation.
func (c *Cache[R]) HandOver(token Token, response *R, bytes int, err error) (context Context, ok bool) {
	c.mu.Lock()
	e := c.active(token)
	if e == nil || e.waiters.first.callback == nil || len(e.waiters.later) > 0 {
		c.mu.Unlock()
		return context, false
	}
	context = e.waiters.first.context
	c.markFinished(e, response, err, int64(bytes))
	c.unlockWithinLimits(e)
	return context, true
}

func (c *Cache[R]) active(token Token) *entry[R] {
	_, e := c.byRequest.find(token.RequestID)
	if e == nil || e.finished || token.Serial != 0 && token != e.token {
		return nil
	}
	return e
}

func (c *Cache[R]) unlockWithinLimits(newest *entry[R]) {
	if c.limits == (Limits{}) {
		c.mu.Unlock()
		return
	}
	evicted := c.applyLimits(newest)
	c.mu.Unlock()
	disposeAll(evicted, "")
}

// applyLimits makes room for the entry that has just finished.
func (c *Cache[R]) applyLimits(newest *entry[R]) (evicted []removed[R]) {
	if c.limits.MaxAge > 0 {
		newest.finishedAt = time.Now()
		if c.expiry == nil {
			c.expiry = time.AfterFunc(c.limits.MaxAge, c.expire)
		}
	}
	for c.limits.MaxBytes > 0 && c.bytes > c.limits.MaxBytes {
		victim := c.oldest
		if newest.bytes > c.limits.MaxBytes {
			victim = newest // it can never fit, so the others may stay
		}
		evicted = append(evicted, c.remove(victim))
		c.evictions++
	}
	return evicted
}

func (c *Cache[R]) expire() {
	defer status.Recover(func(error) { c.Close() })
	var evicted []removed[R]
	c.mu.Lock()
	c.expiry = nil
	for c.oldest != nil {
		if left := c.limits.MaxAge - time.Since(c.oldest.finishedAt); left > 0 {
			c.expiry = time.AfterFunc(left, c.expire)
			break
		}
		evicted = append(evicted, c.remove(c.oldest))
		c.evictions++
	}
	c.mu.Unlock()
	disposeAll(evicted, "")
}

// Erase removes a request. The callbacks of an active one get ABORTED.
func (c *Cache[R]) Erase(requestID int64) {
	c.mu.Lock()
	position, e := c.byRequest.find(requestID)
	if e == nil {
		c.mu.Unlock()
		return
	}
	var gone removed[R]
	c.removeAt(position, e, &gone)
	c.mu.Unlock()
	gone.dispose("it was erased before it finished")
}

// CleanStep erases the requests that were first queued with the step.
func (c *Cache[R]) CleanStep(stepID int64) {
	c.mu.Lock()
	gone := c.removeStep(stepID, nil)
	c.mu.Unlock()
	disposeAll(gone, "its step was cleaned before it finished")
}

// Close erases every request and refuses new ones. It may be repeated.
func (c *Cache[R]) Close() {
	c.mu.Lock()
	c.closed = true
	if c.expiry != nil {
		c.expiry.Stop()
	}
	var gone []removed[R]
	for _, stepID := range c.stepIDs() {
		gone = c.removeStep(stepID, gone)
	}
	c.mu.Unlock()
	disposeAll(gone, "the response cache was closed before it finished")
}

// Contains reports whether the request is active or finished.
func (c *Cache[R]) Contains(requestID int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, e := c.byRequest.find(requestID)
	return e != nil
}

// Size returns the number of entries, active or finished.
func (c *Cache[R]) Size() int { return c.Stats().Entries }

// Stats returns the current figures.
func (c *Cache[R]) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Stats{Entries: c.byRequest.count, Bytes: c.bytes, Hits: c.hits, Evictions: c.evictions}
}
