package mover

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"podlink/engine/cores"
	"podlink/engine/memory"
	"podlink/engine/status"
)

const (
	// stepBytes bounds how long a fence waits, and is the most that is copied on a
	// caller's thread.
	stepBytes = 512 << 10
	// stepRuns bounds a step's lists, and lets runs of 256 bytes fill it.
	stepRuns = 2048
)

// copiers lets all the jobs of the process take turns on its cores.
var copiers = sync.OnceValue(func() *semaphore.Weighted { return semaphore.NewWeighted(int64(cores.Copiers())) })

// local is the mover for a peer on this host, which takes no part in the copying.
// It goes in short steps, and checks the peer's grant table before and after each.
type local struct {
	source *Source
	copier copier
}

// copier is how local gets at the peer's bytes.
type copier interface {
	// copy copies the extents of a step.
	copy(job *Job, s *step) error
}

// step is a part of a job, with the lists that copying it needs. Steps are reused.
type step struct {
	extents []Extent
	// jobBytes is the size of the whole job.
	jobBytes int

	moves   []memory.Move
	vectors vectors
}

var spareSteps = sync.Pool{New: func() any { return new(step) }}

func nextStep(c *cursor) (_ *step, more bool) {
	if c.left() == 0 {
		return nil, false
	}
	s := spareSteps.Get().(*step)
	s.extents, s.jobBytes = c.next(s.extents, stepBytes, stepRuns), c.total
	return s, true
}

// inSteps copies a plan in host memory, on several cores if there are many steps.
func inSteps(ctx context.Context, plan Plan, copyStep func(*step) error) error {
	c := newCursor(plan)
	threads := max(1, min(cores.Copiers(), c.total/(2*stepBytes)))
	return runWindow(ctx, threads, func() (*step, bool) { return nextStep(&c) }, func(ctx context.Context, s *step) error {
		defer spareSteps.Put(s)
		if copiers().Acquire(ctx, 1) != nil {
			return status.FromContext(ctx)
		}
		defer copiers().Release(1)
		return copyStep(s)
	})
}

func (*local) Supports(to memory.Device) bool { return to == nil }

func (l *local) Start(ctx context.Context, job *Job, done func(error)) {
	copyAll := func() error { return inSteps(ctx, job.Plan, func(s *step) error { return l.copyStep(job, s) }) }
	inBackground(func() error { return l.source.whileAlive(copyAll) }, done)
}

func (l *local) copyNow(job *Job) bool {
	c := newCursor(job.Plan)
	if c.total == 0 || c.total > stepBytes {
		return false
	}
	s, _ := nextStep(&c)
	defer spareSteps.Put(s)
	return c.left() == 0 && l.source.peer.CheckAlive() == nil && l.copyStep(job, s) == nil
}

func (l *local) copyStep(job *Job, s *step) error {
	return l.source.copyUnderGrant(job, func() error { return l.copier.copy(job, s) })
}
