package rpc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"podlink/engine/fabric"
	"podlink/tests/fakeclock"
)

type overtaker struct {
	fabric.Incoming
	ended chan struct{}
}

func (o overtaker) Ended() <-chan struct{} { return o.ended }

// The redial starts only when the readers have returned, and the peer's time-out runs meanwhile.
func TestACallThatOvertookTheOpenDoesNotOutlastItsConnection(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		in, start := overtaker{ended: make(chan struct{})}, time.Now()
		time.AfterFunc(time.Millisecond, func() { close(in.ended) })
		assert.Error(t, (&connection{opened: make(chan struct{})}).awaitOpen(in))
		assert.Equal(t, time.Millisecond, time.Since(start))
	})
}
