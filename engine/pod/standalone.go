package pod

import (
	"cmp"
	"context"
	"sync"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// Network is how servers and clients that belong to no node reach other hosts.
type Network struct {
	// NewHub returns a hub that does not listen yet.
	NewHub func() (*rpc.Hub, error)
	// Address is where servers listen. If it is empty, the system picks a port
	// on loopback.
	Address string
}

// Standalone makes pod states, servers and clients that have links of their own.
// Its methods may be called from any goroutine.
type Standalone struct {
	mu      sync.Mutex
	network Network
	// reserved is bound, and waits for the next server to start.
	reserved *listener
}

type listener struct {
	service *Service
	address string
	port    int
}

func (l *listener) close() {
	if l != nil {
		l.service.hub.Close()
	}
}

// NewStandalone binds nothing yet.
func NewStandalone(network Network) *Standalone { return &Standalone{network: network} }

// Configure changes the network for what starts from now on, and gives back the
// port that GetServerAddressAndPort had reserved.
func (a *Standalone) Configure(network Network) error {
	trial, err := network.NewHub() // so that bad options are refused where they are given
	if err != nil {
		return status.Annotate(err, "configure the pod state")
	}
	trial.Close()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.reserved.close()
	a.network, a.reserved = network, nil
	return nil
}

// GetServerAddressAndPort binds the port on which the next server will serve, and
// returns it with the address that other hosts dial. Until a server takes the
// port, it gives the same answer.
func (a *Standalone) GetServerAddressAndPort() (address string, port int, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.reserve(); err != nil {
		return "", 0, err
	}
	return a.reserved.address, a.reserved.port, nil
}

func (a *Standalone) reserve() error {
	if a.reserved != nil {
		return nil
	}
	hub, err := a.network.NewHub()
	if err != nil {
		return err
	}
	l := &listener{service: NewService(hub)}
	if err := hub.Listen(cmp.Or(a.network.Address, "127.0.0.1:0")); err != nil {
		l.close()
		return status.Annotate(err, "serve the compilation cache")
	}
	l.address, l.port = dialable(hub.Address())
	a.reserved = l
	return nil
}

func (a *Standalone) takeListener() (*listener, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	err := a.reserve()
	l := a.reserved
	a.reserved = nil
	return l, err
}

// giveBack frees a port that no server took.
func (a *Standalone) giveBack(port int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.reserved != nil && a.reserved.port == port {
		a.reserved.close()
		a.reserved = nil
	}
}

// NewClient is Service.NewClient for a client with a hub of its own.
func (a *Standalone) NewClient(address string, budget int64, timeout time.Duration) (*Client, error) {
	a.mu.Lock()
	newHub := a.network.NewHub
	a.mu.Unlock()
	hub, err := newHub()
	if err != nil {
		return nil, err
	}
	client, err := NewService(hub).NewClient(address, budget, timeout)
	if err != nil {
		hub.Close()
		return nil, err
	}
	client.release = hub.Close
	return client, nil
}

// CacheService lets other hosts look programs up in a cache. It never compiles.
type CacheService struct {
	standalone *Standalone
	server     *server

	mu       sync.Mutex
	listener *listener // nil until it starts
	ended    bool
	drained  bool
}

// NewCacheService returns a service that keeps a reference to cache until Shutdown.
func (a *Standalone) NewCacheService(cache *Cache) (*CacheService, error) {
	if !cache.Ref() {
		return nil, errCacheClosed
	}
	return &CacheService{standalone: a, server: newServer(cache, nil)}, nil
}

// SetMemoryQuota replaces DefaultMemoryQuota. Transfers that do not fit wait.
func (s *CacheService) SetMemoryQuota(bytes int64) { s.server.quota.setLimit(bytes) }

// Start serves on the reserved port, or else binds one, and returns the address
// that other hosts dial. It may be repeated.
func (s *CacheService) Start() (address string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return "", status.Errorf(status.FailedPrecondition, "start the compilation cache's service: it has been shut down")
	}
	if s.listener == nil {
		if s.listener, err = s.standalone.takeListener(); err != nil {
			return "", err
		}
		s.listener.service.server.Store(s.server)
	}
	return s.listener.address, nil
}

// Shutdown refuses new fetches and waits for those under way until grace ends.
// Then it closes the connections and the port, in any case. It reports whether
// the service had started and the fetches finished. It may be repeated.
func (s *CacheService) Shutdown(grace context.Context) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.ended {
		s.ended = true
		s.drained = s.server.shutdown(grace) && s.listener != nil
		s.listener.close()
		s.server.cache.Unref()
	}
	return s.drained
}

// Close is Shutdown with ShutdownGrace.
func (s *CacheService) Close() {
	grace, stop := context.WithTimeout(context.Background(), ShutdownGrace)
	defer stop()
	s.Shutdown(grace)
}
