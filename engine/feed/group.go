package feed

import (
	"slices"

	"podlink/engine/internal/timers"
)

// group gives each batch to one of its readers. It is all the readers of a
// first-come-first-served feed, or those of one trainer at a cross-trainer feed.
//
// Its readers see the end only when users have taken every batch. recall.go says
// why that cannot deadlock.
type group struct {
	supply
	readers        []*subscription
	unsettled      int // batches
	recall, expiry *alarm
}

func newGroup(f *Feed, trainer string) *group {
	g := new(group)
	g.supply = supply{feed: f, trainer: trainer, policy: g}
	g.recall = newAlarm(&f.mu, timers.FeedRecall, g.relieveHunger, f.service.logBug)
	g.expiry = newAlarm(&f.mu, timers.FeedResume, g.expire, f.service.logBug)
	return g
}

func (g *group) join(s *subscription) error {
	g.readers = append(g.readers, s)
	g.expiry.stop()
	return nil
}

func (g *group) left(s *subscription, _ error) {
	g.readers = slices.DeleteFunc(g.readers, func(other *subscription) bool { return other == s })
}

func (g *group) settled(_ *subscription, d *delivery) {
	g.unsettled -= len(d.elements)
	if d.taken > 0 {
		for _, s := range g.readers {
			s.vainRecalls = 0
		}
	}
	g.feed.release(d.elements[:d.taken])
	g.putBack(d.elements[d.taken:])
}

func (g *group) exhausted() bool { return g.final != nil && len(g.queue) == 0 && g.unsettled == 0 }

func (g *group) advance() {
	next := g.neediest()
	for ; next != nil && len(g.queue) > 0; next = g.neediest() {
		elements := g.pop(next.fitting(g.queue, 1, next.appetite))
		g.unsettled += len(elements)
		next.send(label{missed: g.missed}, elements)
	}
	switch {
	case g.exhausted():
		m := endingOf(g.final)
		m.missed = g.missed
		for len(g.readers) > 0 {
			g.readers[0].end(m)
		}
	case next != nil:
		g.want(next.appetite)
		if next.hungry && g.unsettled > 0 {
			g.relieveHunger()
		}
	case len(g.queue) == 0 && len(g.readers) == 0 && g.trainer == "":
		g.want(1) // to learn whether the last reader took the last batch
	default:
		g.want(0)
	}
	if g.trainer != "" && len(g.readers) == 0 && len(g.queue) > 0 {
		g.expiry.set()
	}
}

// neediest returns the reader to send to next, or nil if none has room.
func (g *group) neediest() (best *subscription) {
	for _, s := range g.readers {
		if s.hasRoom() && (best == nil || needier(s, best)) {
			best = s
		}
	}
	return best
}

func needier(a, b *subscription) bool {
	switch {
	case a.hungry != b.hungry:
		return a.hungry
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
	g.recall.stop()
	g.expiry.stop()
	if len(g.queue) > 0 {
		g.feed.release(g.pop(len(g.queue)))
		g.final = nil // it was not read to its end
	}
}
