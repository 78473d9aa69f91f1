package dataset

import (
	"context"
	"slices"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/internal/delivery"
	"podlink/engine/internal/random"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// attempt is one worker's work on a track: one order for a run, or a stream of them for a split.
type attempt struct {
	track   *track
	worker  *worker
	session *rpc.Session
	target  target
	wanted  context.Context //nolint:containedctx // it spans all orders
	cancel  context.CancelFunc

	// orders are not answered yet, and ask for owed batches.
	orders, owed int
	// deaths is the track's count at the latest order, and alone says that its worker has no other.
	deaths int
	alone  bool
	// greeted says that the worker was still alive when it was given such an order.
	greeted bool
	// refused says that the worker takes no more orders, and dropped that the track wants none.
	refused, dropped bool
	lateness
}

func (t *track) addAttempt(w *worker) *attempt {
	d := t.dataset()
	a := &attempt{track: t, worker: w, session: w.session, target: target{served: w.served}}
	a.wanted, a.cancel = context.WithCancel(context.Background())
	if t.split >= 0 {
		a.target.stream = random.Uint64() | 1
		w.streams++
	}
	if len(t.attempts) > 0 || t.deaths() > 0 {
		d.reasked++
		d.service.meters.reasked.Add(1)
	}
	if slices.ContainsFunc(t.attempts, func(other *attempt) bool { return other.late }) {
		t.hedges++
	}
	d.placed++
	w.placed = d.placed
	t.attempts = append(t.attempts, a)
	return a
}

// inReach reports whether the attempt can be given orders.
func (a *attempt) inReach() bool {
	w := a.worker
	return !a.refused && w.state == reading && w.session == a.session && w.served == a.target.served
}

// order asks for up to count batches.
func (a *attempt) order(count int, alone bool, now time.Time) {
	t, w, d := a.track, a.worker, a.track.dataset()
	m := order{target: a.target, epoch: t.pass.start.epoch, index: t.split, from: t.next}
	if t.split < 0 {
		m.index, m.stride = t.pass.indexAt(t.next), int64(d.options.WorldSize)
	}
	m.keys.elements, m.count = t.pass.keysOf(t, count)
	m.keys.pool = d.keyPool
	if w.owed == 0 {
		w.since = now
	}
	w.orders++
	w.owed += m.count
	if a.orders == 0 {
		a.startClock(now)
	}
	a.orders++
	a.owed += m.count
	a.deaths, a.alone, a.blocked, w.reserved = t.deaths(), alone, false, alone
	d.checkLater()
	send := func() {
		defer releaseElements(m.keys.elements)
		methodOrder.Start(a.session, m, call.Options{Wanted: a.wanted}, func(reply made, err error) { a.settle(&m, reply, err) })
	}
	if a.greeted = false; alone {
		d.mu.Later(func() { a.greet(send) })
	} else {
		d.mu.Later(send)
	}
}

// greet finds out whether the worker is alive, and then sends its order. Workers that are killed together
// are missed one after another, and would otherwise seem to die in turn.
func (a *attempt) greet(send func()) {
	d := a.track.dataset()
	methodDescribe.Start(a.session, d.name, call.Options{Wanted: a.wanted}, func(_ offer, err error) {
		d.mu.Lock()
		defer d.mu.Unlock()
		a.greeted = err == nil
		d.mu.Later(send)
	})
}

// open checks an answer against its order, and unpacks it.
func (a *attempt) open(m *order, reply *made) (*arrival, error) {
	parcel := &reply.batches
	got := &arrival{position: reply.position, buffers: parcel.buffers, end: reply.end, failure: reply.failure, from: a.worker.address}
	err := delivery.Own(a.session, parcel.buffers, false)
	if err == nil {
		got.batches, err = parcel.open()
	}
	isEmpty := len(got.batches) == 0 && got.failure == nil
	if err == nil && (len(got.batches) > m.count || m.stream == 0 && (got.position != m.from || got.end || isEmpty)) {
		err = invalid("malformed message: %d batches at %d do not answer an order of %d at %d", len(got.batches), got.position, m.count, m.from)
	}
	if err != nil {
		memory.ReleaseAll(parcel.buffers)
		return nil, err
	}
	return got, nil
}

// settle takes in the outcome of an order. It takes the lock.
func (a *attempt) settle(m *order, reply made, err error) {
	var got *arrival
	if err == nil {
		got, err = a.open(m, &reply)
	}
	t, w := a.track, a.worker
	d, now := t.dataset(), time.Now()
	d.update(func() {
		if err != nil && a.session.Err() != nil {
			w.noteBreak(a.session) // before the attempt forgets what it was owed
		}
		a.orders--
		a.owed -= m.count
		w.orders--
		w.owed -= m.count
		w.reserved = w.reserved && w.owed > 0
		if err == nil {
			d.measure(w, got, &reply, now)
		}
		switch {
		case a.dropped:
			if err == nil {
				d.mu.Later(func() { memory.ReleaseAll(got.buffers) })
			}
			a.closeStream()
		case err == nil:
			a.deliver(got, now)
		case a.session.Err() != nil || status.CodeOf(err) == status.NotFound:
			a.refused = true
			w.withdrawn(a, err)
		default:
			t.failure = status.Annotate(delivery.Permanent(err), "%s could not be had from worker %q", t.name(t.next), w.address)
			t.stopWork()
		}
		if a.refused && a.orders == 0 {
			a.drop()
		}
	})
}

// deliver passes an arrival to the track, and drops the attempts that it has outrun.
func (a *attempt) deliver(got *arrival, now time.Time) {
	t, before := a.track, a.track.next
	caughtUp := len(got.batches) > 0
	a.noteAnswer(now)
	t.receive(got)
	older := true
	for _, other := range slices.Clone(t.attempts) {
		older = older && other != a
		if t.split < 0 || older && caughtUp || other != a && t.next > before && !a.late && !a.yielding {
			other.drop()
		}
	}
}

// drop ends the attempt, and cancels its orders.
func (a *attempt) drop() {
	if a.dropped {
		return
	}
	t := a.track
	a.dropped = true
	t.attempts = slices.DeleteFunc(t.attempts, func(other *attempt) bool { return other == a })
	t.dataset().mu.Later(a.cancel)
	if t.split >= 0 {
		a.worker.streams--
	}
	a.closeStream()
}

// closeStream waits for the last answer, since an order that came later would open the stream again.
func (a *attempt) closeStream() {
	if a.target.stream != 0 && a.orders == 0 {
		a.track.dataset().mu.Later(func() { methodDrop.Post(a.session, a.target) })
	}
}
