package feed

import (
	"slices"

	"podlink/engine/internal/timers"
)

// group gives each batch to one of its readers. They are all the readers of a
// first-come-first-served feed, or those of one trainer at a cross-trainer feed.
//
// Its readers see the end only when users have taken every batch. recall.go says
// why that cannot deadlock.
type group struct {
	backlog
	readers   []*subscription
	unsettled int // batches that are out at readers
	// recallAlarm spaces the recalls. expiryAlarm drops the backlog of a trainer who does not
	// come back, since that memory is outside the cache's budget.
	recallAlarm, expiryAlarm *alarm
}

func newGroup(f *Feed, trainer string) *group {
	g := new(group)
	g.backlog = backlog{feed: f, trainer: trainer, policy: g}
	g.recallAlarm = newAlarm(&f.mu, timers.FeedRecall, g.recallForStarved, f.service.logBug)
	g.expiryAlarm = newAlarm(&f.mu, timers.FeedResume, g.expire, f.service.logBug)
	return g
}

func (g *group) join(s *subscription) error {
	g.readers = append(g.readers, s)
	g.expiryAlarm.stop()
	return nil
}

func (g *group) left(s *subscription, _ error) {
	g.readers = slices.DeleteFunc(g.readers, func(other *subscription) bool { return other == s })
}

func (g *group) settled(_ *subscription, d *sent) {
	g.unsettled -= len(d.elements)
	if d.taken > 0 {
		for _, s := range g.readers {
			s.fruitlessRecalls = 0
		}
	}
	g.feed.release(d.elements[:d.taken])
	g.putBack(d.elements[d.taken:])
}

func (g *group) exhausted() bool { return g.final != nil && len(g.queue) == 0 && g.unsettled == 0 }

func (g *group) advance() {
	next := g.nextReader()
	for ; next != nil && len(g.queue) > 0; next = g.nextReader() {
		elements := g.pop(next.fitting(g.queue, 1, next.credit))
		g.unsettled += len(elements)
		next.send(header{missed: g.missed}, elements)
	}
	switch {
	case g.exhausted():
		m := endingOf(g.final)
		m.missed = g.missed
		for len(g.readers) > 0 {
			g.readers[0].end(m)
		}
	case next != nil:
		g.want(next.credit)
		if next.starved && g.unsettled > 0 {
			g.recallForStarved()
		}
	case len(g.queue) == 0 && len(g.readers) == 0 && g.trainer == "":
		g.want(1) // to learn whether the last reader took the last batch
	default:
		g.want(0)
	}
	if g.trainer != "" && len(g.readers) == 0 && len(g.queue) > 0 {
		g.expiryAlarm.set()
	}
}

// nextReader returns the reader to send to next, or nil if none has room.
func (g *group) nextReader() (best *subscription) {
	for _, s := range g.readers {
		if s.hasRoom() && (best == nil || comesBefore(s, best)) {
			best = s
		}
	}
	return best
}

// comesBefore prefers a starved reader, then one with fewer deliveries, then the one served longest ago.
func comesBefore(a, b *subscription) bool {
	switch {
	case a.starved != b.starved:
		return a.starved
	case len(a.unsettled) != len(b.unsettled):
		return len(a.unsettled) < len(b.unsettled)
	}
	return a.lastSent.Before(b.lastSent)
}

func (g *group) expire() {
	g.missed += int64(len(g.queue))
	g.feed.release(g.pop(len(g.queue)))
}

func (g *group) discard() {
	g.recallAlarm.stop()
	g.expiryAlarm.stop()
	if len(g.queue) > 0 {
		g.feed.release(g.pop(len(g.queue)))
		g.final = nil // it was not read to its end
	}
}
