package feed

import (
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/internal/delivery"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// slot is a batch in line for the user.
type slot struct {
	arrival *arrival
	index   int
}

func (s slot) batch() tensor.Batch { return s.arrival.batches[s.index] }

// Next waits for a batch, which the caller must release. It returns ErrEnd at a clean
// end. After an error of one worker it may be called again to go on with the others,
// and it then returns that error again in place of ErrEnd. If ctx ends, no batch is lost.
func (r *Reader) Next(ctx context.Context) (tensor.Batch, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.await(ctx, 1); err != nil {
		return tensor.Batch{}, err
	}
	batch := r.ready[0].batch().Retain()
	r.peeked = 0
	r.takeFirst()
	return batch, nil
}

// Peek waits like Next, but returns one batch or several without taking any. It is for a language
// binding, where each call that may block is costly. The caller must release every batch, and must
// call Take before it passes one on to the user.
func (r *Reader) Peek(ctx context.Context) ([]tensor.Batch, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.peeked = 0
	if err := r.await(ctx, r.pace.Credit); err != nil {
		return nil, err
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		// The caller may have peeked again since, and Take must follow that later Peek.
		return nil, r.interrupted(ctx)
	}
	next := r.ready[:min(len(r.ready), r.pace.Credit)]
	batches, total := make([]tensor.Batch, 0, len(next)), 0
	for _, s := range next {
		if total += delivery.Weight(s.batch()); len(batches) > 0 && total > delivery.MaxWeight {
			break
		}
		batches = append(batches, s.batch().Retain())
	}
	r.peeked, r.peekedAt = len(batches), time.Now()
	return batches, nil
}

// Take takes the next batch of the latest Peek. If it returns false, the remaining ones
// must not be used, since they may have gone to another reader. It never waits.
func (r *Reader) Take() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.noteDecoded()
	if r.peeked == 0 || r.final != nil {
		return false
	}
	r.peeked--
	r.takeFirst()
	return true
}

// noteDecoded ends the time from a peek to its first take.
func (r *Reader) noteDecoded() {
	if !r.peekedAt.IsZero() {
		r.decoding, r.peekedAt = time.Since(r.peekedAt), time.Time{}
	}
}

// await returns nil once a batch is ready.
func (r *Reader) await(ctx context.Context, wanted int) error {
	for r.final == nil {
		r.elapsed.Set(true)
		if r.lockstep != nil {
			r.lockstep.merge(wanted)
		}
		if err := r.nextWorkerError(); err != nil {
			return err
		}
		r.resumeRecalled()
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
		r.watchStarvation()
		if r.lockstep != nil {
			r.lockstep.askWaitReason()
		}
		if ctx.Err() != nil {
			return r.interrupted(ctx)
		}
		start := time.Now()
		r.waiting++
		r.waited.Start(start)
		r.changed.Wait(ctx, &r.mu)
		r.waiting--
		now := time.Now()
		r.waited.Stop(now)
		waited := now.Sub(start)
		r.pace.Waited += waited
		r.service.meters.readWait.Observe(waited)
	}
	return r.final
}

func (r *Reader) interrupted(ctx context.Context) error {
	err := status.Annotate(status.FromContext(ctx), "wait for a batch of feed %q", r.name)
	if r.lockstep == nil {
		return err
	}
	return withWaitReason(err, r.lockstep.waitReason())
}

func (r *Reader) nextWorkerError() (err error) {
	if len(r.workerErrors) > 0 {
		err, r.workerErrors = r.workerErrors[0], r.workerErrors[1:]
	}
	return err
}

// takeFirst counts the first ready batch as taken, and settles its delivery or reports the progress.
func (r *Reader) takeFirst() {
	first := r.ready[0]
	r.ready[0], r.ready = slot{}, r.ready[1:]
	a := first.arrival
	a.taken++
	a.from.worker.taken++
	a.from.noteMissed(a.missed)
	r.taken++
	r.pace.Taken++
	r.service.meters.read.Add(1)
	r.service.meters.readBytes.Add(first.batch().PayloadBytes())
	switch {
	case a.taken == len(a.batches):
		now := time.Now()
		a.from.worker.lastTakenAt = r.elapsed.Total(now)
		r.pace.Measure(now, r.service.period())
		a.settle()
	case a.taken == a.reported+1:
		r.unreported = append(r.unreported, a)
		if !r.progressAlarm.isSet || r.pace.Credit <= reportEachUpTo {
			r.reportProgress()
		}
	}
}

// dropSettled forgets the batches that have gone back to their workers.
func (r *Reader) dropSettled() {
	isSettled := func(s slot) bool { return s.arrival.request == nil }
	if first := slices.IndexFunc(r.ready, isSettled); first >= 0 {
		r.peeked = min(r.peeked, first)
		r.ready = slices.DeleteFunc(r.ready, isSettled)
	}
}
