package feed

import (
	"cmp"
	"context"
	"time"

	"podlink/engine/internal/backoff"
	"podlink/engine/internal/call"
	"podlink/engine/internal/delivery"
	"podlink/engine/internal/random"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// workerState is where a reader stands with one address.
type workerState string

const (
	connecting workerState = "connecting"
	reading    workerState = "reading"
	absent     workerState = "absent" // still looked for, but not waited for
	done       workerState = "finished"
	faulty     workerState = "failed"
)

// worker is one address of a reader, across restarts of the node there. The
// reader's lock guards it.
type worker struct {
	reader  *Reader
	address string
	state   workerState
	// upstream is the latest subscription.
	upstream *upstream
	// err is why the worker is absent or faulty, and loss why the latest subscription
	// broke off. lostEarlier is the first loss that turned out to be for good.
	err, loss, lostEarlier error
	taken                  int64
	reread                 bool
	// By the reader's elapsed time: when it first answered, and when the user last finished one of its deliveries.
	joinedAt, lastTakenAt time.Duration
}

func (w *worker) describe(err error) error {
	return status.Annotate(err, "read feed %q from %q", w.reader.name, w.address)
}

// start is the goroutine of an address that the user gave, which may stand for several workers.
func (w *worker) start() {
	defer status.Recover(func(bug error) { w.giveUp(faulty, bug) })
	if w.keepTrying(w.resolve) {
		w.keepSubscribed()
	}
}

// keepSubscribed keeps a subscription going until the feed there ends or the reader does.
func (w *worker) keepSubscribed() {
	defer status.Recover(func(bug error) { w.giveUp(faulty, bug) })
	w.awaitNextFeed()
	for again := true; again; {
		var u *upstream
		subscribe := func(ctx context.Context) (err error) {
			u, err = w.subscribe(ctx)
			return err
		}
		if !w.keepTrying(subscribe) {
			return
		}
		again = w.awaitEnd(u)
		u.session.Peer().Release()
	}
}

// keepTrying repeats a step, and reports whether it succeeded. Past the connect time-out the worker
// counts as absent, and is still looked for.
func (w *worker) keepTrying(step func(context.Context) error) bool {
	r := w.reader
	for timeout := r.connectTimeout; r.ctx.Err() == nil; timeout = -1 {
		timedOut, err := backoff.Retry(r.ctx, timeout, delivery.IsTransient, step)
		if timedOut && status.CodeOf(err) != status.NotFound {
			err = status.Errorf(status.Unavailable, "no worker answered within %v; check the address, or allow more time: %v", timeout, err)
		}
		switch {
		case err == nil:
			return true
		case delivery.IsTransient(err) && r.lockstep == nil:
			w.giveUp(absent, err)
		default:
			w.giveUp(faulty, err)
			return false
		}
	}
	return false
}

// subscribe connects and opens a subscription. The caller releases the peer of its session.
func (w *worker) subscribe(ctx context.Context) (*upstream, error) {
	session, err := w.reader.service.hub.Connect(ctx, w.address)
	if err != nil {
		return nil, err
	}
	u, err := w.open(session)
	if err != nil {
		session.Peer().Release()
	}
	return u, err
}

// open asks for a subscription. It needs no deadline, since a silent worker loses its session.
func (w *worker) open(session *rpc.Session) (*upstream, error) {
	r := w.reader
	u := &upstream{route: route{session, random.Uint64()}, worker: w, complete: make(chan struct{}), early: map[uint64]*arrival{}}
	if err := r.service.upstreams.add(u.route, u); err != nil {
		return nil, err
	}
	m := r.opening
	m.id = u.id
	// Batches may come before the answer does. So Close waits for it, and a late one leads to leave.
	r.mu.Lock()
	r.awaited++
	r.mu.Unlock()
	answer := make(chan error, 1)
	pending := methodOpen.Start(session, m, call.Options{}, func(feed identity, err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if err == nil {
			u.feed = feed
			w.setUpstream(u)
		}
		r.noteAnswer()
		answer <- err
	})
	var err error
	select {
	case err = <-answer:
	case <-r.ctx.Done():
		pending.Cancel()
		err = status.FromContext(r.ctx)
	}
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		u.retire()
		r.service.upstreams.remove(u.route)
		return nil, err
	}
	return u, nil
}

