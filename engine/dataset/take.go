package dataset

import (
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/internal/delivery"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// BatchID names a batch of a pass. It is never 0.
type BatchID = delivery.BatchID

// Next waits for the next batch, which the caller must release. It returns ErrEnd at the end. If ctx
// ends, no batch is lost. After the failure of a worker's source, another call tries that batch again.
func (p *Pass) Next(ctx context.Context) (tensor.Batch, error) {
	d := p.dataset
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := p.await(ctx); err != nil {
		return tensor.Batch{}, err
	}
	batch, err := d.service.handOut(p.tracks[0].held[0].Batch)
	if err == nil {
		p.peeked = 0 // a Peek may have returned during the wait
		p.takeFirst()
	}
	return batch, err
}

// Peek waits like Next, but returns one batch or several without taking any. It is for a language
// binding, where each call that may block is costly. The caller must release every batch, and must
// call Take before it passes one on to the user.
func (p *Pass) Peek(ctx context.Context) ([]tensor.Batch, error) {
	d := p.dataset
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := p.await(ctx); err != nil {
		return nil, err
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		// The caller may have peeked again since, and Take must follow that later Peek.
		return nil, p.describe(status.FromContext(ctx))
	}
	var batches []tensor.Batch
	total := 0
	for batch := range p.line {
		if total += delivery.Weight(batch); len(batches) == d.pace.Credit || len(batches) > 0 && total > delivery.MaxWeight {
			break
		}
		batches = append(batches, batch)
	}
	err := p.handOut(batches)
	if err != nil {
		return nil, err
	}
	p.peeked = len(batches)
	return batches, nil
}

// handOut gives each of the batches references of its own, or none of them.
func (p *Pass) handOut(batches []tensor.Batch) (err error) {
	for i := range batches {
		if batches[i], err = p.dataset.service.handOut(batches[i]); err != nil {
			releaseBatches(batches[:i]) // the tracks still have theirs
			return p.describe(err)
		}
	}
	return nil
}

// Take takes the next batch of the latest Peek. If it returns false, the remaining ones must not be
// used. It never waits.
func (p *Pass) Take() bool {
	p.dataset.mu.Lock()
	defer p.dataset.mu.Unlock()
	if p.peeked == 0 || p.final != nil {
		return false
	}
	p.peeked--
	p.takeFirst()
	return true
}

// PeekAhead is for a user who prepares batches ahead of need. It waits like Next, and returns the ids
// of up to count batches that are next. fresh has those of the batches whose ids are not known, in
// order. The caller must release them, and must call TakeID before it passes one on.
func (p *Pass) PeekAhead(ctx context.Context, count int, known []BatchID) (ids []BatchID, fresh []tensor.Batch, _ error) {
	if err := delivery.CheckAhead(count); err != nil {
		return nil, nil, err
	}
	p.dataset.mu.Lock()
	defer p.dataset.mu.Unlock()
	if err := p.await(ctx); err != nil {
		return nil, nil, err
	}
	total := 0
	for batch := range p.line {
		if total += batch.PayloadBytes(); len(ids) == count || len(ids) >= 2 && total > delivery.MaxAheadBytes {
			break
		}
		id := p.firstID() + BatchID(len(ids))
		if ids = append(ids, id); !slices.Contains(known, id) {
			fresh = append(fresh, batch)
		}
	}
	if err := p.handOut(fresh); err != nil {
		return nil, nil, err
	}
	return ids, fresh, nil
}

func (p *Pass) firstID() BatchID { return BatchID(p.step + 1) }

// TakeID takes a batch from PeekAhead if it is the next. It never waits.
func (p *Pass) TakeID(id BatchID) bool {
	p.dataset.mu.Lock()
	defer p.dataset.mu.Unlock()
	if p.final != nil || id != p.firstID() {
		return false
	}
	for range p.line {
		p.peeked = 0
		p.takeFirst()
		return true
	}
	return false
}

// Losses returns how often the data set has lost a worker. It is cheap enough for every step.
func (p *Pass) Losses() int {
	p.dataset.mu.Lock()
	defer p.dataset.mu.Unlock()
	return p.dataset.losses
}

func (p *Pass) describe(err error) error {
	if err == nil || err == ErrEnd { //nolint:errorlint // a source's failure may wrap it
		return err
	}
	return status.Annotate(err, "read epoch %d of data set %q", p.start.epoch, p.dataset.name)
}

// await returns nil once the first track has a batch.
func (p *Pass) await(ctx context.Context) error {
	if p.peeked = 0; p.final != nil {
		return p.describe(p.final)
	}
	return p.describe(p.dataset.await(ctx, p.ready))
}

func (p *Pass) ready() error {
	d := p.dataset
	if !p.planned {
		d.schedule()
	}
	for p.final == nil {
		if p.dropEnded() {
			d.schedule()
		}
		switch {
		case p.step >= p.steps:
			p.end()
		case len(p.tracks) > 0:
			return p.tracks[0].ready()
		case d.spec.Keyed && !p.keysEnded:
			return errNoKeys
		case p.steps == endless:
			p.end()
		default:
			if err := p.pad(); err != nil {
				return err
			}
			d.schedule()
		}
	}
	return p.final
}

// dropEnded removes the tracks whose turn it is and which have no more, and reports whether there were any.
func (p *Pass) dropEnded() (dropped bool) {
	for ; len(p.tracks) > 0 && p.tracks[0].taken == p.tracks[0].limit; dropped = true {
		p.tracks[0], p.tracks = nil, p.tracks[1:]
		p.openSplits(p.width)
	}
	return dropped
}

func (p *Pass) end() {
	d := p.dataset
	if p.moves == d.moves {
		d.moveTo(position{epoch: min(p.start.epoch+1, MaxNumber)})
	}
	p.finish(ErrEnd)
	d.schedule()
}

// cursor is a track, and how many of its batches line has shown.
type cursor struct {
	track *track
	shown int
}

// line yields the batches that are next and have arrived, in the order in which takeFirst takes them.
func (p *Pass) line(yield func(tensor.Batch) bool) {
	turn, rest := p.turn[:0], p.tracks
	defer func() {
		clear(turn[:cap(turn)])
		p.turn = turn
	}()
	for step := p.step; step < p.steps; {
		for ; len(turn) < p.width && len(rest) > 0; rest = rest[1:] {
			turn = append(turn, cursor{track: rest[0]})
		}
		if len(turn) == 0 || len(turn) < p.width && len(p.unopened) > 0 {
			return
		}
		switch c := &turn[0]; {
		case c.shown < len(c.track.held):
			if !yield(c.track.held[c.shown].Batch) {
				return
			}
			c.shown++
			step++
			rotate(turn)
		case c.track.next == c.track.limit:
			turn = slices.Delete(turn, 0, 1)
		default:
			return
		}
	}
}

// rotate moves the first item to the end.
func rotate[T any](items []T) {
	if len(items) > 1 {
		first := items[0]
		items[copy(items, items[1:])] = first
	}
}

// takeFirst counts the first batch of the line as taken.
func (p *Pass) takeFirst() {
	d := p.dataset
	changed := p.dropEnded()
	t := p.tracks[0]
	first := t.held[0]
	t.held[0], t.held = held{}, t.held[1:]
	t.taken++
	rotate(p.tracks[:min(len(p.tracks), p.width)])
	if p.padding || t.split < 0 && !d.spec.Keyed && p.start.done+int64(d.options.Rank)+p.step*int64(d.options.WorldSize) >= d.spec.Count {
		d.padded++
	}
	p.step++
	p.follow()
	p.releaseKey()
	d.taken++
	d.pace.Taken++
	d.service.meters.read.Add(1)
	d.service.meters.readBytes.Add(first.PayloadBytes())
	if first.buffers != nil {
		d.mu.Later(func() { memory.ReleaseAll(first.buffers) })
		d.pace.Measure(time.Now(), timers.FeedDelivery)
	}
	if changed || first.buffers != nil {
		d.schedule()
	}
}
