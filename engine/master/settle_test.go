package master_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/master"
	"podlink/engine/status"
)

func TestAStepThatOutlastsItsLimitFailsThoughTheTimerIsLate(t *testing.T) {
	for range 100 {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Microsecond)
		deadline, _ := ctx.Deadline()
		for time.Now().Before(deadline) {
			continue // a step that keeps its thread, so that no timer runs there
		}
		_, err := master.Settle(ctx, master.Result{}, nil)
		cancel()
		require.Equal(t, status.DeadlineExceeded, status.CodeOf(err))
	}
}
