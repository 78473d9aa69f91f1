package master

import (
	"context"
	"sync"

	"podlink/engine/status"
)

// Dispatcher hands work to threads of the host, for a runtime such as Python's
// that Go's own threads must not enter.
type Dispatcher struct {
	jobs    chan job
	closed  chan struct{}
	closing sync.Once
}

type job struct {
	work func() error
	done chan error
}

var errDispatcherClosed = status.Errorf(status.Unavailable, "the host has stopped taking calls: its dispatcher is closed")

// NewDispatcher returns a dispatcher that has no threads until they call Run.
func NewDispatcher() *Dispatcher {
	return &Dispatcher{jobs: make(chan job), closed: make(chan struct{})}
}

// Do has a caller of Run do work. Once that has begun, it waits for the end.
func (d *Dispatcher) Do(ctx context.Context, work func() error) error {
	j := job{work, make(chan error, 1)}
	select {
	case d.jobs <- j:
		return <-j.done
	case <-ctx.Done():
		return status.FromContext(ctx)
	case <-d.closed:
		return errDispatcherClosed
	}
}

// Run waits for one piece of work and does it.
func (d *Dispatcher) Run(ctx context.Context) error {
	var j job
	select {
	case j = <-d.jobs: // work that waits is taken even if ctx has ended
	default:
		select {
		case j = <-d.jobs:
		case <-ctx.Done():
			return status.FromContext(ctx)
		case <-d.closed:
			return errDispatcherClosed
		}
	}
	defer status.Recover(func(bug error) { j.done <- bug })
	j.done <- j.work()
	return nil
}

// Close fails the work that has not begun, and the calls of Run that wait.
func (d *Dispatcher) Close() { d.closing.Do(func() { close(d.closed) }) }
