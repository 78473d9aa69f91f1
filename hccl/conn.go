package hccl

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
)

const (
	// linger bounds how long a close waits for the peer to take what was sent.
	linger = longestPause + idlePause
	// fenceGrace bounds how long a closing gate waits for a posted request. Requests
	// cannot be cancelled, so after that the connection is closed to end them.
	fenceGrace = 50 * time.Millisecond

	// The pause after AGAIN from a send or receive doubles between these.
	firstRetryPause = 100 * time.Microsecond
	maxRetryPause   = 100 * time.Millisecond
)

var errFenceBroke = status.Errorf(status.Unavailable, "the connection was closed to fence off memory that a transfer still used")

// What the goroutine that receives a connection's messages is doing.
const (
	away    uint32 = iota // busy with a message, or not there
	driving               // polling for itself
	parked                // waiting for the poller
)

// conn is a connection of bare messages.
type conn struct {
	info     fabric.Info
	poller   *poller
	receiver atomic.Uint32
	// arrived wakes a parked receiver.
	arrived chan struct{}

	// mu keeps vendor calls apart, and guards the rest. Release it with unlock.
	mu sync.Mutex
	*handle
	// err is set once the handle is closed.
	err      error
	closeErr error
	out      sender
	in       inbound
}

func newConn(h *handle, local, remote netip.AddrPort) *conn {
	c := &conn{
		info:   fabric.Info{Fabric: Name, Local: local, Remote: remote},
		poller: h.fabric.poller, arrived: make(chan struct{}, 1), handle: h,
	}
	c.in.moved = clock()
	c.poller.add(c)
	return c
}

func (c *conn) Info() fabric.Info { return c.info }

// unlock releases mu, and then reports the sends that have finished.
func (c *conn) unlock() {
	for len(c.out.finished) > 0 {
		var batch [16]completion
		n := copy(batch[:], c.out.finished)
		left := copy(c.out.finished, c.out.finished[n:])
		clear(c.out.finished[left:])
		c.out.finished = c.out.finished[:left]
		c.mu.Unlock()
		for _, sent := range batch[:n] {
			sent.done(sent.err)
		}
		if left == 0 {
			return
		}
		c.mu.Lock()
	}
	c.mu.Unlock()
}

func (c *conn) poll(now time.Duration) time.Duration {
	receiver := c.receiver.Load()
	if receiver == driving {
		return backstopPause
	}
	if !c.mu.TryLock() {
		if receiver == parked {
			return 0
		}
		return backstopPause
	}
	defer c.unlock()
	if c.advanceSends(now); c.out.justDrained() {
		c.poller.woke.Store(true)
	}
	if receiver == parked && c.probe() {
		c.receiver.CompareAndSwap(parked, away)
		signal(c.arrived)
		c.poller.woke.Store(true)
		receiver = away
	}
	inFlight := c.out.awaited > 0
	pause := c.pause(now, inFlight)
	if receiver != parked && !inFlight {
		return max(pause, backstopPause)
	}
	return pause
}

// pause says how long the connection can do without polling.
func (c *conn) pause(now time.Duration, inFlight bool) time.Duration {
	return max(c.poller.pauseAfter(c.quiet(now), inFlight), c.out.slack())
}

// quiet says for how long nothing but heartbeats has moved.
func (c *conn) quiet(now time.Duration) time.Duration { return now - max(c.in.moved, c.out.moved) }

// await polls until ready, which runs with the lock held, or until the connection
// is closed. The caller holds the lock before and after.
func (c *conn) await(ready func(now time.Duration) bool) {
	for c.err == nil {
		now := clock()
		c.advanceSends(now)
		if c.err != nil || ready(now) {
			return
		}
		pause := min(c.poller.pauseAfter(c.quiet(now), true), restingPause)
		c.unlock()
		rest(pause)
		c.mu.Lock()
	}
}

func (c *conn) Close() error {
	c.mu.Lock()
	defer c.unlock()
	c.flush()
	return c.shut(fabric.ErrClosed, fnClose)
}

// flush gives the peer a short while to take what was sent.
func (c *conn) flush() {
	deadline := clock() + linger
	c.await(func(now time.Duration) bool { return c.out.idle() || now > deadline })
}

func (c *conn) ForceClose() error {
	c.mu.Lock()
	defer c.unlock()
	return c.shut(fabric.ErrClosed, fnForceClose)
}

// shut closes the handle once, which ends its requests and frees their memory.
func (c *conn) shut(cause error, fn function) error {
	if c.err == nil {
		c.err = cause
		c.poller.remove(c)
		c.closeErr = c.close(fn)
		c.abandonSends(cause)
		signal(c.arrived)
	}
	return c.closeErr
}

// fail closes a connection that cannot go on.
func (c *conn) fail(cause error) {
	_ = c.shut(status.Errorf(status.Unavailable, "%w", cause), fnForceClose) // the owner's own close reports that
}

func (c *conn) addTallies(sum *callTallies) {
	c.mu.Lock()
	defer c.unlock()
	sum.add(&c.tallies)
}

// Traffic implements fabric.TrafficCounter.
func (c *conn) Traffic() map[string]int64 {
	c.mu.Lock()
	defer c.unlock()
	return map[string]int64{
		"sends": c.out.accepted, "sends_again": c.out.refused, "sends_failed": c.out.failed, "sends_completed": c.out.completed,
		"probes": c.in.probes, "receives": c.in.posted, "receives_completed": c.in.completed,
	}
}

// retry spaces the attempts at a call that says AGAIN.
type retry struct{ due, pause time.Duration }

func (r *retry) postpone(now time.Duration) {
	r.pause = min(max(2*r.pause, firstRetryPause), maxRetryPause)
	r.due = now + r.pause
}

// fence notices that the owner of memory under a posted request wants it back.
type fence struct{ noticed time.Duration }

// expired is called from inside the gate.
func (f *fence) expired(gate *memory.Gate, now time.Duration) bool {
	if gate.Enter() {
		gate.Leave()
		return false
	}
	if f.noticed == 0 {
		f.noticed = now
	}
	return now-f.noticed > fenceGrace
}
