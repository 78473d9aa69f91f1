package feed

import (
	"sync"
	"time"

	"podlink/engine/status"
)

// alarm runs a function, under a lock, a delay after it is set. That lock guards the alarm.
type alarm struct {
	delay time.Duration
	fire  func()
	timer *time.Timer
	isSet bool
}

func newAlarm(mu sync.Locker, delay time.Duration, ring func(), fail func(error)) *alarm {
	a := &alarm{delay: delay}
	a.fire = func() {
		defer status.Recover(fail)
		mu.Lock()
		defer mu.Unlock()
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
