package dataset

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/backoff"
	"podlink/engine/internal/delivery"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

const (
	// keptLosses bounds ReaderStats.LastLosses.
	keptLosses = 16
	// maxOrders bounds those that a worker has not answered, well within the calls of a link.
	maxOrders = 2048
)

var errBroken = status.Errorf(status.Unavailable, "its connection broke")

// workerState is where a reader stands with one address.
type workerState string

const (
	connecting  workerState = "connecting"
	reading     workerState = "reading"
	away        workerState = "away" // its connection is broken, and its session may yet go on
	refused     workerState = "refused"
	disagreeing workerState = "disagreeing"
	delegating  workerState = "delegating" // other addresses stand for it
)

// worker is one address of a reader, across restarts of the node there. The data set's lock guards it.
type worker struct {
	dataset *Dataset
	address string
	ctx     context.Context //nolint:containedctx // ends its goroutine
	stop    context.CancelFunc
	// children are the addresses of a host name, or the ports that the node delegates to.
	children              []*worker
	delegates, isDelegate bool

	state workerState
	err   error // why it is not reading
	// These are of the data set that it served last. leave ends the wait for its connection to break.
	session *rpc.Session
	served  uint64
	threads int
	leave   context.CancelFunc
	loss    *loss // the break that it has not come back from

	// It has that many orders, owed batches and open splits. If it is reserved it gets no more orders.
	orders, owed, streams int
	reserved              bool
	newcomer              bool   // it has joined and may need splits
	placed                uint64 // Dataset.placed as of its latest attempt
	// since is its latest answer, or the order that ended its idleness. That answer took latency, and
	// lastPace for each batch. A batch takes about pace.
	since                   time.Time
	latency, lastPace, pace time.Duration

	batches  int64
	spent    time.Duration
	joinedAt time.Duration // on the data set's clock of reading
}

// isFull reports whether the worker must answer before it gets another order.
func (w *worker) isFull() bool { return w.reserved || w.orders >= maxOrders }

func (w *worker) setState(state workerState, err error) {
	d := w.dataset
	if w.state == disagreeing {
		d.dissenters--
	}
	if state == disagreeing {
		d.dissenters++
	}
	if d.usable = slices.DeleteFunc(d.usable, func(other *worker) bool { return other == w }); state == reading {
		d.usable, d.aloneSince, d.aloneLogged = append(d.usable, w), time.Time{}, false
	}
	w.state, w.err = state, err
}

// update is Dataset.update, but does nothing once the worker is removed.
func (w *worker) update(change func()) {
	w.dataset.update(func() {
		if w.ctx.Err() == nil {
			change()
		}
	})
}

// run is the worker's goroutine. It looks for the data set at the address for as long as that is in the list.
func (w *worker) run() {
	defer status.Recover(func(bug error) { w.update(func() { w.setState(refused, bug) }) })
	visit := w.visit
	if host, _, _ := net.SplitHostPort(w.address); host != "localhost" && !w.isDelegate {
		if _, err := netip.ParseAddr(host); err != nil {
			visit = w.lookUp
		}
	}
	// A dial tries until its limit, and only then says why it failed. So the first limit is short.
	var pause backoff.Backoff
	for limit := timers.DatasetLookup; w.ctx.Err() == nil; {
		ctx, stop := context.WithTimeout(w.ctx, limit)
		used, err := visit(ctx)
		if ctx.Err() != nil && !used {
			limit = min(2*limit, timers.Handshake)
		}
		stop()
		if err != nil {
			w.update(func() { w.noteFailure(err) })
		}
		switch {
		case used:
			pause.Reset()
			pause.Wait(w.ctx)
		case err != nil && delivery.IsTransient(err):
			pause.Wait(w.ctx)
		default:
			select {
			case <-time.After(timers.DatasetLookup):
			case <-w.ctx.Done():
			}
		}
	}
}

func (w *worker) noteFailure(err error) {
	d := w.dataset
	if delivery.IsTransient(err) {
		w.setState(connecting, err)
		return
	}
	if w.state != refused {
		d.mu.Later(func() {
			d.service.hub.Log().Warn("a worker cannot be used", "dataset", d.name, "worker", w.address, "error", err)
		})
	}
	w.setState(refused, err)
}

// lookUp gives a host name a child for each of its addresses. If that fails, the children stay.
func (w *worker) lookUp(ctx context.Context) (used bool, _ error) {
	found, err := w.dataset.service.resolve(ctx, w.address)
	if err != nil {
		return false, err
	}
	addresses := make([]string, len(found))
	for i, at := range found {
		addresses[i] = at.String()
	}
	w.update(func() {
		w.setState(delegating, nil)
		w.setChildren(addresses)
	})
	return false, nil
}

// visit asks the node what it serves. If that is the data set, it returns only when that is gone.
func (w *worker) visit(ctx context.Context) (used bool, _ error) {
	d := w.dataset
	session, err := d.service.hub.Connect(ctx, w.address)
	if err != nil {
		return false, err
	}
	defer session.Peer().Release()
	connection, err := session.Connection(ctx)
	if err != nil {
		return false, err
	}
	asking, stop := syncx.Join(ctx, connection)
	m, err := methodDescribe.Call(asking, session, d.name)
	stop()
	if err != nil && connection.Err() != nil {
		err = errBroken
	}
	if err != nil {
		return false, err
	}
	staying, leave := context.WithCancel(w.ctx)
	defer leave()
	var state workerState
	w.update(func() { state = w.consider(session, m, leave) })
	if state == reading {
		w.watch(staying, session, connection)
	}
	if state == disagreeing { // it stops the reader, so its end must be seen at once
		select {
		case <-connection.Done():
			return true, errBroken
		case <-time.After(timers.DatasetLookup):
		case <-staying.Done():
		}
	}
	return state == reading || state == disagreeing, nil
}

