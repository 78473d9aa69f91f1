// Package taskrunner shares one source of elements among consumers, in one of
// three ways: first come first served, through a cache that several trainers
// read at their own pace, or in coordinated rounds.
//
// A Source is the bounded queue between a producer and one runner, and its lock
// is the runner's too. Nothing waits, and no host code runs, under that lock.
//
// Every method may be called from any goroutine. A call whose context ends is
// withdrawn: it consumes nothing and no longer counts towards a round. A call whose
// deadline has already passed still gets an element that is ready.
package taskrunner

import (
	"context"
	"errors"
	"slices"

	"podlink/engine/status"
	"podlink/engine/tensor"
)

// ErrEnd is the end of a source. The errors with which the caching and
// round-robin runners refuse the end wrap it.
var ErrEnd = errors.New("the source has ended")

// DefaultCacheBytes is the budget that Create gives a caching runner.
const DefaultCacheBytes = 10 << 30

// Request has the fields of tf.data service's GetElementRequest that runners read.
type Request struct {
	// ConsumerIndex, RoundIndex and SkippedPreviousRound are for round-robin.
	ConsumerIndex        int64
	RoundIndex           int64
	SkippedPreviousRound bool
	// AllowSkip accepts a skip instead of a wait. The caching runner ignores it.
	AllowSkip bool
	// TrainerID is for the caching runner.
	TrainerID string
}

// Element is a batch and its position in the source's stream. Whoever receives
// one must Release it. Those of the caching and round-robin runners share their
// memory with other readers and must not be written to.
type Element struct {
	tensor.Batch
	Index int64
}

// Result is an element, an end of sequence (which has an index) or a skip.
type Result struct {
	Element
	EndOfSequence bool
	Skip          bool
}

// Quota bounds one Take. Zero means no bound, and the first element is taken
// whatever its size.
type Quota struct {
	Elements int
	Bytes    int
	// NoWait makes Take return nothing, and no error, where it would have waited.
	NoWait bool
}

// admits reports whether an element may follow those taken so far.
func (q Quota) admits(taken, takenBytes, nextBytes int) bool {
	return taken == 0 || (q.Elements <= 0 || taken < q.Elements) && (q.Bytes <= 0 || takenBytes+nextBytes <= q.Bytes)
}

// makeRoom grows a list for as many of the ready elements as the quota would admit if all
// were as large as the first. Growing it one by one would leave as much garbage again.
func (q Quota) makeRoom(list []Element, ready, firstBytes int) []Element {
	if q.Elements > 0 {
		ready = min(ready, q.Elements)
	}
	if q.Bytes > 0 && firstBytes > 0 {
		ready = min(ready, q.Bytes/firstBytes)
	}
	return slices.Grow(list, ready)
}

// Stats describes a runner at one moment.
type Stats struct {
	// Produced counts the elements that the source has yielded.
	Produced           int64 `json:"produced"`
	PrefetchedElements int   `json:"prefetched_elements"`
	PrefetchedBytes    int64 `json:"prefetched_bytes"`
	// Waiting counts the calls that are blocked.
	Waiting int `json:"waiting"`

	// The rest is for the caching runner. A read is a miss if it moved the window.
	Hits        int64 `json:"hits"`
	Misses      int64 `json:"misses"`
	WindowBytes int64 `json:"window_bytes"`
}

// Runner is what the three runners have in common.
type Runner interface {
	// GetNext answers one request.
	GetNext(ctx context.Context, request Request) (Result, error)
	// Cancel gives CANCELLED to waiting and later calls, releases what the runner
	// has and tells the source to stop. It does not wait, and may be repeated.
	Cancel()
	// Close is Cancel, and then closes the source; see Source.Close.
	Close()
	Stats() Stats
}

// Options tune a runner. The zero value gives the defaults.
type Options struct {
	// The source is read ahead until either bound is reached, but always far
	// enough for one call or one round.
	PrefetchElements int
	PrefetchBytes    int64
	// StopAtEnd makes the first end of the source final. Otherwise an iterator
	// is asked again, except by the round-robin runner.
	StopAtEnd bool
}

// Task has the fields of tf.data service's TaskDef and WorkerConfig that
// choose a runner.
type Task struct {
	// NumConsumers, if present, selects round-robin.
	NumConsumers *int64
	// UseCrossTrainerCache selects caching, with CacheBytes if that is positive.
	UseCrossTrainerCache bool
	CacheBytes           int64
}

// Create returns the runner that a task asks for. Like the constructors, it
// takes the source over even if it fails.
func Create(task Task, source *Source, options Options) (Runner, error) {
	switch {
	case task.NumConsumers != nil:
		if n := source.Cardinality(); *task.NumConsumers > 0 && n != InfiniteCardinality && n != UnknownCardinality {
			return nil, source.refuse(status.Errorf(status.FailedPrecondition,
				"create round-robin runner: the source has %d elements, but coordinated reads need an endless one; repeat it", n))
		}
		return asRunner(NewRoundRobin(source, *task.NumConsumers, options))
	case task.UseCrossTrainerCache:
		if task.CacheBytes <= 0 {
			task.CacheBytes = DefaultCacheBytes
		}
		return asRunner(NewCaching(source, task.CacheBytes, options))
	default:
		return asRunner(NewFCFS(source, options))
	}
}

// asRunner returns a nil interface on failure, rather than one that wraps a nil pointer.
func asRunner[R Runner](runner R, err error) (Runner, error) {
	if err != nil {
		return nil, err
	}
	return runner, nil
}

// base gives a runner the methods that its source carries out.
type base struct{ source *Source }

// Cancel implements Runner.
func (b base) Cancel() { b.source.cancel(errCancelled) }

// Close implements Runner.
func (b base) Close() { b.source.Close() }

// Stats implements Runner.
func (b base) Stats() Stats {
	b.source.mu.Lock()
	defer b.source.mu.Unlock()
	return b.source.stats()
}

var errCancelled = &status.Error{Code: status.Cancelled, Message: "the task runner was cancelled"}
