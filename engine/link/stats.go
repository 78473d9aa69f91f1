package link

import (
	"sync"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/metrics"
)

// Timing sums up durations. The zero value is empty. It has no lock.
type Timing struct {
	Count       int64   `json:"count"`
	MinSeconds  float64 `json:"min_seconds"`
	MaxSeconds  float64 `json:"max_seconds"`
	MeanSeconds float64 `json:"mean_seconds"`
}

// Add records one duration.
func (t *Timing) Add(took time.Duration) {
	seconds := took.Seconds()
	if t.Count++; t.Count == 1 {
		t.MinSeconds = seconds
	}
	t.MinSeconds, t.MaxSeconds = min(t.MinSeconds, seconds), max(t.MaxSeconds, seconds)
	t.MeanSeconds += (seconds - t.MeanSeconds) / float64(t.Count)
}

// Outcomes counts attempts at one kind of work, and times those that succeeded.
type Outcomes struct {
	Succeeded int64  `json:"succeeded"`
	Failed    int64  `json:"failed"`
	Time      Timing `json:"time"`
}

// Add records one attempt.
func (o *Outcomes) Add(succeeded bool, took time.Duration) {
	if !succeeded {
		o.Failed++
		return
	}
	o.Succeeded++
	o.Time.Add(took)
}

// State says what a link is doing.
type State string

// The states of a link.
const (
	StateUp State = "up"
	// StateReconnecting follows a break in the connection to a native peer.
	StateReconnecting State = "reconnecting"
	// StateLost is that of a dialed link whose peer was given up on. It still redials.
	StateLost State = "lost"
	// StateBroken follows an error on the connection to a peer that is not native.
	StateBroken    State = "broken"
	StateUnlinking State = "unlinking"
)

// PeerStats describes one link.
type PeerStats struct {
	Address       string  `json:"address"`
	ClusterID     uint64  `json:"cluster_id"`
	Fabric        string  `json:"fabric"`
	Dialed        bool    `json:"dialed"`
	State         State   `json:"state"`
	Reconnections int     `json:"reconnections"`
	LinkSeconds   float64 `json:"link_seconds"`
	// Phases holds what operations gave to Observe.
	Phases map[string]Timing `json:"phases,omitempty"`
	// Traffic holds the connection's own counters, if its fabric keeps any.
	Traffic map[string]int64 `json:"traffic,omitempty"`
}

// Stats is a handler at one moment.
type Stats struct {
	// Requests counts packed link and unlink requests.
	Requests      int64       `json:"requests"`
	Linked        Outcomes    `json:"linked"`
	Unlinked      Outcomes    `json:"unlinked"`
	Reconnections int64       `json:"reconnections"`
	PeersLost     int64       `json:"peers_lost"`
	Links         []PeerStats `json:"links"`
}

// Stats returns the counters and the links, oldest first.
func (h *Handler) Stats() Stats {
	t := &h.tallies
	stats := Stats{
		Requests: t.requests.Value(), Linked: t.links.Snapshot(), Unlinked: t.unlinks.Snapshot(),
		Reconnections: t.reconnections.Value(), PeersLost: t.peersLost.Value(), Links: []PeerStats{},
	}
	for _, l := range h.Links() {
		stats.Links = append(stats.Links, l.Stats())
	}
	return stats
}

// Stats describes the link.
func (l *Link) Stats() PeerStats {
	l.handler.mu.Lock()
	c := l.connection
	stats := PeerStats{
		Address: l.Address(), ClusterID: l.clusterID, Fabric: c.info.Fabric, Dialed: l.dialed,
		State: l.state(), Reconnections: l.reconnections, LinkSeconds: l.linkTime.Seconds(),
	}
	if len(l.phases) > 0 {
		stats.Phases = map[string]Timing{}
		for phase, timing := range l.phases {
			stats.Phases[phase] = *timing
		}
	}
	l.handler.mu.Unlock()
	if counter, ok := c.conn.(fabric.TrafficCounter); ok {
		stats.Traffic = counter.Traffic()
	}
	return stats
}

func (l *Link) state() State {
	switch {
	case l.unlinking || l.ctx.Err() != nil:
		return StateUnlinking
	case l.connection.err() == nil:
		return StateUp
	case !l.connection.info.Native:
		return StateBroken
	case l.lost:
		return StateLost
	default:
		return StateReconnecting
	}
}

type tallies struct {
	requests, reconnections, peersLost *metrics.Counter
	links, unlinks                     Tally
}

func (t *tallies) register(registry *metrics.Registry) {
	t.requests = registry.Counter("link_requests_total")
	t.reconnections = registry.Counter("link_reconnections_total")
	t.peersLost = registry.Counter("link_peers_lost_total")
	t.links.Register(registry, "link_links")
	t.unlinks.Register(registry, "link_unlinks")
}

// Tally keeps Outcomes for any goroutine, and mirrors them in a node's metrics.
type Tally struct {
	succeeded, failed *metrics.Counter
	seconds           *metrics.Histogram

	mu       sync.Mutex
	outcomes Outcomes
}

// Register names the metrics. It must come first.
func (t *Tally) Register(registry *metrics.Registry, name string) {
	t.succeeded = registry.Counter(name + "_succeeded_total")
	t.failed = registry.Counter(name + "_failed_total")
	t.seconds = registry.Histogram(name + "_seconds")
}

// Record counts one attempt.
func (t *Tally) Record(succeeded bool, took time.Duration) {
	t.mu.Lock()
	t.outcomes.Add(succeeded, took)
	t.mu.Unlock()
	if !succeeded {
		t.failed.Add(1)
		return
	}
	t.succeeded.Add(1)
	t.seconds.Observe(took)
}

// Snapshot returns the outcomes so far.
func (t *Tally) Snapshot() Outcomes {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.outcomes
}
