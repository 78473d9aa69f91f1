// Package kvcache keeps paged KV caches and moves their blocks between nodes.
//
// Only the process that owns a block ever writes to it: a push asks the peer to
// pull. So a fence is a local gate, and holds whatever the peer is doing.
//
// A peer reads under a grant: of a whole cache, of a hold's blocks or of a push's.
// On one host it copies from the owner's memory by itself, and checks on a shared
// board, before and after each step, that the grant still stands. Elsewhere it
// asks for the bytes, and the owner sends them from inside the grant's gate.
package kvcache

import (
	"maps"
	"slices"
	"sync"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// Limits for one node.
const (
	MaxCaches    = 1 << 14
	MaxTransfers = 1 << 17
	// MaxEvents bounds unread events and holds together, since a hold ends in one.
	MaxEvents = 1 << 16
	// MaxTextBytes bounds a name, a key or a tag.
	MaxTextBytes = 1024
)

const (
	findMethod    = "kv.find"
	openMethod    = "kv.open"
	closedMethod  = "kv.closed"
	readMethod    = "kv.read"
	pushMethod    = "kv.push"
	notifyMethod  = "kv.notify"
	claimMethod   = "kv.claim"
	settleMethod  = "kv.settle"
	declineMethod = "kv.decline"
)

var errServiceClosed = status.Errorf(status.FailedPrecondition, "the node is closed")

// Access says who may write to a cache.
type Access uint8

// The kinds of access.
const (
	ReadWrite Access = iota
	// ReadOnly refuses pushes from peers.
	ReadOnly
	// Immutable also refuses pulls into the cache, for memory that cannot be written.
	Immutable
)

// Service is a node's caches, holds and transfers. Its methods may be called from
// any goroutine.
type Service struct {
	hub    *rpc.Hub
	meters meters
	events *Queue[Event]
	tasks  sync.WaitGroup
	pulls  heldPulls

	mu        sync.Mutex
	closed    bool
	board     board
	entries   map[*entry]struct{}
	names     map[string]*entry
	grants    map[uint64]*grant
	holds     map[string]*hold
	ended     endedHolds
	partners  map[*rpc.Session]*partner
	transfers int
}

// entry is a cache in a service.
type entry struct {
	service *Service
	cache   *Cache
	name    string
	access  Access
	// grant's id is the cache's identity.
	grant *grant
	// transfers is nil once the cache is closed. The service's lock guards it.
	transfers map[*Transfer]struct{}
}

// NewService registers the package's methods with a hub.
func NewService(hub *rpc.Hub) *Service {
	s := &Service{
		hub: hub, meters: newMeters(hub.Metrics()), events: NewQueue[Event](),
		entries: map[*entry]struct{}{}, names: map[string]*entry{}, grants: map[uint64]*grant{},
		holds: map[string]*hold{}, partners: map[*rpc.Session]*partner{},
		pulls: heldPulls{byHold: map[holdName]map[*Transfer]struct{}{}},
	}
	hub.Handle(findMethod, rpc.Handler{Serve: answering(s.serveFind), Repeatable: true})
	hub.Handle(openMethod, rpc.Handler{Serve: answering(s.serveOpen), Repeatable: true})
	hub.Handle(closedMethod, rpc.Handler{Serve: answering(s.serveClosed), Repeatable: true})
	hub.Handle(readMethod, rpc.Handler{Serve: answering(s.serveRead), Repeatable: true})
	hub.Handle(claimMethod, rpc.Handler{Serve: answering(s.serveClaim), Repeatable: true})
	hub.Handle(settleMethod, rpc.Handler{Serve: answering(s.serveSettle)})
	hub.Handle(declineMethod, rpc.Handler{Serve: answering(s.serveDecline)})
	hub.Handle(notifyMethod, rpc.Handler{Serve: answering(s.serveNotify)})
	hub.Handle(pushMethod, rpc.Handler{Serve: rpc.Blocking(s.servePush)})
	return s
}

// answering serves a method that answers at once, from the request's body alone.
func answering(serve func(from *rpc.Session, body []byte) (rpc.Message, error)) func(*rpc.Incoming) {
	return func(request *rpc.Incoming) {
		request.Release()
		if reply, err := serve(request.Session, request.Body); err != nil {
			request.Fail(err)
		} else {
			request.Reply(reply)
		}
	}
}

func checkText(what, text string) error {
	if len(text) > MaxTextBytes {
		return status.Errorf(status.InvalidArgument, "the %s has %d bytes, but the limit is %d", what, len(text), MaxTextBytes)
	}
	return nil
}

// Add lets a cache take part in transfers, and serves it to peers under a name.
// With no name, peers reach only the blocks that are pushed or held. The cache is
// closed with the service, if not before.
func (s *Service) Add(name string, cache *Cache, access Access) error {
	if err := checkText("name", name); err != nil {
		return err
	}
	if !cache.gate.Enter() {
		return errCacheClosed
	}
	defer cache.gate.Leave()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return errServiceClosed
	case s.names[name] != nil:
		return status.Errorf(status.AlreadyExists, "this node has a cache of that name; close it first")
	case len(s.entries) >= MaxCaches:
		return status.Errorf(status.ResourceExhausted, "this node has %d caches, which is the limit", MaxCaches)
	}
	e := &entry{service: s, cache: cache, name: name, access: access, transfers: map[*Transfer]struct{}{}}
	e.grant = &grant{entry: e}
	if err := s.issue(e.grant); err != nil {
		return err
	}
	if !cache.entry.CompareAndSwap(nil, e) {
		s.revoke(e.grant)
		return status.Errorf(status.FailedPrecondition, "the cache belongs to a node already")
	}
	s.entries[e] = struct{}{}
	if name != "" {
		s.names[name] = e
	}
	return nil
}

