package dataset

import (
	"fmt"
	"slices"

	"podlink/engine/internal/delivery"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// track is a split or a run of indexes. Its positions count the split's batches, or the pass's steps.
type track struct {
	pass  *Pass
	split int64 // -1 for a run
	// The user has taken the batches before taken, those before next have arrived, and limit is the end.
	taken, next, limit int64
	held               []held
	early              []*arrival // those that overtook another
	// failure takes the place of the batch at next. It is reported once before that is tried again.
	failure  error
	reported bool

	attempts []*attempt // oldest first
	hedges   int        // attempts that were added because others were late
	blame
}

// held is a batch that has arrived. The last of a delivery has the references of them all.
type held struct {
	tensor.Batch
	buffers []memory.Buffer
}

// arrival is the answer to an order.
type arrival struct {
	position int64
	batches  []tensor.Batch
	buffers  []memory.Buffer
	end      bool
	failure  error
	from     string
}

func (t *track) dataset() *Dataset { return t.pass.dataset }

// isUntouched reports whether nothing has been ordered for the track.
func (t *track) isUntouched() bool {
	return len(t.attempts) == 0 && t.next < t.limit && t.next == t.taken && t.failure == nil && t.deaths() == 0
}

// needsWork reports whether there is anything left to order.
func (t *track) needsWork() bool { return t.next < t.limit && t.failure == nil }

// arrived counts the batches that have come and are not taken.
func (t *track) arrived() int {
	count := len(t.held)
	for _, a := range t.early {
		count += len(a.batches)
	}
	return count
}

// name says which batch is at a position.
func (t *track) name(position int64) string {
	if t.split < 0 {
		return fmt.Sprintf("batch %d", t.pass.indexAt(position))
	}
	return fmt.Sprintf("batch %d of split %d", position, t.split)
}

// ready is the outcome of a wait for the track's next batch.
func (t *track) ready() error {
	switch {
	case len(t.held) > 0:
		return nil
	case t.failure != nil && !t.reported:
		t.reported = true
		return t.failure
	case t.failure != nil:
		t.retry()
		t.dataset().schedule()
	case t.pass.lacksKeys():
		return errNoKeys
	}
	if err := t.verdict(); err != nil {
		return err
	}
	return errNotYet
}

func (t *track) retry() { t.failure, t.reported = nil, false }

// receive takes an arrival over, and then those that were waiting for it.
func (t *track) receive(a *arrival) {
	t.early = append(t.early, a)
	for {
		i := slices.IndexFunc(t.early, func(a *arrival) bool { return a.position <= t.next })
		if i < 0 {
			break
		}
		a = t.early[i]
		t.early = slices.Delete(t.early, i, i+1)
		t.admit(a)
	}
	if !t.needsWork() {
		t.stopWork()
	}
}

// admit keeps what is new in an arrival. Another worker may have brought some of it, or all.
func (t *track) admit(a *arrival) {
	d, end := t.dataset(), a.position+int64(len(a.batches))
	if until := min(end, t.limit); until > t.next && t.failure == nil {
		t.held = slices.Grow(t.held, int(until-t.next))
		for _, batch := range a.batches[t.next-a.position : until-a.position] {
			t.held = append(t.held, held{Batch: batch})
		}
		t.held[len(t.held)-1].buffers, t.next = a.buffers, until
		t.acquit()
	} else {
		d.mu.Later(func() { memory.ReleaseAll(a.buffers) })
	}
	switch {
	case !t.needsWork():
	case a.failure != nil && (end == t.next || t.split >= 0):
		t.failure = status.Annotate(delivery.Permanent(a.failure), "%s failed at worker %q", t.name(end), a.from)
	case a.end && end == t.next:
		t.limit = end
	case a.end:
		t.failure = status.Errorf(status.DataLoss, "split %d ended after %d batches at worker %q, but it had %d or more before; a split must give the same batches each time",
			t.split, end, a.from, t.next)
	}
}

// cut ends a run after n more batches, and returns the rest.
func (t *track) cut(n int) *track {
	at := t.next + int64(n)
	rest := &track{pass: t.pass, split: -1, taken: at, next: at, limit: t.limit}
	rest.blame = blame{shared: t.sharedFrom(at), careful: t.careful}
	t.limit = at
	return rest
}

// stopWork ends the attempts, and drops what came early.
func (t *track) stopWork() {
	for len(t.attempts) > 0 {
		t.attempts[0].drop()
	}
	for _, a := range t.early {
		t.dataset().mu.Later(func() { memory.ReleaseAll(a.buffers) })
	}
	t.early = nil
}

// discard lets go of everything but the position.
func (t *track) discard() {
	t.stopWork()
	for _, h := range t.held {
		if h.buffers != nil {
			t.dataset().mu.Later(func() { memory.ReleaseAll(h.buffers) })
		}
	}
	t.held = nil
}
