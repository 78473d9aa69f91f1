package feed

import (
	"context"
	"slices"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/internal/delivery"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// subscription is one reader as a feed sees it. The feed's lock guards it.
type subscription struct {
	route
	feed         *Feed
	policy       policy
	consumer     int
	window       int
	stopWatching func() bool
	// wanted ends when the reader has no more use for the deliveries that are on their way.
	wanted           context.Context //nolint:containedctx // it spans all deliveries
	cancelDeliveries context.CancelFunc

	sent      uint64 // deliveries so far
	lastSent  time.Time
	unsettled []*sent
	credit    int
	starved   bool
	// recalled is the latest recall that was sent, and resumed the latest since which the user has
	// asked for a batch. The reader is sent nothing until resumed catches up.
	recalled, resumed uint64
	// fruitlessRecalls counts the recalls from this reader since any user took a batch.
	fruitlessRecalls int
	workerSet        uint64 // see report

	// over is set when nothing more will be sent, and informed once the reader knows.
	over, informed bool
	// leaveCalls are answered once every delivery is settled.
	leaveCalls []*rpc.Incoming
}

// sent is a delivery whose batches still belong to the worker.
type sent struct {
	header
	elements []taskrunner.Element
	weight   int
	sentAt   time.Time
	taken    int
}

var errReaderClosed = status.Errorf(status.Aborted, "it closed its reader")

// update makes a change under the lock, and then does all that the change allows.
func (s *subscription) update(change func()) {
	f := s.feed
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	if s.informed && len(s.unsettled) == 0 {
		s.remove()
	}
	if !f.closed {
		s.policy.advance()
	}
}

// hasRoom reports whether the reader may be sent another delivery.
func (s *subscription) hasRoom() bool {
	total := 0
	for _, d := range s.unsettled {
		total += d.weight
	}
	return s.resumed >= s.recalled && (len(s.unsettled) < 2 || len(s.unsettled) < delivery.Window && total < s.window)
}

// fitting returns how many elements go into one delivery, taking every stride-th and at most limit.
// A reader that does not take columns gets them expanded. Such a batch travels alone, since it
// may then have as many tensors as a whole delivery can.
func (s *subscription) fitting(elements []taskrunner.Element, stride, limit int) int {
	n := delivery.Fitting(elements, stride, limit)
	for i := 0; i < n && !s.session.TakesColumns(); i++ {
		if elements[i*stride].HasColumns() {
			return max(i, 1)
		}
	}
	return n
}

// send makes a delivery of the elements, and takes their references over.
func (s *subscription) send(about header, elements []taskrunner.Element) {
	d := &sent{header: about, elements: elements, sentAt: time.Now()}
	d.sequence = s.sent
	for i := range elements {
		d.weight += delivery.Weight(elements[i].Batch)
	}
	s.sent++
	s.unsettled, s.lastSent, s.starved = append(s.unsettled, d), d.sentAt, false
	s.feed.mu.Later(func() { s.transmit(d) })
}

func (s *subscription) transmit(d *sent) {
	elements := d.elements
	if !s.session.Has(rpc.FeatureStrings) && slices.ContainsFunc(elements, taskrunner.Element.HasStrings) {
		s.settle(d, receipt{}, s.session.Require(rpc.FeatureStrings, "a string tensor"))
		return
	}
	if len(elements) == 1 && !s.session.TakesColumns() && elements[0].HasColumns() {
		expanded, err := elements[0].ExpandColumns()
		if err != nil {
			s.settle(d, receipt{}, err)
			return
		}
		defer expanded.Release()
		elements = []taskrunner.Element{{Batch: expanded}}
	}
	request := addressTo(s.route, deliveryRequest{header: d.header, elements: elements, pool: s.feed.pool})
	methodDeliver.Start(s.session, request, call.Options{Wanted: s.wanted}, func(m receipt, err error) { s.settle(d, m, err) })
}

// settle takes in the outcome of a delivery.
func (s *subscription) settle(d *sent, m receipt, err error) {
	s.update(func() {
		switch {
		case err != nil && s.wanted.Err() != nil: // this side cancelled it
		case err == nil && m.credit > 0:
			s.credit = m.credit
		case err == nil || status.CodeOf(err) == status.NotFound:
			s.leave(errReaderClosed)
		case s.session.Err() != nil:
			s.leave(s.session.Err())
		default:
			s.breakOff(status.Annotate(err, "a batch could not be delivered"))
		}
		d.markTaken(m.taken)
		s.unsettled = slices.DeleteFunc(s.unsettled, func(other *sent) bool { return other == d })
		s.count(d)
		if s.feed.closed {
			s.feed.release(d.elements)
		} else {
			s.policy.settled(s, d)
		}
	})
}

func (d *sent) markTaken(n int) { d.taken = max(d.taken, min(n, len(d.elements))) }

// count adds the batches that the user took to the feed's figures.
func (s *subscription) count(d *sent) {
	bytes := 0
	for i := range d.taken {
		bytes += d.elements[i].PayloadBytes()
	}
	s.feed.taken += int64(d.taken)
	s.feed.service.meters.served.Add(d.taken)
	s.feed.service.meters.servedBytes.Add(bytes)
}

// end tells the reader that nothing more will come, unless the subscription is over already.
func (s *subscription) end(m ending) {
	if !s.over {
		s.stop(m.err)
		s.announce(m)
	}
}

// breakOff ends the subscription at once, since the reader may be waiting for a delivery that failed.
func (s *subscription) breakOff(why error) {
	s.stop(why)
	s.cancelDeliveries()
	s.announce(ending{kind: broken, err: why})
}

func (s *subscription) announce(m ending) {
	m.deliveries = s.sent
	s.feed.mu.Later(func() {
		methodEnd.Start(s.session, addressTo(s.route, m), call.Options{}, func(call.None, error) { s.update(s.markInformed) })
	})
}

// leave ends the subscription of a reader that has gone, and so needs no telling.
func (s *subscription) leave(why error) {
	s.stop(why)
	s.cancelDeliveries()
	s.markInformed()
}

func (s *subscription) stop(why error) {
	if !s.over {
		s.over = true
		s.policy.left(s, why)
	}
}

func (s *subscription) markInformed() {
	s.informed = true
	s.feed.changed.Broadcast()
}

func (s *subscription) remove() {
	f := s.feed
	for _, request := range s.leaveCalls {
		f.mu.Later(func() { methodLeave.Answer(request, call.None{}) })
	}
	s.leaveCalls = nil
	if _, present := f.subscriptions[s]; present {
		delete(f.subscriptions, s)
		f.service.subscriptions.remove(s.route)
		s.stopWatching()
		f.departed++
		f.changed.Broadcast()
	}
}

func (s *subscription) serveReport(request *rpc.Incoming, m report) error {
	s.update(func() {
		for _, d := range s.unsettled {
			if d.sequence == m.delivery {
				d.markTaken(m.taken)
			}
		}
		s.starved = s.starved || m.starved && m.received == s.sent
		s.resumed = max(s.resumed, m.recalled)
		s.workerSet = max(s.workerSet, m.workerSet)
	})
	methodReport.Answer(request, call.None{})
	return nil
}

func (s *subscription) serveLeave(request *rpc.Incoming, _ call.None) error {
	s.update(func() {
		s.leaveCalls = append(s.leaveCalls, request)
		s.leave(errReaderClosed)
	})
	return nil
}
