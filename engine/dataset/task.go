package dataset

import (
	"context"
	"time"

	"podlink/engine/internal/delivery"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
)

// taskTime is how long a task goes on making batches. An order is sized to take half of that, so
// this only cuts short one whose batches have become slow.
const taskTime = 2 * timers.FeedDelivery

// Task asks the host for up to Count batches, in order. It calls Put with them, and then Finish.
//
// Without a Stream they are Index, Index + Stride and so on. With one they are the next batches of
// split Index: the host opens an iterator for a Stream that it has not seen, and keeps it until
// that ends or fails, or until a task whose Count is 0. Tasks of one stream never overlap.
type Task struct {
	Epoch, Index, Stride int64
	Count                int
	Stream               uint64
	// Keys has one key for each index, or that of the split, if the data set is keyed. They are
	// valid until Finish.
	Keys []tensor.Batch

	served  *Served
	request *rpc.Incoming // nil for a task that closes a stream
	stream  *stream
	from    int64

	// The lock of served guards the rest.
	begun        time.Time
	position     int64 // of the first batch that the host makes
	made, weight int
	elements     []taskrunner.Element // those that the reader wants
	finished     bool
}

func (t *Task) takeKeys(m *parcel) error {
	m.buffers = memory.RetainAll(m.buffers)
	defer memory.ReleaseAll(m.buffers)
	if err := delivery.Own(t.request.Session, m.buffers, true); err != nil {
		return err
	}
	keys, err := m.open()
	for i := 0; i < len(keys) && err == nil; i++ {
		var key tensor.Batch
		if key, err = t.served.service.handOut(keys[i]); err == nil {
			t.Keys = append(t.Keys, key)
		}
	}
	return err
}

// NextTask waits for a task. It fails with CANCELLED once the data set is closed.
func (s *Served) NextTask(ctx context.Context) (*Task, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.closed {
		if len(s.queue) == 0 {
			if ctx.Err() != nil {
				return nil, status.Annotate(status.FromContext(ctx), "wait for a task of data set %q", s.name)
			}
			s.queued.Wait(ctx, &s.mu)
			continue
		}
		t := s.queue[0]
		s.queue[0], s.queue = nil, s.queue[1:]
		if t.request == nil || t.begin() {
			return t, nil
		}
	}
	return nil, status.Errorf(status.Cancelled, "wait for a task of data set %q: it is closed", s.name)
}

// begin reports whether the reader still wants the order.
func (t *Task) begin() bool {
	st := t.stream
	if ctx := t.request.Context(); ctx.Err() != nil {
		if t.refuse(status.FromContext(ctx)); st != nil {
			t.served.advance(st)
		}
		return false
	}
	t.begun, t.position = time.Now(), t.from
	if st != nil {
		t.Stream, t.position, st.open = st.id, st.position, true
		t.Count = int(min(max(0, t.from-st.position)+int64(t.Count), delivery.MaxBatches))
	}
	return true
}

// Pool is that of the data set.
func (t *Task) Pool() *memory.Pool { return t.served.pool }

// Put adds the next batches, and takes their references over even if it fails. It reports whether
// more are wanted. They are not once there are Count, or they fill a delivery, or have taken a while.
func (t *Task) Put(batches ...tensor.Batch) (more bool, _ error) {
	s := t.served
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.finished || t.made+len(batches) > t.Count {
		s.mu.Later(func() { releaseBatches(batches) })
		return false, invalid("put %d batches: the task is finished, or has %d of its %d", len(batches), t.made, t.Count)
	}
	skipped, bytes := int(min(max(0, t.from-t.position-int64(t.made)), int64(len(batches)))), 0
	for i := range batches {
		bytes += batches[i].PayloadBytes()
		if i >= skipped {
			t.elements = append(t.elements, taskrunner.Element{Batch: batches[i]})
			t.weight += delivery.Weight(batches[i])
		}
	}
	if skipped > 0 {
		s.mu.Later(func() { releaseBatches(batches[:skipped]) })
	}
	t.made += len(batches)
	s.made += int64(len(batches))
	s.madeBytes += int64(bytes)
	s.service.meters.made.Add(len(batches))
	s.service.meters.madeBytes.Add(bytes)
	return t.made < t.Count && t.weight < delivery.MaxWeight && time.Since(t.begun) < taskTime, nil
}

// Finish sends the batches to the reader. failure is nil, or taskrunner.ErrEnd at the end of a
// split, or the reason that the next batch could not be made. Only the first call counts.
func (t *Task) Finish(failure error) {
	s, st := t.served, t.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.finished || t.request == nil {
		return
	}
	t.finished = true
	m := made{
		position: t.position + int64(t.made-len(t.elements)), count: t.made, spent: time.Since(t.begun),
		batches: parcel{elements: t.elements, pool: s.pool},
	}
	// An end that another error wraps has escaped from the source's own code, and is no end of the split.
	if m.end = st != nil && failure == taskrunner.ErrEnd; !m.end && (failure != nil || t.made == 0) { //nolint:errorlint // as above
		m.failure = failure
		if failure == nil {
			m.failure = status.Errorf(status.Aborted, "the host finished its task without making a batch")
		}
		s.failed++
		s.service.meters.failed.Add(1)
	}
	s.spent += m.spent
	s.service.meters.source.Observe(m.spent)
	if s.closed {
		s.mu.Later(func() { releaseElements(t.elements); releaseBatches(t.Keys) })
		return
	}
	if t.answer(m); st != nil {
		st.position += int64(t.made)
		st.end, st.failure, st.open = m.end, m.failure, !m.end && m.failure == nil
		s.advance(st)
	}
}

func (t *Task) answer(m made) {
	t.forget()
	t.served.mu.Later(func() {
		methodOrder.Answer(t.request, m)
		releaseElements(m.batches.elements)
		releaseBatches(t.Keys)
	})
}

// refuse fails the order. A task that the host has begun keeps its keys until Finish.
func (t *Task) refuse(why error) {
	t.forget()
	keys := t.Keys
	if !t.begun.IsZero() {
		keys = nil
	}
	t.served.mu.Later(func() {
		t.request.Fail(why)
		releaseBatches(keys)
	})
}

func (t *Task) forget() {
	s := t.served
	if delete(s.unfinished, t); len(s.unfinished) == 0 {
		s.finished.Broadcast()
	}
}
