// Package pod compiles a program once for all the hosts of a pod.
//
// A Cache decides who compiles a key, holds the programs and evicts them. A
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
	"time"

	"podlink/engine/fabric"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// closeGrace is ShutdownGrace for a node that is closing, which must be prompt.
const closeGrace = 2 * time.Second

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
	hub.Handle(methodGet, rpc.Handler{Serve: s.route((*server).get, true)})
	hub.Handle(methodRead, rpc.Handler{Serve: s.route((*server).read, false), Repeatable: true})
	hub.Handle(methodRelease, rpc.Handler{Serve: s.route((*server).release, true), Repeatable: true})
	hub.Handle(methodJoin, rpc.Handler{Serve: s.route((*server).join, false), Repeatable: true})
	hub.Handle(methodBegin, rpc.Handler{Serve: s.route((*server).begin, true)})
	hub.Handle(methodFail, rpc.Handler{Serve: s.route((*server).fail, false)})
	hub.Handle(methodReserve, rpc.Handler{Serve: s.route((*server).reserve, true)})
	hub.Handle(methodWrite, rpc.Handler{Serve: s.route((*server).write, false), Place: s.place, Repeatable: true})
	hub.Handle(methodCommit, rpc.Handler{Serve: s.route((*server).commit, true)})
	return s
}

// route passes a call to the present server. A slow one may wait, or unmap a
// large program, and so leaves the connection's reader.
func (s *Service) route(method func(*server, *rpc.Incoming) (rpc.Message, error), slow bool) func(*rpc.Incoming) {
	return func(r *rpc.Incoming) {
		r.Release() // no call carries buffers
		server := s.server.Load()
		if server == nil || !server.leases.enter(r.Session) {
			r.Fail(errNotServing)
			return
		}
		answer := func() {
			defer server.leases.leave()
			defer status.Recover(r.Fail)
			if reply, err := method(server, r); err != nil {
				r.Fail(err)
			} else {
				r.Reply(reply)
			}
		}
		if slow {
			go answer()
		} else {
			answer()
		}
	}
}

func (s *Service) place(session *rpc.Session, body []byte, _ int) (fabric.Scatter, error) {
	if server := s.server.Load(); server != nil {
		return server.place(session, body)
	}
	return fabric.Scatter{}, errNotServing
}

var errNodeClosed = status.Errorf(status.FailedPrecondition, "the node is closed")

// track has the node close p, which it does at once if it is too late.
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
	grace, stop := context.WithTimeout(context.Background(), closeGrace)
	defer stop()
	for _, p := range pods {
		p.Shutdown(grace)
	}
	for _, c := range clients {
		c.Close()
	}
}
