package feed

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestAReaderThatComesBackEarlyGetsTheNextEpoch(t *testing.T) {
	inEveryMode(t, func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions) {
		r := n.read(read, w)
		for epoch := range 3 {
			time.Sleep(timers.FeedBriefWait / 2)
			f := w.serve(counting{next: 10 * epoch, end: 10*epoch + 10}, serve)
			assert.Equal(t, testkit.Range(10*epoch, 10*epoch+10), r.rest())
			assert.False(t, r.Stats().Workers[0].Reread)
			r = n.read(read, w)
			require.NoError(t, f.Wait(soon(t), 1))
		}
	})
}

func TestReadingAFinishedFeedAgainIsReported(t *testing.T) {
	inEveryMode(t, func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions) {
		f := w.serve(counting{end: 3}, serve)
		n.read(read, w).rest()
		again := n.read(read, w)
		assert.Empty(t, again.rest())
		assert.True(t, again.Stats().Workers[0].Reread)
		assert.Equal(t, int64(1), n.meters.rereads.Value())
		assert.Equal(t, status.DeadlineExceeded, status.CodeOf(f.Wait(soon(t), 3)), "waiting must not count as more readers")
	})
}

func TestAnOlderWorkersFinishedFeedIsReportedToo(t *testing.T) {
	inEveryMode(t, func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions) {
		w.hub.Handle(methodIdentify.Name, rpc.Handler{Serve: func(r *rpc.Incoming) { r.Fail(status.Errorf(status.Unimplemented, "no such method")) }})
		w.serve(counting{end: 3}, serve)
		n.read(read, w).rest()
		again := n.read(read, w)
		assert.Empty(t, again.rest())
		assert.True(t, again.Stats().Workers[0].Reread)
	})
}

func TestATrainerThatComesLateEndsAtOnce(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newSlowNode(t, quick)
		w.serve(counting{end: 3}, ServeOptions{})
		newSlowNode(t, quick).read(plain, w).rest()
		start, late := time.Now(), newSlowNode(t, quick).read(plain, w)
		assert.Empty(t, late.rest())
		assert.False(t, late.Stats().Workers[0].Reread)
		assert.Less(t, time.Since(start), timers.FeedBriefWait/10)
	})
}

func TestOneConsumerThatReadsAgainDoesNotWaitForTheOthers(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newSlowNode(t, quick), newSlowNode(t, quick)
		w.serve(counting{end: 4}, ServeOptions{Consumers: 2})
		restOfAll(n.read(consumer(0), w), n.read(consumer(1), w))
		again := n.read(consumer(1), w)
		assert.Empty(t, again.rest())
		assert.True(t, again.Stats().Workers[0].Reread)
	})
}

func TestALatecomerDoesNotKeepTheNameFromBeingServedAgain(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		slow := delays{fixed(time.Second), fixed(time.Second)}
		w := newSlowNode(t, slow)
		f := w.serve(counting{end: 1}, ServeOptions{})
		newSlowNode(t, quick).read(plain, w).rest()
		require.NoError(t, f.Wait(soon(t), 1))
		late := newSlowNode(t, quick).read(plain, w)
		testkit.Eventually(t, func() bool { return f.Stats().Readers == 1 })
		w.serve(counting{end: 1}, ServeOptions{})
		assert.Empty(t, late.rest())
	})
}
