package dataset

import (
	"context"

	"podlink/engine/internal/delivery"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
)

// PutKeys gives a pass over a keyed data set the keys of the indexes or splits from first on, and takes
// their references over. Those that it has, or that lie before its start, are ignored. last says that no
// more follow. It waits as Dataset.Describe does, and never for room.
//
// It returns the index of the key that it needs next, and how many it wants now. Call it before
// each wait for a batch, at first with no keys, and again until it wants none.
func (p *Pass) PutKeys(ctx context.Context, first int64, keys []tensor.Batch, last bool) (next int64, wanted int, err error) {
	d := p.dataset
	d.mu.Lock()
	defer d.mu.Unlock()
	unused := keys
	defer func() { d.mu.Later(func() { releaseBatches(unused) }) }()
	if p.final != nil {
		return first + int64(len(keys)), 0, nil // the next read says why
	}
	if err := d.awaitSpec(ctx); err != nil || p.final != nil {
		return first + int64(len(keys)), 0, p.describe(err)
	}
	if !p.planned {
		p.plan()
	}
	next = p.nextKey()
	end := first + int64(len(keys))
	switch {
	case !d.spec.Keyed:
		err = status.Errorf(status.FailedPrecondition, "it is not keyed, so its workers take no keys")
	case first < 0 || first > next:
		err = invalid("the keys start at %d, but the next one is %d", first, next)
	case end > next && p.keysEnded:
		err = invalid("there are keys after the last")
	case d.spec.Splits && (end > d.spec.Count || last && end < d.spec.Count):
		err = invalid("there are %d keys, but there must be one for each of the %d splits", end, d.spec.Count)
	case last && end < next:
		err = status.Errorf(status.OutOfRange, "the keys end after %d, but the pass is at %d", end, next)
	}
	if err != nil {
		return next, 0, p.describe(err)
	}
	if end > next {
		unused = keys[:next-first]
		p.addKeys(keys[next-first:])
	}
	p.keysEnded = p.keysEnded || last
	d.schedule()
	d.changed.Broadcast()
	return max(next, end), p.keysWanted(), nil
}

func (p *Pass) nextKey() int64 {
	if p.dataset.spec.Splits {
		return int64(len(p.keys))
	}
	return p.indexAt(p.step + int64(len(p.keys)))
}

func (p *Pass) addKeys(keys []tensor.Batch) {
	from := p.step + int64(len(p.keys))
	p.keys = append(p.keys, keys...)
	if p.dataset.spec.Splits {
		return
	}
	if n := len(p.tracks); n > 0 && p.tracks[n-1].isUntouched() {
		p.tracks[n-1].limit += int64(len(keys))
	} else {
		p.addRun(from, from+int64(len(keys)))
	}
}

// keysWanted asks for enough to keep the workers busy until the user has taken what one Peek shows.
func (p *Pass) keysWanted() int {
	d := p.dataset
	switch {
	case p.keysEnded:
		return 0
	case d.spec.Splits: // and one more, to find their end
		return int(d.spec.Count) + 1 - len(p.keys)
	}
	_, window := d.limits(d.threads())
	if d.options.Prefetch == 0 {
		window += d.chunk()
	}
	return max(0, window-len(p.keys))
}

// errNoKeys is the outcome of a wait that finds no keys. Nobody else is expected to bring any.
var errNoKeys = status.Errorf(status.FailedPrecondition, "it is keyed, and the pass has no key for its next batch; read it with keys")

// keysOf returns the keys for an order of up to count batches, with references of their own, and the
// number of batches that it may then have.
func (p *Pass) keysOf(t *track, count int) ([]taskrunner.Element, int) {
	switch {
	case !p.dataset.spec.Keyed:
		return nil, count
	case t.split >= 0:
		return []taskrunner.Element{{Batch: p.keys[t.split].Retain()}}, count
	}
	keys := make([]taskrunner.Element, count)
	for i := range keys {
		keys[i].Batch = p.keys[t.next-p.step+int64(i)]
	}
	keys = keys[:delivery.Fitting(keys, 1, count)]
	for i := range keys {
		keys[i].Retain()
	}
	return keys, len(keys)
}

// releaseKey follows the take of a batch.
func (p *Pass) releaseKey() {
	if d := p.dataset; d.spec.Keyed && !d.spec.Splits {
		d.mu.Later(p.keys[0].Release)
		p.keys[0], p.keys = tensor.Batch{}, p.keys[1:]
	}
}

// lacksKeys reports whether a pass over keyed splits cannot start yet.
func (p *Pass) lacksKeys() bool {
	spec := p.dataset.spec
	return spec.Keyed && spec.Splits && int64(len(p.keys)) < spec.Count
}
