package feed

import (
	"context"
	"sync"
	"time"

	"podlink/engine/status"
)

// monitor is a mutex that can be waited on. It puts off what must not happen while
// it is held: a call may complete at once, and a release may run the host's code.
type monitor struct {
	sync.Mutex
	chores  []func()
	changed chan struct{} // nil while nobody waits
}

// later has chore run by Unlock.
func (m *monitor) later(chore func()) { m.chores = append(m.chores, chore) }

// Unlock also runs the chores, in order.
func (m *monitor) Unlock() {
	chores := m.chores
	m.chores = nil
	m.Mutex.Unlock()
	for _, chore := range chores {
		chore()
	}
}

// wait returns after a broadcast, or once ctx has ended.
func (m *monitor) wait(ctx context.Context) {
	if m.changed == nil {
		m.changed = make(chan struct{})
	}
	changed := m.changed
	m.Unlock()
	defer m.Lock()
	select {
	case <-changed:
	case <-ctx.Done():
	}
}

func (m *monitor) broadcast() {
	if m.changed != nil {
		close(m.changed)
		m.changed = nil
	}
}

// alarm runs a function, with a monitor held, a delay after it is set.
type alarm struct {
	delay time.Duration
	fire  func()
	timer *time.Timer
	isSet bool
}

func newAlarm(m *monitor, delay time.Duration, ring func(), fail func(error)) *alarm {
	a := &alarm{delay: delay}
	a.fire = func() {
		defer status.Recover(fail)
		m.Lock()
		defer m.Unlock()
		if a.isSet {
			a.isSet = false
			ring()
		}
	}
	return a
}

// set does nothing if the alarm is set already.
func (a *alarm) set() {
	switch {
	case a.isSet:
	case a.timer == nil:
		a.timer = time.AfterFunc(a.delay, a.fire)
	default:
		a.timer.Reset(a.delay)
	}
	a.isSet = true
}

func (a *alarm) stop() {
	if a.isSet {
		a.isSet = false
		a.timer.Stop()
	}
}
