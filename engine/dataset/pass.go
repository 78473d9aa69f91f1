package dataset

import (
	"errors"
	"math"
	"slices"
	"time"

	"podlink/engine/status"
	"podlink/engine/tensor"
)

// ErrEnd is the end of a pass.
var ErrEnd = errors.New("the pass has ended")

var errPassClosed = status.Errorf(status.Cancelled, "the pass is closed")

// endless is the limit of a split whose end has not come.
const endless = math.MaxInt64

// Pass is one iteration over a data set. Its methods may be called from any goroutine, and the
// data set's lock guards it.
type Pass struct {
	dataset *Dataset
	start   position
	moves   int // see Dataset.moves
	// repeated says that the user has chosen its epoch again after its last batch.
	repeated bool
	// interrupted is the pass that was being read when this one began.
	interrupted *Pass
	// warned says that the user knows that the state does not follow it.
	warned bool
	// final, once it is set, is the answer to every read.
	final error

	planned bool
	// tracks has the work that is begun or next. The first width of them take turns, from the front.
	tracks   []*track
	width    int
	unopened []splitRun
	// step counts the batches that were taken, up to steps. For splits it includes those before start.
	step, steps int64
	padding     bool
	lapStep     int64 // the step at which the padding last began
	borrowing   bool  // the rank's own splits are empty, so it pads with all
	peeked      int   // how many batches the latest Peek returned that Take may still take
	turn        []cursor

	// keys has those of the indexes from step on, or those of all the splits.
	keys      []tensor.Batch
	keysEnded bool
}

// plan makes the first tracks, once the data set is known.
func (p *Pass) plan() {
	spec, o := p.dataset.spec, &p.dataset.options
	p.planned, p.width, p.steps, p.lapStep = true, 1, endless, -1
	switch {
	case spec.Splits:
		p.step, p.padding, p.unopened = p.start.step, p.start.padding, slices.Clone(p.start.left)
		if !p.start.begun {
			p.unopened = share(spec.Count, o.Rank, o.WorldSize)
		}
		if o.Steps > 0 {
			p.steps = o.Steps
		} else if p.padding {
			p.unopened, p.padding = nil, false
		}
		p.openSplits(o.Interleave)
		p.width = max(1, len(p.tracks))
	case !spec.Keyed:
		left := spec.Count - p.start.done
		p.steps = o.stepsFor(left)
		own := min(p.steps, dealt(left, o.Rank, o.WorldSize))
		p.addRun(0, own)
		p.addRun(own, p.steps) // the padding starts over at the first index
	}
}

func (p *Pass) addRun(from, to int64) {
	if from < to {
		p.tracks = append(p.tracks, &track{pass: p, split: -1, taken: from, next: from, limit: to})
	}
}

// indexAt returns the index of a step.
func (p *Pass) indexAt(step int64) int64 {
	d := p.dataset
	index := p.start.done + int64(d.options.Rank) + step*int64(d.options.WorldSize)
	if d.spec.Keyed {
		return index
	}
	return index % d.spec.Count
}

// openSplits makes tracks for the next splits, until there are that many.
func (p *Pass) openSplits(tracks int) {
	for len(p.tracks) < tracks && len(p.unopened) > 0 {
		run := &p.unopened[0]
		p.tracks = append(p.tracks, &track{pass: p, split: run.first, taken: run.taken, next: run.taken, limit: endless})
		if run.first, run.count = run.first+run.stride, run.count-1; run.count == 0 {
			p.unopened = p.unopened[1:]
		}
	}
}

// pad starts another lap over the rank's splits, to fill its steps. If those are empty, it is over all splits.
func (p *Pass) pad() error {
	spec, o := p.dataset.spec, &p.dataset.options
	wasEmpty := p.lapStep == p.step
	if wasEmpty && p.borrowing || spec.Count == 0 {
		return status.Errorf(status.FailedPrecondition, "rank %d is to take %d steps, but the splits have no batches", o.Rank, p.steps)
	}
	p.padding, p.lapStep, p.borrowing = true, p.step, p.borrowing || wasEmpty
	p.unopened = share(spec.Count, o.Rank%int(spec.Count), o.WorldSize)
	if p.borrowing {
		p.unopened = share(spec.Count, 0, 1)
	}
	p.openSplits(o.Interleave)
	p.width = len(p.tracks)
	return nil
}

// returned counts the batches that the user has had from the pass.
func (p *Pass) returned() int64 { return max(0, p.step-p.start.step) }

// isExhausted reports whether the user has had every batch of a pass whose length was known. An epoch
// of one batch does not count, since a peek would skip it.
func (p *Pass) isExhausted() bool {
	return p.returned() > 0 && p.step >= p.steps && !p.dataset.spec.Keyed && (p.steps > 1 || !p.start.isStart())
}

// position returns the place after the batches that were taken.
func (p *Pass) position() position {
	d, at := p.dataset, p.start
	switch {
	case !p.planned || p.step == at.step:
	case d.spec.Splits:
		at = position{epoch: at.epoch, begun: true, step: p.step, padding: p.padding}
		for _, t := range p.tracks {
			at.left = appendSplit(at.left, t.split, t.taken)
		}
		// The state must not show which of the next splits happen to be open already.
		for _, run := range p.unopened {
			for ; run.count > 0 && !continues(at.left, run); run.first, run.count = run.first+run.stride, run.count-1 {
				at.left = appendSplit(at.left, run.first, run.taken)
			}
			if run.count > 0 {
				at.left[len(at.left)-1].count += run.count
			}
		}
	case d.spec.Keyed:
		at.done += p.step
	default:
		at.done = min(at.done+p.step*int64(d.options.WorldSize), d.spec.Count)
	}
	return at
}

// follow makes p the pass that the state follows, unless the user has moved on since it began.
func (p *Pass) follow() {
	if d := p.dataset; p.moves == d.moves {
		d.current, d.stray, d.start = p, nil, position{epoch: p.start.epoch} // a loaded position is used once
	} else {
		d.stray = p
	}
}

// endPeek gives the state back to a loop, if the pass was only a look at one batch in the middle of that.
func (p *Pass) endPeek() {
	if d, loop := p.dataset, p.interrupted; loop != nil && loop.final == nil && d.current == p && p.returned() <= 1 {
		loop.moves = d.moves // a peek in the loop's last step has moved on to the next epoch
		loop.follow()
	}
}

// finish makes err the answer to every later read, and lets go of all that the user has not taken.
// The tracks keep their positions, for the state.
func (p *Pass) finish(err error) {
	if p.final != nil {
		return
	}
	d, keys := p.dataset, p.keys
	p.final, p.keys, p.interrupted = err, nil, nil
	for _, t := range p.tracks {
		t.discard()
	}
	d.mu.Later(func() { releaseBatches(keys) })
	if i := slices.Index(d.passes, p); i >= 0 {
		d.passes = slices.Delete(d.passes, i, i+1)
		d.reading.Stop(time.Now())
	}
}

// Close ends the pass. Batches that were taken stay valid. It may be repeated.
func (p *Pass) Close() {
	p.dataset.update(func() {
		p.endPeek()
		p.finish(errPassClosed)
	})
}

// Dataset returns the data set that the pass reads.
func (p *Pass) Dataset() *Dataset { return p.dataset }
