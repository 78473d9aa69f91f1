package master

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"podlink/engine/internal/timers"
	"podlink/engine/metrics"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

const (
	// MaxRunningRequests is the most requests of peers that a node runs at once,
	// since each may take a thread. Others wait their turn.
	MaxRunningRequests = 1024
	// ClosePatience is how long closing waits for host code that it has cancelled.
	ClosePatience = timers.MasterClose
)

var errNodeClosed = status.Errorf(status.Unavailable, "the node is closing")

// Service is a node's part in this package: it serves a master and functions to
// peers, and reaches theirs.
type Service struct {
	hub    *rpc.Hub
	ctx    context.Context // ends with Close
	cancel context.CancelCauseFunc
	// Requests that end work have their own slots, or they could queue behind that very work.
	workSlots, tearDownSlots *semaphore.Weighted
	orphans                  *metrics.Counter

	mu        sync.Mutex
	served    *Client
	target    string // what served is registered as
	functions map[string]*exposure
	owned     map[ownedGraphSession]func() bool // stops the watch on the session's creator
	running   int
	idle      chan struct{} // closed when nothing runs after Close
}

// NewService registers the package's methods with a hub.
func NewService(hub *rpc.Hub) *Service {
	s := &Service{
		hub: hub, workSlots: semaphore.NewWeighted(MaxRunningRequests), tearDownSlots: semaphore.NewWeighted(MaxRunningRequests),
		orphans:   hub.Metrics().Counter("master_sessions_orphaned_total"),
		functions: map[string]*exposure{}, owned: map[ownedGraphSession]func() bool{},
		idle: make(chan struct{}),
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.handleAll()
	return s
}

// Serve offers a master to peers in place of any earlier one, or none for nil.
// While it is served, it is registered under the node's address.
func (s *Service) Serve(m Master, defaultLimit time.Duration) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := ended(s.ctx); err != nil {
		return status.Annotate(err, "serve master")
	}
	s.stopServing()
	if m != nil {
		s.served, s.target = NewClient(m, defaultLimit), s.hub.Address()
		if s.target != "" && Register(s.target, m, defaultLimit) != nil {
			s.target = "" // the host's own registration stands
		}
	}
	return nil
}

// stopServing needs the lock.
func (s *Service) stopServing() {
	if s.target != "" {
		unregisterIf(func(target string, c *Client) bool { return target == s.target && c.master == s.served.master })
	}
	s.served, s.target = nil, ""
}

// Connect returns a client of the master that this process has registered as
// target. Failing that, target is the address of a node that serves one, perhaps
// after "grpc://", and Connect tries until ctx ends. Close the client.
func (s *Service) Connect(ctx context.Context, target string) (*Client, error) {
	if local := Lookup(target); local != nil {
		return local, nil
	}
	session, err := s.hub.Connect(ctx, strings.TrimPrefix(target, "grpc://"))
	if err != nil {
		return nil, status.Annotate(err, "connect to master %.300q, which this process has not registered", target)
	}
	r := &remote{peer: session.Peer()}
	return &Client{master: r, remote: r}, nil
}

// enter counts work that Close waits for.
func (s *Service) enter() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := ended(s.ctx); err != nil {
		return err
	}
	s.running++
	return nil
}

func (s *Service) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running--; s.running == 0 && s.ctx.Err() != nil {
		close(s.idle)
	}
}

// Close cancels the requests of peers and closes their sessions. It waits for
// that up to ClosePatience. The served master lives on.
func (s *Service) Close() {
	if s.enter() != nil {
		return
	}
	s.mu.Lock()
	s.cancel(errNodeClosed)
	s.stopServing()
	clear(s.functions)
	owned := slices.Collect(maps.Keys(s.owned))
	s.mu.Unlock()
	go func() {
		defer s.leave()
		for _, orphan := range owned {
			s.closeOrphan(orphan)
		}
	}()
	select {
	case <-s.idle:
	case <-time.After(ClosePatience):
		s.hub.Log().Warn("a step or function ignores its cancellation, and is left running")
	}
}

// Stats describes a service at one moment.
type Stats struct {
	Serving bool `json:"serving"`
	// Functions names the exposed functions.
	Functions       []string `json:"functions"`
	RunningRequests int      `json:"running_requests"`
	// PeerSessions counts the open sessions that peers created.
	PeerSessions int `json:"peer_sessions"`
	// ManagerStats is there if a Manager is served, and includes its local calls.
	*ManagerStats
}

// Stats returns the current figures.
func (s *Service) Stats() Stats {
	s.mu.Lock()
	stats := Stats{
		Serving: s.served != nil, Functions: slices.AppendSeq([]string{}, maps.Keys(s.functions)),
		RunningRequests: s.running, PeerSessions: len(s.owned),
	}
	manager := s.served.manager()
	s.mu.Unlock()
	slices.Sort(stats.Functions)
	if manager != nil {
		stats.ManagerStats = new(manager.Stats())
	}
	return stats
}

// manager returns nil unless c calls a Manager in this process.
func (c *Client) manager() *Manager {
	if c == nil {
		return nil
	}
	manager, _ := c.master.(*Manager)
	return manager
}
