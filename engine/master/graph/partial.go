package graph

import (
	"context"
	"slices"

	"podlink/engine/master"
	"podlink/engine/status"
)

// partialRun keeps every value until its end, and runs each node at most once.
type partialRun struct {
	*plan
	slots []master.Value
	given []bool // by feed
	done  []bool // by operation
}

func (p *plan) Begin(context.Context, uint64) (master.PartialRun, error) {
	return &partialRun{
		plan: p, slots: make([]master.Value, len(p.producers)),
		given: make([]bool, len(p.feeds)), done: make([]bool, len(p.operations)),
	}, nil
}

func (r *partialRun) Check(_ context.Context, part master.Part) error {
	_, err := r.pending(part)
	return err
}

// pending marks the operations that the part has to run.
func (r *partialRun) pending(part master.Part) ([]bool, error) {
	given, needed := slices.Clone(r.given), make([]bool, len(r.operations))
	for _, feed := range part.FeedIndexes {
		given[feed] = true
	}
	missing := noSlot
	need := func(slots []int) {
		for _, slot := range slots {
			if producer := r.producers[slot]; producer != fed {
				needed[producer] = true
			} else if !given[slot] {
				missing = slot
			}
		}
	}
	need(r.slotsFetched(part))
	for i := len(needed) - 1; i >= 0; i-- {
		if needed[i] = (needed[i] || part.Last) && !r.done[i]; needed[i] {
			need(r.operations[i].inputSlots)
			need(r.operations[i].afterFeeds)
			for _, earlier := range r.operations[i].afterOperations {
				needed[earlier] = true
			}
		}
	}
	if missing != noSlot {
		return nil, status.Errorf(status.InvalidArgument, "a fetch needs %q, which has not been fed yet", r.feeds[missing])
	}
	return needed, nil
}

func (r *partialRun) slotsFetched(part master.Part) []int {
	slots := make([]int, len(part.FetchIndexes))
	for i, at := range part.FetchIndexes {
		slots[i] = r.fetches[at]
	}
	return slots
}

func (r *partialRun) Run(ctx context.Context, part master.Part) (master.Result, error) {
	needed, err := r.pending(part)
	if err != nil {
		return master.Result{}, err
	}
	for i, feed := range part.FeedIndexes {
		r.slots[feed], r.given[feed] = part.Feeds[i].Retain(), true
	}
	for i := range needed {
		if !needed[i] {
			continue
		}
		if err := r.operations[i].run(ctx, part.ID, r.slots); err != nil {
			return master.Result{}, err
		}
		r.done[i] = true
	}
	return fetch(r.slots, r.slotsFetched(part)), nil
}

func (r *partialRun) End(context.Context) { master.ReleaseAll(r.slots) }
