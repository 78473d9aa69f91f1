package feed

import (
	"errors"

	"podlink/engine/internal/delivery"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// fail records the source's first error. It takes the lock.
func (f *Feed) fail(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failure == nil && !f.closed {
		f.failure = delivery.Permanent(err)
		f.service.meters.sourcesFailed.Add(1)
		f.mu.Later(func() { f.service.hub.Log().Error("a feed's source failed", "feed", f.name, "error", err) })
	}
}

// checkEnd turns an end that comes before the source's cardinality into an error.
func (f *Feed) checkEnd(err error) error {
	if promised := f.source.Cardinality(); promised > 0 && errors.Is(err, taskrunner.ErrEnd) {
		if produced := f.runner.Stats().Produced; produced < promised {
			return status.Errorf(status.DataLoss, "it ended after %d batches, but its cardinality is %d", produced, promised)
		}
	}
	return err
}

// endingOf turns the reason that a source is over into what readers are told.
func endingOf(final error) ending {
	if errors.Is(final, taskrunner.ErrEnd) {
		return ending{kind: finished}
	}
	return ending{kind: failed, err: status.Annotate(final, "its source failed")}
}
