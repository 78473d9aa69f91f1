package feed

import (
	"context"
	"slices"
	"sync"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// A finished feed gives a reader nothing but its end. That is right for a trainer who comes late.
// One who has had that end before wants the next epoch, which the worker may not serve yet.

const (
	// briefly bounds a wait for something that may never come.
	briefly = 3 * time.Second
	// keptEnds is how many names a node remembers the ends of.
	keptEnds = 1024
)

// ends is the feeds whose ends a node's users have had, by what they asked for.
type ends struct {
	mu     sync.Mutex
	feeds  map[opening]map[string]identity // by address
	oldest []opening
}

func (e *ends) of(o opening) map[identity]bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	seen := map[identity]bool{}
	for _, feed := range e.feeds[o] {
		seen[feed] = true
	}
	return seen
}

// note needs the reader's lock.
func (e *ends) note(r *Reader) {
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

func (r *Reader) briefWait() time.Duration {
	if r.connectTimeout < 0 {
		return briefly
	}
	return min(r.connectTimeout, briefly)
}

var errSameFeed = status.Errorf(status.NotFound, "the worker still serves the feed that has ended")

// awaitNextFeed waits briefly while the worker has a feed whose end the user has had. It does
// not subscribe, since the worker would count each attempt as another reader.
func (w *worker) awaitNextFeed() {
	r := w.reader
	if len(r.endsSeen) == 0 {
		return
	}
	// Whatever else goes wrong, subscribing will meet it too.
	_ = w.retry(r.briefWait(), func(ctx context.Context) error {
		peer, err := r.service.hub.Dial(ctx, w.address)
		if err != nil {
			return nil
		}
		defer peer.Release()
		reply, err := peer.Call(ctx, rpc.Request{Method: methodIdentify, Message: rpc.Message{Body: encode((*text)(&r.name))}})
		reply.Release()
		var feed identity
		if err == nil && decode(wire.NewReader(reply.Body), &feed) == nil && r.endsSeen[feed] {
			return errSameFeed
		}
		return nil
	})
}

func (s *Service) serveIdentify(request *rpc.Incoming) {
	request.Release()
	var name text
	var f *Feed
	err := decode(wire.NewReader(request.Body), &name)
	if err == nil {
		f, err = s.find(string(name))
	}
	if err != nil {
		request.Fail(err)
		return
	}
	request.Reply(rpc.Message{Body: encode(&f.id)})
}

// noteReread needs the lock.
func (w *worker) noteReread() {
	r := w.reader
	w.reread = true
	r.service.meters.rereads.Add(1)
	r.mu.later(func() {
		r.service.hub.Log().Warn("a feed is read again after its end, and has no batches", "feed", r.name, "worker", w.address)
	})
}
