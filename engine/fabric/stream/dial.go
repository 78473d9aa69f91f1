package stream

import (
	"context"

	"podlink/engine/fabric"
	"podlink/engine/internal/random"
	"podlink/engine/status"
)

// Dial opens count pipes to one node and shakes hands on each. With a count of
// 0 it only finds out who is there, and returns no pipe.
func Dial(ctx context.Context, config Config, route fabric.Route, count int, open func(context.Context) (Pipe, error)) (Terms, []Pipe, error) {
	config = config.withDefaults()
	at := place{connection: random.Uint64(), count: count}
	var (
		terms Terms
		pipes []Pipe
	)
	for ; at.index < max(count, 1); at.index++ {
		pipe, err := open(ctx)
		if err == nil {
			pipes = append(pipes, pipe)
			firstIncarnation := terms.Info.Life
			err = withinDeadline(ctx, pipe, func() (err error) {
				terms, err = config.greet(pipe, route, at)
				return err
			})
			if err == nil && at.index > 0 && terms.Info.Life != firstIncarnation {
				err = status.Errorf(status.Unavailable, "two different nodes answered at this address")
			}
		}
		if err != nil {
			CloseAll(pipes)
			return Terms{}, nil, err
		}
	}
	if count == 0 {
		CloseAll(pipes)
		return terms, nil, nil
	}
	return terms, pipes, nil
}

// CloseAll closes the pipes that are not nil.
func CloseAll(pipes []Pipe) {
	for _, pipe := range pipes {
		if pipe != nil {
			_ = pipe.Close()
		}
	}
}
