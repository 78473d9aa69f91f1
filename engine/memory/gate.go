package memory

import "sync"

// Gate fences off memory that its owner may take back. Whoever touches the
// memory does so between Enter and Leave, and never waits for a peer in
// between. Once Close has returned, nobody touches it again.
//
// A device's copy stays inside until it has finished, so Close may take as long.
// Never call it under a lock that other memory depends on.
//
// The zero Gate is open. A nil *Gate is one that never closes.
type Gate struct {
	// Parent, if set before first use, must be open too for Enter to succeed.
	Parent *Gate

	mu     sync.RWMutex
	closed bool
}

// Enter reports whether the memory may be used. If so, Leave must follow.
func (g *Gate) Enter() bool {
	if g == nil {
		return true
	}
	// Only Close takes the write lock, so failing to get the read lock means closed.
	if !g.mu.TryRLock() {
		return false
	}
	if g.closed || !g.Parent.Enter() {
		g.mu.RUnlock()
		return false
	}
	return true
}

// Leave ends the use that Enter began. Any goroutine may call it.
func (g *Gate) Leave() {
	if g != nil {
		g.Parent.Leave()
		g.mu.RUnlock()
	}
}

// Close waits for those inside to leave and keeps everyone out from then on.
// It may be repeated, but not called from inside the gate.
func (g *Gate) Close() {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
}

// TryClose is Close if that would not have to wait, and else does nothing and returns false.
func (g *Gate) TryClose() bool {
	if !g.mu.TryLock() {
		return false
	}
	g.closed = true
	g.mu.Unlock()
	return true
}