func (s *Service) entryOf(cache *Cache) (*entry, error) {
	if e := cache.entry.Load(); e != nil && e.service == s {
		return e, nil
	}
	return nil, status.Errorf(status.InvalidArgument, "the local cache belongs to another node")
}

// remove ends all that uses a cache whose gate has closed.
func (s *Service) remove(e *entry) {
	var readers []*rpc.Session
	s.mu.Lock()
	delete(s.entries, e)
	delete(s.names, e.name)
	transfers := e.transfers
	e.transfers = nil
	for _, h := range s.holds {
		if h.entry == e {
			s.release(h, Withdrawn, "")
		}
	}
	for _, g := range s.grants {
		if g.entry == e {
			s.revoke(g)
		}
	}
	for session, p := range s.partners {
		if p.opened[e] {
			delete(p.opened, e)
			readers = append(readers, session)
		}
	}
	s.mu.Unlock()

	for _, session := range readers {
		announceClosed(session, e)
	}
	for t := range transfers {
		t.abort(errCacheClosed)
	}
	for t := range transfers {
		<-t.done
	}
}

// spawn runs work on a goroutine that Close waits for. fail gets a panic, or the
// news that the service is closed.
func (s *Service) spawn(work func(), fail func(error)) {
	s.mu.Lock()
	closed := s.closed
	if !closed {
		s.tasks.Go(func() {
			defer status.Recover(fail)
			work()
		})
	}
	s.mu.Unlock()
	if closed {
		fail(errServiceClosed)
	}
}

// Close closes every cache, while the links are still up. Events that were not
// yet taken can still be.
func (s *Service) Close() {
	s.mu.Lock()
	s.closed = true
	entries := slices.Collect(maps.Keys(s.entries))
	s.mu.Unlock()
	// Side by side, because each may wait for a peer's word on a push.
	var closing sync.WaitGroup
	for _, e := range entries {
		closing.Go(func() {
			defer status.Recover(func(err error) { s.hub.Log().Error("could not close a cache", "error", err) })
			e.cache.Close()
		})
	}
	closing.Wait()
	s.tasks.Wait()

	s.mu.Lock()
	partners := slices.Collect(maps.Values(s.partners))
	s.board.close()
	s.mu.Unlock()
	for _, p := range partners {
		s.part(p)
	}
	s.events.Close(errServiceClosed)
}
