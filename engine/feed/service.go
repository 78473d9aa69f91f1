package feed

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/metrics"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// Service is a node's feeds and readers.
type Service struct {
	hub           *rpc.Hub
	meters        meters
	activeReaders atomic.Int64
	lastSerial    atomic.Int64 // of a feed or a reader, for their statistics
	ends          endHistory
	resolve       func(ctx context.Context, address string) ([]netip.AddrPort, error)

	mu            sync.Mutex // never locked before a feed's or a reader's lock
	closed        bool
	feeds         map[string]*Feed
	readers       map[*Reader]struct{}
	subscriptions routes[subscription]
	upstreams     routes[upstream]
}

type meters struct {
	served, servedBytes, returned, dropped, read, readBytes, missed *metrics.Counter
	workersLost, sourcesFailed, rereads                             *metrics.Counter

	sourceWait, readWait *metrics.Histogram
}

// NewService registers the package's methods with a hub.
func NewService(hub *rpc.Hub) *Service {
	m := hub.Metrics()
	s := &Service{hub: hub, feeds: map[string]*Feed{}, readers: map[*Reader]struct{}{}, meters: meters{
		served:        m.Counter("feed_batches_served_total"),
		servedBytes:   m.Counter("feed_served_bytes_total"),
		returned:      m.Counter("feed_batches_returned_total"),
		dropped:       m.Counter("feed_batches_dropped_total"),
		read:          m.Counter("feed_batches_read_total"),
		readBytes:     m.Counter("feed_read_bytes_total"),
		missed:        m.Counter("feed_batches_missed_total"),
		workersLost:   m.Counter("feed_workers_lost_total"),
		sourcesFailed: m.Counter("feed_sources_failed_total"),
		rereads:       m.Counter("feed_rereads_total"),
		sourceWait:    m.Histogram("feed_source_wait_seconds"),
		readWait:      m.Histogram("feed_read_wait_seconds"),
	}}
	s.resolve = fabric.Resolve
	methodOpen.ServeBlocking(hub, s.serveOpen)
	methodIdentify.ServeInline(hub, s.serveIdentify)
	methodAgree.ServeBlocking(hub, s.serveAgree)
	methodReport.Serve(hub, byRoute(&s.subscriptions, (*subscription).serveReport))
	methodLeave.Serve(hub, byRoute(&s.subscriptions, (*subscription).serveLeave))
	methodWaitReason.Serve(hub, byRoute(&s.subscriptions, (*subscription).serveWaitReason))
	methodPing.ServeInline(hub, servePing)
	methodDeliver.Serve(hub, byRoute(&s.upstreams, (*upstream).serveDeliver))
	methodRecall.Serve(hub, byRoute(&s.upstreams, (*upstream).serveRecall))
	methodEnd.Serve(hub, byRoute(&s.upstreams, (*upstream).serveEnd))
	return s
}

var errNodeClosed = status.Errorf(status.Cancelled, "the node is closed")

func (s *Service) members() ([]*Feed, []*Reader) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.feeds)), slices.Collect(maps.Keys(s.readers))
}

// Close closes every feed and reader, while the links are still up.
func (s *Service) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	feeds, readers := s.members()
	var closing sync.WaitGroup
	for _, r := range readers {
		closing.Go(func() { defer status.Recover(s.logBug); r.Close() })
	}
	for _, f := range feeds {
		closing.Go(func() { defer status.Recover(s.logBug); f.Close() })
	}
	closing.Wait()
}

func (s *Service) logBug(err error) { s.hub.Log().Error("a feed failed", "error", err) }
