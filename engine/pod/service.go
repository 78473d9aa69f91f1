// Package pod compiles a program once for all the hosts of a pod.
//
// A Cache decides who compiles a key, keeps the programs and evicts them. A
// server answers peers from a cache, and a Client fetches from a server. On a
// node, Service.Host and Service.Join put these together so that any member may
// be the one that compiles. With no node, Standalone offers them as TensorFlow's
// pod state does.
package pod

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// Service is a node's part in this package.
type Service struct {
	hub    *rpc.Hub
	server atomic.Pointer[server]

	mu      sync.Mutex
	pods    []*Pod
	clients map[*Client]struct{} // nil once closed
}

// NewService registers the package's methods with a hub.
func NewService(hub *rpc.Hub) *Service {
	s := &Service{hub: hub, clients: map[*Client]struct{}{}}
	getMethod.Serve(hub, route(s, &getMethod, (*server).get, onOwnGoroutine))
	readMethod.Serve(hub, route(s, &readMethod, (*server).read, onReader))
	releaseMethod.Serve(hub, route(s, &releaseMethod, (*server).release, onOwnGoroutine))
	joinMethod.Serve(hub, route(s, &joinMethod, (*server).join, onReader))
	beginMethod.Serve(hub, route(s, &beginMethod, (*server).begin, onOwnGoroutine))
	failMethod.Serve(hub, route(s, &failMethod, (*server).fail, onReader))
	reserveMethod.Serve(hub, route(s, &reserveMethod, (*server).reserve, onOwnGoroutine))
	writeMethod.ServePlaced(hub, s.place, route(s, &writeMethod, (*server).write, onReader))
	commitMethod.Serve(hub, route(s, &commitMethod, (*server).commit, onOwnGoroutine))
	return s
}

// A handler that may wait, or unmap a large program, must not run on the connection's reader.
func onReader(work func())       { work() }
func onOwnGoroutine(work func()) { go work() }

// route passes a method's calls to the node's present server. A call counts as work
// in flight from its arrival until it is answered, so a shutdown waits for it.
func route[Q, R any](s *Service, m *call.Method[Q, R], handler func(*server, *rpc.Incoming, Q) (R, error), run func(func()),
) func(*rpc.Incoming, Q) error {
	return func(in *rpc.Incoming, request Q) error {
		server := s.server.Load()
		if server == nil || !server.leases.enter(in.Session) {
			return errNotServing
		}
		run(func() {
			defer server.leases.leave()
			defer status.Recover(in.Fail)
			if reply, err := handler(server, in, request); err != nil {
				in.Fail(err)
			} else {
				m.Answer(in, reply)
			}
		})
		return nil
	}
}

func (s *Service) place(from *rpc.Session, request writeRequest, _ int) (fabric.Scatter, error) {
	if server := s.server.Load(); server != nil {
		return server.place(from, request.leaseRecord)
	}
	return fabric.Scatter{}, errNotServing
}

var errNodeClosed = status.Errorf(status.FailedPrecondition, "the node is closed")

// track has p closed with the node. If the node is already closed, it closes p at once.
func (s *Service) track(p *Pod) error {
	s.mu.Lock()
	open := s.clients != nil
	if open {
		s.pods = append(s.pods, p)
	}
	s.mu.Unlock()
	if !open {
		p.Close()
		return errNodeClosed
	}
	return nil
}

func (s *Service) forget(p *Pod) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pods = slices.DeleteFunc(s.pods, func(other *Pod) bool { return other == p })
}

// Stats describes a service at one moment.
type Stats struct {
	// Pods has the pod that the node hosts and those that it has joined.
	Pods []PodStats `json:"pods"`
}

// Stats returns the current figures.
func (s *Service) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := Stats{Pods: []PodStats{}}
	for _, p := range s.pods {
		stats.Pods = append(stats.Pods, p.Stats())
	}
	return stats
}

// Close ends the service's work, while the links are still up.
func (s *Service) Close() {
	s.mu.Lock()
	pods, clients := slices.Clone(s.pods), slices.Collect(maps.Keys(s.clients))
	s.clients = nil
	s.mu.Unlock()
	grace, stop := context.WithTimeout(context.Background(), timers.PodNodeClose)
	defer stop()
	for _, p := range pods {
		p.Shutdown(grace)
	}
	for _, c := range clients {
		c.Close()
	}
}
