package main

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// lazyDeadline is a context with a deadline that starts its timer only when someone
// is about to wait. Starting one may wake a thread, and most calls never wait.
type lazyDeadline struct {
	parent   context.Context
	deadline time.Time

	starting sync.Once
	started  atomic.Bool
	timed    context.Context
	cancel   context.CancelFunc
}

func (d *lazyDeadline) start() context.Context {
	d.starting.Do(func() {
		d.timed, d.cancel = context.WithDeadline(d.parent, d.deadline)
		d.started.Store(true)
	})
	return d.timed
}

func (d *lazyDeadline) Deadline() (time.Time, bool) { return d.deadline, true }

func (d *lazyDeadline) Done() <-chan struct{} { return d.start().Done() }

func (d *lazyDeadline) Value(key any) any { return d.start().Value(key) }

func (d *lazyDeadline) Err() error {
	if !d.started.Load() && d.parent.Err() == nil && time.Until(d.deadline) > 0 {
		return nil
	}
	return d.start().Err()
}

func (d *lazyDeadline) stop() {
	d.starting.Do(func() {
		d.timed, d.cancel = context.WithCancel(context.Background())
		d.started.Store(true)
	})
	d.cancel()
}
