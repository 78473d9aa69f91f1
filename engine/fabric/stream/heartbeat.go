package stream

import (
	"sync/atomic"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// heartbeat breaks a connection whose peer is dead or frozen. Beats travel on the
// first lane and say how much was sent on each, which exposes a single stalled
// lane too.
//
// It counts beats, not time, so a process that was itself stopped does not blame
// its peers when it wakes.
type heartbeat struct {
	conn     *conn
	interval time.Duration
	lanes    []laneWatch
	queued   atomic.Bool
}

type laneWatch struct {
	receivedBytes uint64
	silentFor     time.Duration
}

func (c *conn) startHeartbeat() {
	h := &heartbeat{conn: c, interval: c.terms.beatInterval, lanes: make([]laneWatch, len(c.lanes))}
	h.schedule()
}

// schedule picks a multiple of the interval, so that all of a host's connections
// share one wake-up.
func (h *heartbeat) schedule() {
	if !h.conn.closing.Load() {
		h.conn.setTimer(h.interval-time.Duration(time.Now().UnixNano())%h.interval, h.beat)
	}
}

func (h *heartbeat) beat() {
	c := h.conn
	if c.closing.Load() {
		c.setTimer(timers.Linger, func() { c.abort(nil) }) // schedule raced with Close, and took its timer
		return
	}
	var sent wire.Writer
	for i, l := range c.lanes {
		sent.U64(l.out.sentBytes.Load())
		if h.lanes[i].observe(&l.in, i == 0, h.interval) >= c.terms.config.Silence {
			c.abort(status.Errorf(status.Unavailable, "the peer was silent for %v", c.terms.config.Silence))
			return
		}
	}
	if !h.queued.Swap(true) {
		c.sendControl(c.lanes[0], kindHeartbeat, sent, func(error) { h.queued.Store(false) })
	}
	h.schedule()
}

// observe returns how long the lane has waited in vain for bytes that are due.
func (w *laneWatch) observe(r *reader, alwaysDue bool, elapsed time.Duration) time.Duration {
	received := r.receivedBytes.Load()
	due := alwaysDue || r.promisedBytes.Load() > received
	if received == w.receivedBytes && due && r.waiting.Load() {
		w.silentFor += elapsed
	} else {
		w.receivedBytes, w.silentFor = received, 0
	}
	return w.silentFor
}

func (c *conn) heardHeartbeat(record []byte) error {
	r := wire.NewReader(record)
	for _, l := range c.lanes {
		l.in.promisedBytes.Store(r.U64())
	}
	return r.Finish()
}

// ResemblesHeartbeat reports whether data looks like one heartbeat of a connection with
// a single lane. A pipe that polls uses it to tell heartbeats from real traffic.
func ResemblesHeartbeat(data []byte) bool {
	return len(data) == prefixBytes+8+checksumBytes && frameKind(data[0]) == kindHeartbeat
}
