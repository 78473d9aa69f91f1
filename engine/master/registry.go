package master

import (
	"maps"
	"sync"
	"time"

	"podlink/engine/status"
)

// registry holds the masters of this process, by target.
var registry = struct {
	sync.Mutex
	clients map[string]*Client
}{clients: map[string]*Client{}}

// Register makes Lookup find a master, which must be comparable. The first
// registration of a target stands, and a later one gives ALREADY_EXISTS.
func Register(target string, m Master, defaultLimit time.Duration) error {
	registry.Lock()
	defer registry.Unlock()
	if registry.clients[target] != nil {
		return status.Errorf(status.AlreadyExists, "register master: target %q has one; unregister that first", target)
	}
	registry.clients[target] = NewClient(m, defaultLimit)
	return nil
}

// Lookup returns a client of the master with exactly that target, or nil.
func Lookup(target string) *Client {
	registry.Lock()
	defer registry.Unlock()
	return registry.clients[target]
}

// Unregister frees a target and reports whether it was in use. Clients that were
// looked up go on working.
func Unregister(target string) bool {
	return unregisterIf(func(other string, _ *Client) bool { return other == target })
}

// UnregisterAll frees the targets of a master that is shutting down.
func UnregisterAll(m Master) {
	unregisterIf(func(_ string, c *Client) bool { return c.master == m })
}

func unregisterIf(matches func(string, *Client) bool) bool {
	registry.Lock()
	defer registry.Unlock()
	before := len(registry.clients)
	maps.DeleteFunc(registry.clients, matches)
	return len(registry.clients) < before
}
