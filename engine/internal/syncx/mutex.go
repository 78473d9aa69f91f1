// Package syncx has what the engine needs beyond sync and context: a mutex that
// puts work off until it is unlocked, a condition whose wait can be cancelled, and
// a context that ends with either of two others.
package syncx

import "sync"

// ReleasingMutex is a mutex that releases values only after it is unlocked, because
// a Release may run the host's code. The zero value is unlocked.
type ReleasingMutex[T interface{ Release() }] struct {
	mu      sync.Mutex
	pending []T
}

// Lock locks the mutex.
func (m *ReleasingMutex[T]) Lock() { m.mu.Lock() }

// ReleaseLater has the next Unlock release value. The mutex must be locked.
func (m *ReleasingMutex[T]) ReleaseLater(value T) { m.pending = append(m.pending, value) }

// Unlock unlocks the mutex, and then releases the pending values in order.
func (m *ReleasingMutex[T]) Unlock() {
	if len(m.pending) == 0 {
		m.mu.Unlock()
		return
	}
	m.unlockAndRelease()
}

func (m *ReleasingMutex[T]) unlockAndRelease() {
	// A short list is copied to the stack, so that its array can be used again.
	var few [4]T
	pending := few[:copy(few[:], m.pending)]
	if len(pending) < len(m.pending) {
		pending, m.pending = m.pending, nil
	} else {
		clear(m.pending)
		m.pending = m.pending[:0]
	}
	m.mu.Unlock()
	for _, value := range pending {
		value.Release()
	}
}

// Mutex is a mutex that puts off any work which must not run while it is locked,
// such as a call that may complete at once. The zero value is unlocked.
type Mutex struct{ ReleasingMutex[deferred] }

type deferred func()

func (work deferred) Release() { work() }

// Later has the next Unlock run work. The mutex must be locked.
func (m *Mutex) Later(work func()) { m.ReleaseLater(work) }
