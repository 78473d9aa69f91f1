package hccl

import (
	"errors"
	"slices"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// maxCopiedBytes bounds the copies of one connection that are in flight, unless there is only one.
const maxCopiedBytes = 16 << 20

var errTooManyCopies = errors.New("earlier copies have to leave first")

// outgoing is a message that waits for room in the window.
type outgoing struct {
	scatter fabric.Scatter
	size    int
	done    func(error)
	// heartbeat marks a message that is no reason to poll faster.
	heartbeat bool
}

// posted is a send that the vendor has taken. It finishes when the peer has
// received it, and the vendor reads its memory until then.
type posted struct {
	live, heartbeat bool
	size            int
	done            func(error)
	// lent is true if the vendor reads other memory than the outbox. That is either the
	// sender's own, kept by gate, or copied.
	lent   bool
	gate   *memory.Gate
	copied block
	// used is the region that the vendor reads.
	used  *region
	fence fence
}

type completion struct {
	done func(error)
	err  error
}

// sender is the sending half of a connection.
type sender struct {
	queue     []outgoing
	queueHead int
	// Send number n has slot n % window, from first up to next.
	slots           [window]posted
	first, next     uint64
	live, liveBytes int
	copiedBytes     int
	// awaited counts the messages that have a done function yet to be called.
	awaited  int
	finished []completion
	retry    retry
	// moved is when a send was last posted or finished.
	moved time.Duration

	accepted, refused, failed, completed int64
}

func (s *sender) queued() bool { return s.queueHead < len(s.queue) }

func (s *sender) idle() bool { return s.live == 0 && !s.queued() }

// justDrained reports whether the last awaited send is about to be reported.
func (s *sender) justDrained() bool { return s.awaited == 0 && len(s.finished) > 0 }

func (s *sender) hasRoom() bool { return s.next-s.first < window }

// slack is how long the peer is sure to be busy with what is outstanding. Resting
// that long costs nothing, and leaves the core to others.
func (s *sender) slack() time.Duration {
	const bytesPerNanosecond = 25 // 200 Gb/s
	if slack := time.Duration(s.liveBytes / bytesPerNanosecond / 2); slack >= activePause && s.live > 2 {
		return min(slack, longestNap-1)
	}
	return 0
}

func (s *sender) noteMove(slot *posted, now time.Duration) {
	if s.retry = (retry{}); !slot.heartbeat {
		s.moved = now
	}
}

func (c *conn) retire(slot *posted) {
	c.out.live, c.out.liveBytes = c.out.live-1, c.out.liveBytes-slot.size
	c.release(slot)
}

func (s *sender) dequeue() {
	s.queue[s.queueHead] = outgoing{}
	if s.queueHead++; !s.queued() {
		s.queue, s.queueHead = s.queue[:0], 0
	}
}

func (s *sender) report(done func(error), err error) {
	if done != nil {
		s.awaited--
		s.finished = append(s.finished, completion{done, err})
	}
}

// Send implements fabric.Conn. Every message is confirmed, asked or not.
func (c *conn) Send(m fabric.Message) {
	size := m.Scatter.Len()
	switch {
	case len(m.Header) > 0 || len(m.Buffers) > 0:
		m.Finish(status.Errorf(status.FailedPrecondition, "this HCCL link speaks LLM-DataDist's messages, not podlink's own protocol"))
	case size > MaxMessageBytes:
		m.Finish(status.Errorf(status.ResourceExhausted, "a message has %d bytes, but HCCL's limit is %d", size, MaxMessageBytes))
	default:
		c.mu.Lock()
		defer c.unlock()
		c.enqueue(outgoing{scatter: m.Scatter, size: size, done: m.Done})
	}
}

func (c *conn) enqueue(m outgoing) {
	s := &c.out
	if m.done != nil {
		s.awaited++
	}
	if c.err != nil {
		s.report(m.done, c.err)
		return
	}
	if len(s.queue) == cap(s.queue) && s.queueHead > len(s.queue)/2 {
		s.queue, s.queueHead = slices.Delete(s.queue, 0, s.queueHead), 0
	}
	if s.queue = append(s.queue, m); s.hasRoom() {
		c.postQueued(clock())
		if receiver := c.receiver.Load(); receiver != driving && !m.heartbeat {
			c.poller.poke(receiver == parked)
		}
	} else if len(s.queue)%window == 0 {
		c.advanceSends(clock()) // the peer would run dry while a long list is queued
	}
}

// advanceSends collects the sends that have finished, and posts those that wait.
func (c *conn) advanceSends(now time.Duration) {
	if c.err == nil && c.out.live > 0 {
		c.testSends(now)
	}
	c.postQueued(now)
}

func (c *conn) postQueued(now time.Duration) {
	s := &c.out
	for c.err == nil && s.queued() && s.hasRoom() && now >= s.retry.due {
		m, i := &s.queue[s.queueHead], s.next%window
		slot := &s.slots[i]
		data, err := c.retain(slot, m, c.outbox[i][:])
		if errors.Is(err, errTooManyCopies) {
			return
		}
		if err != nil {
			// The peer would take the next message for this one.
			s.report(m.done, err)
			s.dequeue()
			c.fail(status.Annotate(err, "a message was left out"))
			return
		}
		r := c.call(fnIsend, startOf(data), uintptr(m.size), typeInt8, c.raw, addressOf(&c.sends[i]))
		if r == success {
			slot.live, slot.heartbeat, slot.size, slot.done = true, m.heartbeat, m.size, m.done
			s.next, s.live, s.liveBytes, s.accepted = s.next+1, s.live+1, s.liveBytes+m.size, s.accepted+1
			s.dequeue()
			s.noteMove(slot, now)
			continue
		}
		c.sends[i] = 0
		used := slot.used
		c.release(slot)
		if r == internal && used != nil && used.borrowed {
			used.shunned.Store(true) // the vendor refuses read-only pages, even to send
			continue
		}
		if r == again {
			s.refused++
			s.retry.postpone(now)
			return
		}
		s.failed++
		c.sendsFailed(callError(fnIsend, r))
	}
}

// retain returns the message in one piece that stays in place until release.
func (c *conn) retain(p *posted, m *outgoing, outbox []byte) (data []byte, err error) {
	gate := m.scatter.Gate
	if !gate.Enter() {
		return nil, fabric.ErrFenced
	}
	pieces := fabric.NewCursor(m.scatter.Pieces)
	large := m.size > smallBytes
	if large && len(pieces.Next()) == m.size {
		if p.used = c.library.regions.use(startOf(pieces.Next()), m.size); p.used != nil {
			p.lent, p.gate = true, gate
			return pieces.Next(), nil
		}
	}
	defer gate.Leave()
	if data = outbox; large {
		if c.out.copiedBytes > 0 && c.out.copiedBytes+m.size > maxCopiedBytes {
			return nil, errTooManyCopies
		}
		if p.copied, err = c.allocate(m.size); err != nil {
			return nil, err
		}
		p.lent, data = true, p.copied.data
		c.out.copiedBytes += m.size
	}
	data = data[:pieces.Drain(data)]
	p.used = c.library.regions.use(startOf(data), len(data))
	return data, nil
}

// release lets go of a send's memory. Its region stays in use, unless that was given back.
func (c *conn) release(p *posted) {
	p.gate.Leave()
	c.out.copiedBytes -= len(p.copied.data)
	c.free(p.copied)
	*p = posted{heartbeat: p.heartbeat}
}

func (c *conn) testSends(now time.Duration) {
	s := &c.out
	from, n := int(s.first%window), int(s.next-s.first)
	if from+n > window {
		from, n = 0, window
	}
	listed, err := c.test(c.sends[from:from+n], s.live)
	for k := range listed {
		i := from + int(c.indices[k])
		slot := &s.slots[i]
		if !slot.live {
			continue
		}
		if c.statuses[k].failure == success {
			s.completed++
			slot.used.giveBack()
			s.report(slot.done, nil)
		} else {
			s.failed++
			s.report(slot.done, err)
		}
		c.sends[i] = 0
		c.retire(slot)
		s.noteMove(slot, now)
	}
	switch {
	case err != nil:
		c.sendsFailed(err)
	case listed == 0 && now-s.moved > activePause:
		c.watchGates(now)
	}
	for s.first < s.next && !s.slots[s.first%window].live {
		s.first++
	}
}

// test calls TestSome on requests, of which live are not null. It returns how many
// entries of indices and statuses can be trusted, and the first sign of failure.
func (c *conn) test(requests []uintptr, live int) (listed int, err error) {
	c.finished = 0
	r := c.call(fnTestSome, uintptr(len(requests)), addressOf(&requests[0]), addressOf(&c.finished), addressOf(&c.indices), addressOf(&c.statuses))
	if listed = int(c.finished); listed < 0 || listed > live {
		return 0, status.Errorf(status.Internal, "%s says that %d of %d requests have finished", symbols[fnTestSome], listed, live)
	}
	for k, i := range c.indices[:listed] {
		if i < 0 || int(i) >= len(requests) {
			return 0, status.Errorf(status.Internal, "%s names request %d of %d", symbols[fnTestSome], i, len(requests))
		}
		if failure := c.statuses[k].failure; failure != success && err == nil {
			err = status.Errorf(status.Unavailable, "an HCCL transfer failed with %w; the peer may be gone", failure)
		}
	}
	if err == nil {
		err = callError(fnTestSome, r)
	}
	return listed, err
}

// sendsFailed gives up on every send. As in LLM-DataDist, the connection survives
// the failure of a check or a goodbye. It cannot if the vendor may still read
// memory that is not its own, or if the stream of a pipe has a hole.
func (c *conn) sendsFailed(cause error) {
	s := &c.out
	if c.fabric.config.Native || slices.ContainsFunc(s.slots[:], func(p posted) bool { return p.lent }) {
		c.fail(cause)
		return
	}
	for i := range s.slots {
		if slot := &s.slots[i]; slot.live {
			s.report(slot.done, cause)
			if slot.done = nil; c.sends[i] == 0 {
				c.retire(slot)
			}
		}
	}
	for s.queued() {
		s.report(s.queue[s.queueHead].done, cause)
		s.dequeue()
	}
}

func (c *conn) watchGates(now time.Duration) {
	for n := c.out.first; n < c.out.next; n++ {
		if slot := &c.out.slots[n%window]; slot.fence.expired(slot.gate, now) {
			c.fail(errFenceBroke)
			return
		}
	}
}

// abandonSends lets go of every send, once the handle is closed.
func (c *conn) abandonSends(cause error) {
	s := &c.out
	for ; s.first < s.next; s.first++ {
		slot := &s.slots[s.first%window]
		s.report(slot.done, cause)
		c.release(slot)
	}
	for s.live, s.liveBytes = 0, 0; s.queued(); s.dequeue() {
		s.report(s.queue[s.queueHead].done, cause)
	}
}
