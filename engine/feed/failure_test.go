package feed

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/tests/testkit"
)

func TestASourcesTimeOutOrCancellationIsNotTheReadersOwn(t *testing.T) {
	for _, failure := range []error{context.DeadlineExceeded, context.Canceled} {
		inEveryMode(t, func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions) {
			f := w.serve(counting{end: 2, last: failure}, serve)
			got, err := n.read(read, w).readUpTo(-1)
			assert.Equal(t, testkit.Range(0, 2), got)
			for _, err := range []error{err, f.Wait(soon(t), 1)} {
				testkit.RequireCode(t, status.Aborted, err, failure.Error())
				assert.NotErrorIs(t, err, failure)
			}
		})
	}
}

func TestAFailedSourceShowsBeforeAnyReaderComesAndIsNeverFinished(t *testing.T) {
	inEveryMode(t, func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions) {
		f := w.serve(counting{end: 2, last: status.Errorf(status.DataLoss, "bad record")}, serve)
		testkit.Eventually(t, func() bool { return f.Stats().Error == "bad record" })
		got, _ := n.read(read, w).readUpTo(-1)
		assert.Equal(t, testkit.Range(0, 2), got)
		require.ErrorContains(t, f.Wait(soon(t), 1), "bad record")
		assert.False(t, f.Stats().Finished)
		assert.Equal(t, int64(1), w.meters.sourcesFailed.Value())
	})
}

func TestASourceThatEndsBeforeItsCardinalityHasFailed(t *testing.T) {
	inEveryMode(t, func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions) {
		serve.Pool = memory.NewSharedPool()
		_, err := w.Serve("f", taskrunner.Pull(&counting{end: 4, pool: serve.Pool}, 10), serve)
		require.NoError(t, err)
		got, err := n.read(read, w).readUpTo(-1)
		assert.Equal(t, testkit.Range(0, 4), got)
		assert.ErrorContains(t, err, "ended after 4 batches, but its cardinality is 10")
	})
}
