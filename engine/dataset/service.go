package dataset

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/link"
	"podlink/engine/metrics"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// Service is the data sets that a node serves and reads.
type Service struct {
	hub        *rpc.Hub
	meters     meters
	lastSerial atomic.Int64 // of a data set or a reader, for their statistics
	resolve    func(ctx context.Context, address string) ([]netip.AddrPort, error)

	mu        sync.Mutex // no other lock is taken under it
	closed    bool
	names     map[string]*Served
	served    map[uint64]*Served
	delegated map[string][]uint16
	readers   map[*Dataset]struct{}
}

type meters struct {
	made, madeBytes, failed, read, readBytes, reasked, workersLost *metrics.Counter

	source, readWait *metrics.Histogram
}

// NewService registers the package's methods with a hub.
func NewService(hub *rpc.Hub) *Service {
	m := hub.Metrics()
	s := &Service{
		hub: hub, resolve: fabric.Resolve,
		names: map[string]*Served{}, served: map[uint64]*Served{}, delegated: map[string][]uint16{}, readers: map[*Dataset]struct{}{},
		meters: meters{
			made:        m.Counter("dataset_batches_made_total"),
			madeBytes:   m.Counter("dataset_made_bytes_total"),
			failed:      m.Counter("dataset_batches_failed_total"),
			read:        m.Counter("dataset_batches_read_total"),
			readBytes:   m.Counter("dataset_read_bytes_total"),
			reasked:     m.Counter("dataset_orders_reasked_total"),
			workersLost: m.Counter("dataset_workers_lost_total"),
			source:      m.Histogram("dataset_source_seconds"),
			readWait:    m.Histogram("dataset_read_wait_seconds"),
		},
	}
	methodDescribe.ServeInline(hub, s.serveDescribe)
	methodOrder.Serve(hub, s.serveOrder)
	methodDrop.ServeInline(hub, s.serveDrop)
	return s
}

var (
	errNodeClosed = status.Errorf(status.Cancelled, "the node is closed")
	errNameInUse  = status.Errorf(status.AlreadyExists, "this node has a data set of that name already; close it first")
	errWithdrawn  = status.Errorf(status.NotFound, "the worker has stopped serving the data set")
)

// Delegate has the readers of a name at this node use the workers on other ports of its host. It is
// for a supervisor of several processes. It may be called again with other ports, or with nil to stop.
func (s *Service) Delegate(name string, ports []uint16) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := checkName(name)
	switch {
	case err != nil:
	case len(ports) > link.MaxLinks || slices.Contains(ports, 0):
		err = invalid("there may be up to %d ports, none of them 0", link.MaxLinks)
	case s.names[name] != nil:
		err = errNameInUse
	case ports == nil:
		delete(s.delegated, name)
	default:
		s.delegated[name] = slices.Clone(ports)
	}
	return status.Annotate(err, "delegate data set %.100q", name)
}

func (s *Service) serveDescribe(_ *rpc.Session, name string) (offer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if served := s.names[name]; served != nil {
		return offer{served: served.id, spec: served.spec, threads: served.threads}, nil
	}
	if ports, delegated := s.delegated[name]; delegated {
		return offer{ports: ports}, nil
	}
	others := slices.AppendSeq(slices.Collect(maps.Keys(s.names)), maps.Keys(s.delegated))
	if len(others) == 0 {
		return offer{}, status.Errorf(status.NotFound, "the worker serves no data sets; `podlink serve` does with --dataset")
	}
	slices.Sort(others)
	return offer{}, status.Errorf(status.NotFound, "the worker serves no data set of that name; its data sets include %.100q", others[:min(len(others), 8)])
}

func (s *Service) find(id uint64) *Served {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.served[id]
}

// handOut returns a batch with references of its own, in the form that this node's host takes.
func (s *Service) handOut(b tensor.Batch) (tensor.Batch, error) {
	if s.hub.Offers(rpc.FeatureColumns) {
		return b.Retain(), nil
	}
	return b.ExpandColumns()
}

func (s *Service) members() ([]*Served, []*Dataset) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.served)), slices.Collect(maps.Keys(s.readers))
}

// Close closes every data set, served or read, while the links are still up.
func (s *Service) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	served, readers := s.members()
	for _, d := range readers {
		d.Close()
	}
	for _, each := range served {
		each.Close()
	}
}

func (s *Service) logBug(err error) { s.hub.Log().Error("a data set failed", "error", err) }
