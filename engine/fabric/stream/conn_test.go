package stream

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"podlink/engine/fabric"
)

func TestAFrameThatWaitsHoldsItsHeaderOnce(t *testing.T) {
	f := connOver(new(scriptedPipe), false).(*conn).encode(kindMessage, fabric.Message{Header: []byte("header")})
	assert.Contains(t, string(f.rest.Next()), "header")
	assert.Nil(t, f.message.Header)
}

func TestAReceiverThatWaitsLearnsThatTheConnectionHasEnded(t *testing.T) {
	var sent scriptedPipe
	connOver(&sent, false).Send(fabric.Message{Header: []byte("header")})
	c := connOver(&scriptedPipe{input: sent.written.Bytes()}, false)
	assert.ErrorIs(t, c.Serve(func(in fabric.Incoming) error {
		ended := in.(fabric.Overtaker).Ended()
		select {
		case <-ended:
			t.Error("a live connection has ended")
		default:
		}
		go func() { _ = c.ForceClose() }()
		<-ended
		return nil
	}), fabric.ErrClosed)
}
