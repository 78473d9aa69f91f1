package feed

import (
	"context"
	"slices"
	"sync"
	"time"

	"podlink/engine/internal/backoff"
	"podlink/engine/internal/call"
	"podlink/engine/internal/delivery"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// A finished feed gives a reader nothing but its end. That is right for a trainer who comes late.
// A trainer who has seen that end before wants the next epoch, which the worker may not serve yet.

// keptEnds is how many names a node remembers the ends of.
const keptEnds = 1024

// endHistory remembers which feeds a node's users have read to their end, by what they asked for.
type endHistory struct {
	mu     sync.Mutex
	feeds  map[opening]map[string]identity // by address
	oldest []opening
}

// of returns the feeds that readers with the same request have read to their end.
func (e *endHistory) of(o opening) map[identity]bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	seen := map[identity]bool{}
	for _, feed := range e.feeds[o] {
		seen[feed] = true
	}
	return seen
}

// note records the feeds that a reader has finished. It needs the reader's lock.
func (e *endHistory) note(r *Reader) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.feeds == nil {
		e.feeds = map[opening]map[string]identity{}
	}
	if e.feeds[r.opening] == nil {
		e.feeds[r.opening], e.oldest = map[string]identity{}, append(e.oldest, r.opening)
	}
	for _, w := range r.workers {
		if w.state == done {
			e.feeds[r.opening][w.address] = w.upstream.feed
		}
	}
	if len(e.oldest) > keptEnds {
		delete(e.feeds, e.oldest[0])
		e.oldest = slices.Delete(e.oldest, 0, 1)
	}
}

// briefWait bounds a wait for something that may never come.
func (r *Reader) briefWait() time.Duration {
	if r.connectTimeout < 0 {
		return timers.FeedBriefWait
	}
	return min(r.connectTimeout, timers.FeedBriefWait)
}

var errSameFeed = status.Errorf(status.NotFound, "the worker still serves the feed that has ended")

// awaitNextFeed waits briefly while the worker still serves a feed that this node has read to its end.
// It does not subscribe, since the worker would count each attempt as another reader.
func (w *worker) awaitNextFeed() {
	r := w.reader
	if len(r.endsSeen) == 0 {
		return
	}
	// Whatever else goes wrong, subscribing will meet it too.
	_, _ = backoff.Retry(r.ctx, r.briefWait(), delivery.IsTransient, func(ctx context.Context) error {
		peer, err := r.service.hub.Dial(ctx, w.address)
		if err != nil {
			return nil
		}
		defer peer.Release()
		feed, err := call.Retry(ctx, peer, false, func(s *rpc.Session) (identity, error) { return methodIdentify.Call(ctx, s, r.name) })
		if err == nil && r.endsSeen[feed] {
			return errSameFeed
		}
		return nil
	})
}

func (s *Service) serveIdentify(_ *rpc.Session, name string) (identity, error) {
	f, err := s.find(name)
	if err != nil {
		return 0, err
	}
	return f.id, nil
}

// noteReread warns that the user got nothing from a feed because it had been read to its end before.
func (w *worker) noteReread() {
	r := w.reader
	w.reread = true
	r.service.meters.rereads.Add(1)
	r.mu.Later(func() {
		r.service.hub.Log().Warn("a feed is read again after its end, and has no batches", "feed", r.name, "worker", w.address)
	})
}