func (w *worker) setUpstream(u *upstream) {
	r := w.reader
	// A worker that was only out of reach has kept all that this reader had not taken.
	if earlier := w.upstream; earlier != nil && earlier.feed == u.feed {
		r.missed -= min(earlier.missed, u.missed)
		u.missed = max(earlier.missed, u.missed)
	} else {
		w.lostEarlier = cmp.Or(w.lostEarlier, w.loss)
	}
	if w.upstream == nil {
		w.joinedAt = r.elapsed.Total(time.Now())
	}
	w.upstream, w.state, w.err, w.loss = u, reading, nil, nil
	if r.final != nil {
		r.leave(u)
	} else if r.lockstep != nil {
		r.lockstep.begin()
	}
	r.changed.Broadcast()
}

// awaitEnd waits for a subscription to be over, and reports whether to make another.
func (w *worker) awaitEnd(u *upstream) (again bool) {
	r := w.reader
	defer r.service.upstreams.remove(u.route)
	select {
	case <-u.complete:
	case <-u.session.Context().Done():
	case <-r.ctx.Done():
	}
	switch complete := w.recordEnd(u); {
	case r.ctx.Err() != nil:
		return false
	case !complete && r.lockstep != nil:
		r.lockstep.agree(u, u.session.Err())
		return false
	default:
		return r.lockstep == nil && (!complete || u.ending.kind == withdrawn)
	}
}

// recordEnd records how a subscription ended, and reports whether the worker announced that end.
func (w *worker) recordEnd(u *upstream) (complete bool) {
	r := w.reader
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.changed.Broadcast()
	complete = u.isComplete()
	switch {
	case r.ctx.Err() != nil: // the reader has stopped
	case !complete && r.lockstep != nil:
		u.retired, w.state = true, absent
	case !complete:
		u.retire() // if the worker is alive, it gives these batches to others
		r.noteLoss(w, u.session.Err())
	case u.ending.kind == withdrawn:
		r.noteLoss(w, u.ending.err)
	case u.ending.kind == finished:
		u.noteMissed(u.ending.missed)
		w.state = done
		if r.endsSeen[u.feed] {
			w.noteReread()
		}
	default:
		w.state, w.err = faulty, u.failure()
		r.queueError(w.err)
	}
	return complete
}

// giveUp records that the reader waits for this worker no longer, and why.
func (w *worker) giveUp(state workerState, why error) {
	r := w.reader
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.changed.Broadcast()
	switch {
	case r.ctx.Err() != nil:
		return
	case state == absent && w.loss != nil: // the loss is recorded already
	case state == absent && r.allowLost:
		r.noteLoss(w, why)
	default:
		w.err = w.describe(why)
		r.queueError(w.err)
	}
	w.state = state
}

// noteLoss records that a worker was lost before its end.
func (r *Reader) noteLoss(w *worker, cause error) {
	w.loss = status.Annotate(cause, "read feed %q: worker %q was lost, and any batches that it still had", r.name, w.address)
	if r.lockstep == nil {
		w.state = connecting
	} else {
		w.state = absent
	}
	r.warnOfLoss(w.address, w.loss)
}

func (r *Reader) warnOfLoss(address string, loss error) {
	r.losses++
	r.lastLosses = append(r.lastLosses[max(0, len(r.lastLosses)+1-keptLosses):], loss.Error())
	r.service.meters.workersLost.Add(1)
	r.mu.Later(func() { r.service.hub.Log().Warn("lost a worker", "feed", r.name, "worker", address, "error", loss) })
}
