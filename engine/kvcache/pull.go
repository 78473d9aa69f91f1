package kvcache

import "context"

// Pull starts copying blocks of the remote cache into a local one. A refusal that
// needs the peer's answer comes from the transfer, still before any byte moves.
func (r *Remote) Pull(request Request) (*Transfer, error) {
	t, src, err := r.begin(pulling, request, func(err error) error { return r.explain("pull from", "of", err) })
	if err != nil {
		return nil, err
	}
	tag := request.Tag
	if src == nil || tag != "" || !t.pullSmall(src) {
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

// pullSmall handles a pull of one step on the caller's thread, since waking a
// goroutine would cost more than the step. It reports whether it has.
func (t *Transfer) pullSmall(src *source) bool {
	p, way := src.partner, src.path()
	if way == streamed {
		r := t.newReading(src, src.ticket, chunkBytes)
		if r.count != 1 || !p.running.tryAcquire() {
			return false
		}
		r.ask(0, func(err error) {
			p.running.release()
			t.finish(t.arrived(way, err))
		})
		return true
	}
	// The long way finds out what any failure means.
	r := t.newReading(src, src.ticket, stepBytes)
	if r.count != 1 || p.checkAlive() != nil || r.copyStep(way, 0) != nil {
		return false
	}
	t.finish(t.arrived(way, nil))
	return true
}
