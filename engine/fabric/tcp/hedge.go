package tcp

import (
	"context"
	"time"

	"podlink/engine/fabric/stream"
	"podlink/engine/status"
)

// attemptsPerDial is how many attempts may start within the time that a link has to reconnect.
const attemptsPerDial = 4

// dialed is the outcome of one attempt.
type dialed struct {
	terms stream.Terms
	pipes []stream.Pipe
	err   error
}

// hedge returns the first outcome of attempt, which it starts again, beside the
// earlier ones, each time that interval passes. One socket that is stalled, or
// waits for a record whose length was altered, would otherwise cost the link.
func hedge(ctx context.Context, interval time.Duration, attempt func(ctx context.Context, earlier int) dialed) dialed {
	ctx, cancel := context.WithCancel(ctx)
	outcomes, running := make(chan dialed, attemptsPerDial), 0
	defer func() {
		cancel()
		for range running - 1 {
			stream.CloseAll((<-outcomes).pipes)
		}
	}()
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		if running < attemptsPerDial {
			earlier := running
			running++
			go func() {
				defer status.Recover(func(bug error) { outcomes <- dialed{err: bug} })
				outcomes <- attempt(ctx, earlier)
			}()
		}
		select {
		case first := <-outcomes:
			return first
		case <-ticker.C:
		}
	}
}
