package taskrunner

import (
	"context"

	"podlink/engine/status"
	"podlink/engine/tensor"
)

// Charge is what an element counts for in the window. The formula is tf.data
// service's, since it decides which elements a slow trainer sees.
func Charge(b tensor.Batch) int64 { return int64(10 + 32*len(b.Tensors) + b.PayloadBytes()) }

// Caching lets several trainers read one stream that is produced once. It keeps
// a window of the newest elements and a cursor for each trainer. The fastest
// trainer moves the window; one that falls behind it resumes at its start.
type Caching struct {
	base
	budget int64

	window      deque[Element]
	windowBytes int64
	start       int64 // the position of the oldest element, counting all ever admitted
	cursors     map[string]int64
	sinceSweep  int  // counts evictions and new cursors; see setCursor
	fetching    bool // a call is waiting for the source, and will get its error if it fails

	hits, misses int64
}

// NewCaching returns a runner whose window has room for charges of up to budget bytes.
// It takes the source over.
func NewCaching(source *Source, budget int64, options Options) (*Caching, error) {
	if budget < 0 {
		return nil, source.refuse(status.Errorf(status.InvalidArgument, "create caching runner: a budget of %d bytes is negative", budget))
	}
	r := &Caching{base: base{source}, budget: budget, cursors: map[string]int64{}}
	if err := source.start(r, options, 0); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *Caching) sourceChanged() { r.source.readers.Broadcast() }

func (r *Caching) sourceCancelled() {
	for r.window.count > 0 {
		r.evict()
	}
	r.window, r.cursors = deque[Element]{}, nil
}

// GetNext returns the trainer's next element. It refuses the end of the source
// with an INVALID_ARGUMENT that wraps ErrEnd.
func (r *Caching) GetNext(ctx context.Context, request Request) (Result, error) {
	var one [1]Element
	_, err := r.Take(ctx, request.TrainerID, Quota{Elements: 1}, one[:0])
	return Result{Element: one[0]}, err
}

// Take is GetNext for as many elements as are ready, which it appends to into.
// It returns either elements or an error.
func (r *Caching) Take(ctx context.Context, trainerID string, quota Quota, into []Element) ([]Element, error) {
	if trainerID == "" {
		return into, status.Errorf(status.InvalidArgument, "read from a cross-trainer cache: the trainer id is empty; give each trainer its own")
	}
	s := r.source
	s.mu.Lock()
	defer s.mu.Unlock()
	if ready, err := r.await(ctx, trainerID, quota.NoWait); !ready {
		return into, err
	}
	cursor := r.cursor(trainerID)
	for taken, bytes := 0, 0; ; taken++ {
		next := r.peek(cursor)
		if next == nil && taken == 0 {
			return into, r.refuseNext()
		}
		if next == nil || !quota.admits(taken, bytes, next.PayloadBytes()) {
			r.setCursor(trainerID, cursor)
			return into, nil
		}
		if taken == 0 {
			into = quota.makeRoom(into, int(r.head()-cursor)+s.queue.outcomes.count, next.PayloadBytes())
		}
		bytes += next.PayloadBytes()
		into = append(into, Element{next.Retain(), next.Index})
		if cursor == r.head() {
			r.admit(s.popElement())
			r.misses++
		} else {
			r.hits++
		}
		cursor++
	}
}

func (r *Caching) head() int64 { return r.start + int64(r.window.count) }

func (r *Caching) cursor(trainerID string) int64 { return max(r.cursors[trainerID], r.start) }

// await reports whether the trainer is inside the window or may take the
// source's next outcome.
func (r *Caching) await(ctx context.Context, trainerID string, noWait bool) (bool, error) {
	s, fetcher := r.source, false
	defer func() {
		if fetcher {
			r.fetching = false
			s.readers.Broadcast()
		}
	}()
	for err := s.interruption(ctx); ; err = s.awaitChange(ctx) {
		if err != nil {
			return false, err
		}
		switch myTurn := fetcher || !r.fetching; {
		case r.cursor(trainerID) < r.head(), myTurn && s.queue.ready():
			return true, nil
		case noWait:
			return false, nil
		case myTurn:
			fetcher, r.fetching = true, true
		}
	}
}

// peek returns the element at the cursor, if it is in the window or can enter it now.
func (r *Caching) peek(cursor int64) *Element {
	if cursor < r.head() {
		return r.window.at(int(cursor - r.start))
	}
	if next := r.source.queue.nextElement(); next != nil && !r.fetching && Charge(next.Batch) <= r.budget {
		return &next.Element
	}
	return nil
}

// refuseNext drops an outcome that cannot enter the window, and says why.
func (r *Caching) refuseNext() error {
	var e Element
	err := r.source.pop(&e)
	if isEnd(err) {
		return status.Errorf(status.InvalidArgument, "read from a cross-trainer cache: %w after %d elements, but the cache needs an endless one; repeat it",
			ErrEnd, r.source.queue.produced)
	}
	if err != nil {
		return err
	}
	r.source.mu.ReleaseLater(e.Batch)
	return status.Errorf(status.InvalidArgument, "read from a cross-trainer cache: element %d takes %d bytes, but the whole cache has %d; make it larger",
		e.Index, Charge(e.Batch), r.budget)
}

func (r *Caching) admit(e Element) {
	charge := Charge(e.Batch)
	for r.windowBytes > r.budget-charge {
		r.evict()
	}
	*r.window.addBack() = e
	r.windowBytes += charge
}

func (r *Caching) evict() {
	oldest := r.window.at(0)
	r.windowBytes -= Charge(oldest.Batch)
	r.source.mu.ReleaseLater(oldest.Batch)
	r.window.dropFront()
	r.start++
	r.sinceSweep++
}

// setCursor also forgets the trainers that have fallen out of the window, which
// act like new ones. It does so seldom enough to cost a constant for each call.
func (r *Caching) setCursor(trainerID string, cursor int64) {
	const leastBetweenSweeps = 256
	before := len(r.cursors)
	r.cursors[trainerID] = cursor
	r.sinceSweep += len(r.cursors) - before
	if r.sinceSweep < leastBetweenSweeps+len(r.cursors)/2 {
		return
	}
	kept := map[string]int64{} // a map does not shrink
	for id, cursor := range r.cursors {
		if cursor > r.start {
			kept[id] = cursor
		}
	}
	r.cursors, r.sinceSweep = kept, 0
}

// Stats implements Runner.
func (r *Caching) Stats() Stats {
	r.source.mu.Lock()
	defer r.source.mu.Unlock()
	stats := r.source.stats()
	stats.Hits, stats.Misses, stats.WindowBytes = r.hits, r.misses, r.windowBytes
	return stats
}
