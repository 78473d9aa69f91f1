package pod

import (
	"context"
	"slices"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// DefaultCacheBytes is the usual budget of a pod's host.
const DefaultCacheBytes = 4 << 30

// Host makes the node the host of a pod, with a cache of cacheBytes. A node hosts
// one pod at a time. If it does not listen, the pod has no other members.
func (s *Service) Host(devicesPerHost []int32, cacheBytes int64) (_ *Pod, err error) {
	defer func() { err = status.Annotate(err, "host a pod") }()
	config := HostConfig{DevicesPerHost: slices.Clone(devicesPerHost)}
	config.ServerAddress, _ = dialable(s.hub.Address())
	encoded, err := config.encode()
	if err != nil {
		return nil, err
	}
	cache, err := NewCache(cacheBytes, s.hub.Metrics())
	if err != nil {
		return nil, err
	}
	h := &host{service: s, server: newServer(cache, encoded), config: config}
	if !s.server.CompareAndSwap(nil, h.server) {
		return nil, status.Errorf(status.AlreadyExists, "this node hosts one already; close that first")
	}
	return s.newPod(h)
}

type host struct {
	service *Service
	server  *server
	config  HostConfig
}

func (h *host) begin(ctx context.Context, key string) (memory.Buffer, compileLease, error) {
	ref, compilation, err := h.server.cache.Begin(ctx, Key{Prefix: key})
	switch {
	case err != nil:
		return memory.Buffer{}, nil, err
	case compilation != nil:
		return memory.Buffer{}, hostLease{compilation}, nil
	}
	defer ref.Release()
	return ref.Cores()[0].Main.Code().Retain(), nil, nil
}

func (h *host) stats() PodStats {
	cache := h.server.cache.Stats()
	return PodStats{Role: "host", HostConfig: h.config, Cache: &cache, Leases: h.server.leases.count()}
}

func (h *host) close(grace context.Context) {
	if !h.server.shutdown(grace) {
		h.service.hub.Log().Warn("the pod closed while members were still reading programs")
	}
	h.service.server.Store(nil)
	h.server.cache.Unref()
}

type hostLease struct{ compilation *Compilation }

func (l hostLease) complete(_ context.Context, program []byte) (Outcome, error) {
	copied, err := NewProgram(program, nil, false)
	if err != nil {
		l.compilation.Fail(err)
		return Outcome{}, err
	}
	err = publish(l.compilation, copied.data)
	return Outcome{Accepted: err == nil}, err
}

func (l hostLease) fail(_ context.Context, err error) error {
	l.compilation.Fail(err)
	return nil
}

func (l hostLease) abandon() { l.compilation.Abandon() }
