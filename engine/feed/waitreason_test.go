package feed

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
)

func TestATimeOutNamesTheConsumersThatAreWaitedFor(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		timeOut := func(wait func(context.Context) error) string {
			for {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				err := wait(ctx)
				if cancel(); err != nil {
					require.Equal(t, status.DeadlineExceeded, status.CodeOf(err))
					return err.Error()
				}
			}
		}
		w, n := newSlowNode(t, quick), newSlowNode(t, quick)
		f := w.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 4})
		r := n.read(consumer(2), w)
		next := func(ctx context.Context) error {
			batch, err := r.Next(ctx)
			batch.Release()
			return err
		}
		assert.Contains(t, timeOut(next), "consumers 0, 1, 3 of 4 have not come")
		n.read(consumer(0), w)
		n.read(consumer(3), w)
		assert.Contains(t, timeOut(next), "consumer 1 of 4 has not come")
		assert.Contains(t, timeOut(func(ctx context.Context) error { return f.Wait(ctx, 1) }), "consumer 1 of 4 has not come")
		n.read(consumer(1), w)
		assert.Contains(t, timeOut(next), "consumers 0, 1, 3 of 4 have not taken the earlier rounds")
	})
}
