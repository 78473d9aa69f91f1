package pod

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestLaterTransfersDoNotOvertakeALargeOne(t *testing.T) {
	for name, key := range map[string]string{"that fit": "other", "that would share": "small"} {
		t.Run(name, func(t *testing.T) {
			q := newQuota(10)
			releaseSmall := testkit.Must(q.acquire(t.Context(), "small", 1))
			large := start(func() (func(), error) { return q.acquire(t.Context(), "large", 10) })
			testkit.Eventually(t, func() bool {
				ctx, stop := context.WithTimeout(t.Context(), 20*time.Millisecond)
				defer stop()
				release, err := q.acquire(ctx, key, 1)
				if err == nil {
					release()
				}
				return status.CodeOf(err) == status.DeadlineExceeded
			})
			later := start(func() (func(), error) { return q.acquire(t.Context(), key, 1) })
			releaseSmall()
			testkit.Must(large())()
			testkit.Must(later())()
			require.Zero(t, q.used)
		})
	}
}

func TestATransferThatGivesUpLetsTheNextIn(t *testing.T) {
	q := newQuota(10)
	defer testkit.Must(q.acquire(t.Context(), "first", 1))()
	ctx, stop := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer stop()
	testkit.RequireCode(t, status.DeadlineExceeded, testkit.ErrOf(q.acquire(ctx, "large", 10)))
	testkit.Must(q.acquire(t.Context(), "next", 1))()
}
