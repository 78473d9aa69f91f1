package kvcache

import (
	"context"
	"errors"
	"time"
)

// Pull starts copying blocks of the remote cache into a local one. A refusal that
// needs the peer's answer comes from the transfer, still before any byte moves.
func (r *Remote) Pull(request Request) (*Transfer, error) {
	t, src, err := r.prepare(pulling, request)
	if err != nil {
		return nil, err
	}
	// A pull of one step needs no goroutine, which takes longer to wake than the step to run.
	tag := request.Tag
	simple := src != nil && tag == ""
	if simple && t.copyNow(src) {
		t.dropLists()
		*t = Transfer{}
		spareTransfers.Put(t)
		return succeeded(), nil
	}
	if err := t.admit(); err != nil {
		return nil, t.explain(err)
	}
	if !simple || !t.askNow(src) {
		r.run(t, func(ctx context.Context, src *source) error {
			if err := t.read(ctx, src, src.ticket); err != nil {
				return err
			}
			return recognizeRevoked(src.partner.notify(ctx, src, Read, tag))
		})
	}
	t.abortAfter(request.Timeout)
	return t, nil
}

// copyNow reports whether it has done the whole pull. If not, the long way finds
// out what the failure means.
func (t *Transfer) copyNow(src *source) bool {
	r, way := t.newReading(src, src.ticket, stepBytes), src.path()
	if way == streamed || r.count != 1 {
		return false
	}
	t.start = time.Now()
	if src.partner.checkAlive() != nil || r.copyStep(way, 0) != nil {
		return false
	}
	t.record(t.arrived(way, nil))
	return true
}

// askNow reports whether it has made the pull's only call.
func (t *Transfer) askNow(src *source) bool {
	r, running := t.newReading(src, src.ticket, streamStepBytes), src.partner.running
	if src.path() != streamed || r.count != 1 || !running.tryAcquire() {
		return false
	}
	r.ask(t.context(), r.chunk(0, 1), func(err error) {
		running.release()
		t.finish(t.arrived(streamed, err))
	})
	return true
}

// read copies the plan's bytes from a source, under a grant.
func (t *Transfer) read(ctx context.Context, src *source, grant ticket) error {
	if way := src.path(); way != streamed {
		err := src.partner.checkAlive()
		if err == nil {
			err = t.newReading(src, grant, stepBytes).copyAll(way)
		}
		if err != nil && !isRevoked(err) {
			// A peer that dies in mid-copy looks like one that cannot be read.
			if gone := src.partner.checkAlive(); gone != nil {
				return gone
			}
		}
		if !errors.Is(err, errNoAccess) {
			return t.arrived(way, err)
		}
		src.fallBack(err)
	}
	return t.arrived(streamed, t.newReading(src, grant, streamStepBytes).streamAll(ctx))
}

func (t *Transfer) newReading(src *source, grant ticket, maxBytes int) *reading {
	return &reading{steps: t.plan.steps(maxBytes), transfer: t, source: src, grant: grant}
}

// arrived counts the plan's bytes if err is nil, and returns err.
func (t *Transfer) arrived(way path, err error) error {
	if err == nil {
		t.entry.service.meters.written[way].Add(t.plan.bytes())
	}
	return err
}
