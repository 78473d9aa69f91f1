package main

// #include "bridge.h"
import "C"

import (
	"context"
	"math"
	"time"
)

type cancellation struct {
	ctx    context.Context
	cancel context.CancelFunc
}

var cancellations = newHandles("cancellation", func(c cancellation) { c.cancel() })

// expired serves every call with a time-out of 0.
var expired, _ = context.WithDeadline(context.Background(), time.Time{})

// callContext is the context of a blocking call; defer its stop function. It
// makes a timer only for a positive time-out.
func callContext(timeoutMicros C.int64_t, handle C.PodlinkCancellation) (ctx context.Context, stop func()) {
	ctx = context.Background()
	if handle != 0 {
		ctx = cancellations.get(handle).ctx
	}
	switch {
	case timeoutMicros < 0 || ctx.Err() != nil:
		return ctx, func() {}
	case timeoutMicros == 0:
		return expired, func() {}
	default:
		timed := &lazyDeadline{parent: ctx, deadline: time.Now().Add(duration(timeoutMicros))}
		return timed, timed.stop
	}
}

// duration converts microseconds, and saturates where they would overflow.
func duration(micros C.int64_t) time.Duration {
	const limit = math.MaxInt64 / C.int64_t(time.Microsecond)
	return time.Duration(max(-limit, min(micros, limit))) * time.Microsecond
}

//export goPodlinkCancellationCreate
func goPodlinkCancellationCreate(out *C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "cancellation")
		ctx, cancel := context.WithCancel(context.Background())
		*out = cancellations.add(cancellation{ctx, cancel})
		return nil
	})
}

//export goPodlinkCancel
func goPodlinkCancel(handle C.PodlinkCancellation, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		cancellations.get(handle).cancel()
		return nil
	})
}
