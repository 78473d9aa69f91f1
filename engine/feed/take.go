package feed

import (
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/status"
	"podlink/engine/tensor"
)

// reportEachUpTo is the largest credit at which a reader reports every batch as it is taken.
// Batches that the worker has not heard of are repeated if the trainer is killed, but a user
// with more credit is too fast for a call each, and reports once in a period.
const reportEachUpTo = 16

// slot is a batch in line for the user.
type slot struct {
	arrival *arrival
	index   int
}

func (s slot) batch() tensor.Batch { return s.arrival.batches[s.index] }

// Next waits for a batch, which the caller must release. It returns ErrEnd at a clean
// end. After an error of one worker it may be called again to go on with the others,
// and the end is then that error too. A context that ends takes nothing.
func (r *Reader) Next(ctx context.Context) (tensor.Batch, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.await(ctx, 1); err != nil {
		return tensor.Batch{}, err
	}
	batch := r.ready[0].batch().Retain()
	r.shown = 0
	r.takeFirst()
	return batch, nil
}

// Peek is Next for a binding to which calls are dear. It returns one batch or many, to
// be released, and takes none: call Take before passing each of them on.
func (r *Reader) Peek(ctx context.Context) ([]tensor.Batch, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.shown = 0
	if err := r.await(ctx, r.pace.appetite); err != nil {
		return nil, err
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		// The caller may have peeked again since, and must not take what this one shows.
		return nil, r.interrupted(ctx)
	}
	next := r.ready[:min(len(r.ready), r.pace.appetite)]
	batches, total := make([]tensor.Batch, 0, len(next)), 0
	for _, s := range next {
		if total += weight(s.batch()); len(batches) > 0 && total > maxDeliveryWeight {
			break
		}
		batches = append(batches, s.batch().Retain())
	}
	r.shown, r.shownAt = len(batches), time.Now()
	return batches, nil
}

// Take takes the next batch of the latest Peek. If it returns false, the remaining ones
// must not be used, since they may have gone to another reader. It never waits.
func (r *Reader) Take() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.shownAt.IsZero() {
		r.pace.decoding, r.shownAt = time.Since(r.shownAt), time.Time{}
	}
	if r.shown == 0 || r.final != nil {
		return false
	}
	r.shown--
	r.takeFirst()
	return true
}

// await returns nil once a batch is ready.
func (r *Reader) await(ctx context.Context, wanted int) error {
	for r.final == nil {
		if r.lockstep != nil {
			r.lockstep.merge(wanted)
		}
		if err := r.nextComplaint(); err != nil {
			return err
		}
		r.rouse()
		if len(r.ready) > 0 {
			return nil
		}
		if err := r.outcome(); err != nil {
			if errors.Is(err, ErrEnd) {
				r.service.ends.note(r)
			}
			r.finish(err)
			break
		}
		r.wantedAt = r.taken + 1
		r.watchHunger()
		if r.lockstep != nil {
			r.lockstep.inquire()
		}
		if ctx.Err() != nil {
			return r.interrupted(ctx)
		}
		start := time.Now()
		r.waiting++
		r.changed.Wait(ctx, &r.mu)
		r.waiting--
		waited := time.Since(start)
		r.pace.waited += waited
		r.service.meters.readWait.Observe(waited)
	}
	return r.final
}

func (r *Reader) interrupted(ctx context.Context) error {
	err := status.Annotate(status.FromContext(ctx), "wait for a batch of feed %q", r.name)
	if r.lockstep == nil {
		return err
	}
	return withHoldup(err, r.lockstep.holdup())
}

func (r *Reader) nextComplaint() (err error) {
	if len(r.complaints) > 0 {
		err, r.complaints = r.complaints[0], r.complaints[1:]
	}
	return err
}

func (r *Reader) takeFirst() {
	first := r.ready[0]
	r.ready[0], r.ready = slot{}, r.ready[1:]
	a := first.arrival
	a.taken++
	a.from.worker.taken++
	a.from.noteMissed(a.missed)
	r.taken++
	r.pace.taken++
	r.service.meters.read.Add(1)
	r.service.meters.readBytes.Add(first.batch().PayloadBytes())
	switch {
	case a.taken == len(a.batches):
		r.pace.measure(time.Now(), r.service.period())
		a.settle()
	case a.taken == a.reported+1:
		r.unreported = append(r.unreported, a)
		if !r.progress.isSet || r.pace.appetite <= reportEachUpTo {
			r.reportProgress()
		}
	}
}

// reportProgress runs at once for the first batch after a pause, and then by its alarm.
func (r *Reader) reportProgress() {
	r.progress.delay = r.service.period()
	for _, a := range r.unreported {
		if a.request != nil {
			a.reported = a.taken
			a.from.report(report{delivery: a.sequence, taken: a.taken})
		}
		r.progress.set()
	}
	r.unreported = slices.Delete(r.unreported, 0, len(r.unreported))
}

// dropSettled forgets the batches that have gone back to their workers.
func (r *Reader) dropSettled() {
	isSettled := func(s slot) bool { return s.arrival.request == nil }
	if first := slices.IndexFunc(r.ready, isSettled); first >= 0 {
		r.shown = min(r.shown, first)
		r.ready = slices.DeleteFunc(r.ready, isSettled)
	}
}

func (r *Reader) watchHunger() {
	if !r.hunger.isSet {
		r.watchedAt = r.wantedAt
		r.hunger.set()
	}
}

func (r *Reader) checkHunger() {
	switch {
	case r.wantedAt != r.taken+1 || len(r.ready) > 0:
	case r.wantedAt != r.watchedAt:
		r.watchHunger()
	case r.lockstep != nil:
		if u := r.lockstep.awaited(); u != nil && len(u.waiting) == 0 {
			u.reportHunger()
		}
	default:
		for _, w := range r.workers {
			if w.upstream != nil {
				w.upstream.reportHunger()
			}
		}
	}
}