// consider takes an offer in, and returns the worker's new state.
func (w *worker) consider(session *rpc.Session, m offer, leave context.CancelFunc) workerState {
	d := w.dataset
	var delegates []string
	host, _, _ := net.SplitHostPort(w.address)
	for _, port := range m.ports {
		if !w.isDelegate { // or a loop would never end
			delegates = append(delegates, net.JoinHostPort(host, strconv.Itoa(int(port))))
		}
	}
	w.delegates = true
	w.setChildren(delegates)
	if m.served != 0 && d.spec == nil {
		d.spec, d.specFrom, d.gatherUntil = &m.spec, w.address, time.Now().Add(timers.DatasetGather)
	}
	switch {
	case m.served == 0:
		w.setState(delegating, nil)
	case m.spec != *d.spec && w.address == d.specFrom:
		w.setState(disagreeing, status.Errorf(status.FailedPrecondition,
			"its workers disagree: %q served it with %v, but has come back with %v", w.address, *d.spec, m.spec))
	case m.spec != *d.spec:
		w.setState(disagreeing, status.Errorf(status.FailedPrecondition,
			"its workers disagree: %q serves it with %v, but %q with %v", d.specFrom, *d.spec, w.address, m.spec))
	case slices.ContainsFunc(d.usable, func(other *worker) bool { return other.served == m.served }):
		w.setState(delegating, nil) // one node has several addresses
	default:
		if w.session == nil {
			w.joinedAt = d.reading.Total(time.Now())
		}
		if w.loss != nil && w.served == m.served {
			w.loss.cleared = true // it was only out of reach
		}
		w.session, w.served, w.threads, w.leave, w.loss = session, m.served, m.threads, leave, nil
		w.pace, w.lastPace = 0, 0
		w.setState(reading, nil)
		if w.newcomer = m.spec.Splits; w.newcomer {
			d.checkLater()
		}
	}
	return w.state
}

// watch follows the connections of a session, until that ends or ctx does. A break is acted on at once,
// since another worker can make the batches long before the session would be given up.
func (w *worker) watch(ctx context.Context, session *rpc.Session, connection context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-connection.Done():
		}
		w.update(func() { w.noteBreak(session) })
		if !session.Peer().Link().AwaitReturn(ctx) && session.Err() == nil && ctx.Err() == nil {
			w.update(func() {
				w.confirmLoss(status.Errorf(status.Unavailable, "its connection broke, and it does not answer"))
			})
		}
		var err error
		if connection, err = session.Connection(ctx); err != nil {
			w.update(func() { w.noteEnd(session) })
			return
		}
		w.update(func() {
			if w.state == away {
				w.loss.cleared, w.loss = true, nil
				w.setState(reading, nil)
			}
		})
	}
}

// noteBreak charges the break of a connection to what the worker owes.
func (w *worker) noteBreak(session *rpc.Session) {
	if w.state != reading || w.session != session {
		return
	}
	w.loss = &loss{address: w.address, at: time.Now()}
	w.setState(away, errBroken)
	for t := range w.dataset.tracks {
		for _, a := range t.attempts {
			if a.worker == w {
				a.charge(w.loss)
			}
		}
	}
}

// confirmLoss tells the user of a break that was no passing one.
func (w *worker) confirmLoss(cause error) {
	d := w.dataset
	if w.loss == nil || w.loss.confirmed || w.loss.cleared {
		return
	}
	w.loss.confirmed = true
	text := status.Annotate(cause, "read data set %q: worker %q was lost, and others make what it owed", d.name, w.address).Error()
	d.losses++
	d.lastLosses = append(d.lastLosses[max(0, len(d.lastLosses)+1-keptLosses):], text)
	d.service.meters.workersLost.Add(1)
	d.mu.Later(func() {
		d.service.hub.Log().Warn("lost a worker", "dataset", d.name, "worker", w.address, "error", cause)
	})
}

// noteEnd follows the end of a session.
func (w *worker) noteEnd(session *rpc.Session) {
	if w.state != away {
		return
	}
	if errors.Is(session.Err(), fabric.ErrPeerClosed) {
		w.loss.cleared = true
	}
	w.confirmLoss(session.Err())
	w.setState(connecting, session.Err())
	w.dropAttempts()
}

// withdrawn follows an order that was refused. The worker may serve the name anew.
func (w *worker) withdrawn(a *attempt, why error) {
	if w.state != reading || w.session != a.session || w.served != a.target.served {
		return
	}
	w.setState(connecting, why)
	w.leave()
	for t := range w.dataset.tracks {
		for _, other := range slices.Clone(t.attempts) {
			if other.worker == w {
				if other.refused = true; other.orders == 0 {
					other.drop()
				}
			}
		}
	}
}

func (w *worker) dropAttempts() {
	for t := range w.dataset.tracks {
		for _, a := range slices.Clone(t.attempts) {
			if a.worker == w {
				a.drop()
			}
		}
	}
}
