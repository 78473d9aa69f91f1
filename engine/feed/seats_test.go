package feed

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestConsumersThatRestartAtOnceTakeTheirSeatsBack(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNodeWith(t, nodeOptions{peerTimeout: 4 * time.Second})
		f := w.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
		first, second := newNode(t), newNode(t)
		stepTogether(first.read(consumer(0), w), second.read(consumer(1), w), 5)
		testkit.Eventually(t, func() bool { return f.Stats().Taken == 10 })
		first.crash()
		second.crash()

		a, b := stepTogether(newNode(t).read(consumer(0), w), newNode(t).read(consumer(1), w), 3)
		assert.Equal(t, [][]int{{10, 12, 14}, {11, 13, 15}}, [][]int{a, b})
	})
}

func TestANewSetDoesNotStartWithADeadConsumerOfTheLast(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, doomed := newNodeWith(t, nodeOptions{peerTimeout: 4 * time.Second}), newNode(t)
		f := w.serve(counting{end: 4}, ServeOptions{Consumers: 2})
		doomed.read(consumer(0), w)
		testkit.Eventually(t, func() bool { return f.Stats().Readers == 1 })
		doomed.crash()
		assert.Equal(t, [][]int{{1, 3}, {0, 2}}, restOfAll(newNode(t).read(consumer(1), w), newNode(t).read(consumer(0), w)))
	})
}

func TestALiveConsumerKeepsItsSeat(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNode(t)
		w.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 1})
		seated := newNode(t).read(consumer(0), w)
		testkit.Eventually(t, func() bool { return seated.Stats().Workers[0].State == "reading" })
		_, err := newNode(t).read(consumer(0), w).readUpTo(1)
		assert.ErrorContains(t, err, "consumer 0 is reading already")
		assert.Equal(t, testkit.Range(0, 100), seated.some(100))
	})
}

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
