package taskrunner

import (
	"cmp"

	"podlink/engine/tensor"
)

// The default prefetch. It is deep in elements so that waking a thread, which
// costs as much as passing a hundred small elements, happens seldom.
const (
	DefaultPrefetchElements = 1024
	DefaultPrefetchBytes    = 16 << 20
)

// outcome is the answer to one pull: an element, or an error that may be ErrEnd.
type outcome struct {
	Element
	bytes int
	err   error
}

func isEnd(err error) bool { return err == ErrEnd } //nolint:errorlint // the queue stores it unwrapped

// queue has the outcomes that have been produced and not yet read.
type queue struct {
	outcomes deque[outcome]
	bytes    int64
	failures int
	// final, if set, follows the outcomes for ever.
	final error

	nextIndex, produced int64

	minElements int64
	maxElements int
	maxBytes    int64
}

func (q *queue) setLimits(options Options, minElements int64) {
	q.minElements = minElements
	q.maxElements = cmp.Or(options.PrefetchElements, DefaultPrefetchElements)
	q.maxBytes = cmp.Or(options.PrefetchBytes, DefaultPrefetchBytes)
}

func (q *queue) elements() int { return q.outcomes.count - q.failures }

// full reports whether the producer must pause. A queued failure counts as full, or a source
// that has ended or is broken would be asked a thousand times for nothing.
func (q *queue) full() bool {
	n := q.outcomes.count
	return q.failures > 0 || int64(n) >= q.minElements && (n >= q.maxElements || q.bytes >= q.maxBytes)
}

// low reports whether a paused producer may go on. The gap between low and full lets it run in bursts.
func (q *queue) low() bool {
	n := q.outcomes.count
	return q.failures == 0 && (int64(n) < q.minElements || n <= q.maxElements/2 && q.bytes <= q.maxBytes/2)
}

func (q *queue) addElement(b *tensor.Batch) {
	o := q.outcomes.addBack()
	o.Tensors, o.Structure, o.Index, o.bytes = b.Tensors, b.Structure, q.nextIndex, b.PayloadBytes()
	q.bytes += int64(o.bytes)
	q.nextIndex++
	q.produced++
}

func (q *queue) addFailure(err error) {
	*q.outcomes.addBack() = q.failure(err)
	q.failures++
}

// failure returns the outcome for an error. An end of sequence takes an index, and other errors do not.
func (q *queue) failure(err error) outcome {
	o := outcome{err: err}
	if isEnd(err) {
		o.Index = q.nextIndex
		q.nextIndex++
	}
	return o
}

func (q *queue) putBack(e Element) {
	bytes := e.PayloadBytes()
	q.outcomes.pushFront(outcome{Element: e, bytes: bytes})
	q.bytes += int64(bytes)
}

// ready reports whether pop may be called.
func (q *queue) ready() bool { return q.outcomes.count > 0 || q.final != nil }

// nextElement returns the next outcome without taking it, or nil unless that is an element.
func (q *queue) nextElement() *outcome {
	if q.outcomes.count == 0 || q.outcomes.at(0).err != nil {
		return nil
	}
	return q.outcomes.at(0)
}

// pop takes the next outcome. It fills in the caller's Element, because copying
// a returned one would add a tenth to the cost of a read.
func (q *queue) pop(into *Element) error {
	if q.outcomes.count == 0 {
		*into = q.failure(q.final).Element
		return q.final
	}
	next := q.outcomes.at(0)
	*into = next.Element
	err := next.err
	if q.bytes -= int64(next.bytes); err != nil {
		q.failures--
	}
	q.outcomes.dropFront()
	return err
}

// lastFailure returns the queued failure, if there is one. Nothing is added
// behind a failure, so it is the last outcome.
func (q *queue) lastFailure() error {
	if q.failures == 0 {
		return nil
	}
	return q.outcomes.at(q.outcomes.count - 1).err
}

func (q *queue) makeLastFailureFinal() {
	last := q.outcomes.popBack()
	q.failures, q.final = 0, last.err
	if isEnd(last.err) {
		q.nextIndex = last.Index
	}
}
