package dataset

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func TestABatchThatNextHasTakenSinceAPeekCannotBeTaken(t *testing.T) {
	const length = 200
	permits := make(chan struct{}, length)
	p := open(t, Options{Prefetch: 1}, serve(t, source{length: length, before: func(ctx context.Context, _ label) error {
		select {
		case <-permits:
		case <-ctx.Done():
		}
		return nil
	}})).Begin()
	for range length - 1 { // both wait for one batch, and either may wake first
		ctx, stop := context.WithCancel(patient(t))
		peeked := testkit.Start(func() []tensor.Batch {
			batches, _ := p.Peek(ctx)
			return batches
		})
		permits <- struct{}{}
		take(t, p, 1)
		stop()
		releaseBatches(testkit.Receive(t, peeked))
		require.False(t, p.Take())
	}
}
