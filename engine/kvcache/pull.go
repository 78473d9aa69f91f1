package kvcache

import (
	"context"
	"errors"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/mover"
	"podlink/engine/status"
)

// shortPullBytes is the largest pull that its caller's goroutine starts. A longer one
// takes so long to plan that the caller should not wait for that.
const shortPullBytes = 1 << 20

// Pull starts copying blocks of the remote cache into a local one. A refusal that
// needs the peer's answer comes from the transfer, still before any byte moves.
func (r *Remote) Pull(request Request) (*Transfer, error) {
	t, src, err := r.prepare(pulling, request)
	if err != nil {
		return nil, err
	}
	// A short pull gets no goroutine, which would take longer to wake than the copy to run.
	tag := request.Tag
	short := src != nil && tag == "" && t.ready == nil && t.plan.Bytes() <= shortPullBytes
	if short && t.copyNow(src) {
		t.dropLists()
		*t = Transfer{}
		spareTransfers.Put(t)
		return succeeded(), nil
	}
	if err := t.admit(); err != nil {
		return nil, t.explain(err)
	}
	if short && src.partner.running.TryAcquire(1) {
		r.startShortPull(t, src)
	} else {
		r.run(t, func(ctx context.Context, src *source) error {
			if err := t.read(ctx, src, src.grant); err != nil {
				return err
			}
			return src.notify(ctx, Read, tag)
		})
	}
	t.abortAfter(request.Timeout)
	return t, nil
}

// copyNow reports whether it has done the whole pull.
func (t *Transfer) copyNow(src *source) bool {
	t.start = time.Now()
	if !src.CopyNow(t.jobUnder(src.grant)) {
		return false
	}
	t.record(nil)
	return true
}

// startShortPull gives back the transfer's turn with the peer when it is done.
func (r *Remote) startShortPull(t *Transfer, src *source) {
	ctx := t.context()
	src.Start(ctx, t.jobUnder(src.grant), func(err error) {
		src.partner.running.Release(1)
		if !errors.Is(err, mover.ErrExited) {
			t.complete(recognizeClosed(err))
			return
		}
		go func() {
			defer status.Recover(t.complete)
			t.complete(r.checkRestart(ctx, err))
		}()
	})
}

// read copies the plan's bytes from a source, under a grant.
func (t *Transfer) read(ctx context.Context, src *source, grant mover.Grant) error {
	return recognizeClosed(src.Copy(ctx, t.jobUnder(grant)))
}

func (t *Transfer) jobUnder(grant mover.Grant) *mover.Job {
	t.job = mover.Job{Plan: &t.plan, To: t.entry.cache.regions, Gate: &t.gate, Grant: grant}
	return &t.job
}

// recognizeClosed explains a closed gate. If that was the transfer's and not the
// cache's, the transfer has ended with a reason of its own.
func recognizeClosed(err error) error {
	if errors.Is(err, fabric.ErrFenced) {
		return errCacheClosed
	}
	return err
}
