package dataset

import (
	"cmp"
	"maps"
	"slices"

	"podlink/engine/status"
)

// resume returns where a rank goes on. The states are one rank's, or every rank's.
func resume(states []state, spec Spec, o *Options) (position, error) {
	all := make([]position, len(states))
	for i := range states {
		if theirs := states[i].spec(); theirs != spec {
			return position{}, status.Errorf(status.FailedPrecondition, "the state is of a data set with %v, but the workers serve one with %v", theirs, spec)
		}
		all[i] = states[i].position()
	}
	if r := states[0].Rank; len(states) == 1 && r != nil && r.Rank == o.Rank && r.WorldSize == o.WorldSize {
		return all[0], nil
	}
	if err := orderByRank(states, all); err != nil {
		return position{}, err
	}
	rewindFinished(all, spec, o.Remainder)
	done, other := slices.MaxFunc(all, byProgress).done, -1
	for rank, at := range all {
		// A rank's next index is its own count of those that are done, plus its rank.
		if at.epoch != all[0].epoch || at.done+int64(rank) < done {
			other = rank
		}
	}
	switch {
	case len(all) == o.WorldSize && (other >= 0 || spec.Splits):
		return all[o.Rank], nil
	case other >= 0:
		return position{}, status.Errorf(status.FailedPrecondition, "the states were not taken at the same step, as that of rank %d shows, so they resume only on the %d ranks that made them",
			other, len(all))
	case spec.Splits:
		return dealAgain(all, spec, o)
	default:
		return position{epoch: all[0].epoch, done: done}, nil
	}
}

// orderByRank checks that states of splits are those of all ranks, and sorts their positions.
func orderByRank(states []state, all []position) error {
	byRank := make([]position, len(all))
	known := make([]bool, len(all))
	for i, s := range states {
		switch r := s.Rank; {
		case r == nil:
		case r.WorldSize != len(states):
			return status.Errorf(status.FailedPrecondition, "a state is that of rank %d of %d, in the middle of an epoch of splits, and there are %d states; load a list of all %d",
				r.Rank, r.WorldSize, len(states), r.WorldSize)
		case known[r.Rank]:
			return invalid("the list has two states of rank %d", r.Rank)
		default:
			byRank[r.Rank], known[r.Rank] = all[i], true
		}
	}
	for i, s := range states { // those at the start of an epoch name no rank
		if s.Rank == nil {
			free := slices.Index(known, false)
			byRank[free], known[free] = all[i], true
		}
	}
	copy(all, byRank)
	return nil
}

func byProgress(a, b position) int {
	return cmp.Or(cmp.Compare(a.epoch, b.epoch), cmp.Compare(a.done, b.done), cmp.Compare(a.step, b.step))
}

// rewindFinished moves the ranks that have seen the end of an epoch, and so are at the start of the
// next, back to that end while others have not. All then resume in the same epoch.
func rewindFinished(all []position, spec Spec, remainder Remainder) {
	last := slices.MinFunc(all, byProgress)
	for rank, at := range all {
		switch {
		case at.epoch != last.epoch+1 || !at.isStart():
		case spec.Splits:
			all[rank] = position{epoch: last.epoch, begun: true, step: last.step}
		case !spec.Keyed:
			o := Options{Rank: rank, WorldSize: len(all), Remainder: remainder}
			all[rank] = position{epoch: last.epoch, done: min(spec.Count, last.done+o.stepsFor(spec.Count-last.done)*int64(len(all)))}
		}
	}
}

// dealAgain shares the splits that the ranks have left among a new number of ranks.
func dealAgain(all []position, spec Spec, o *Options) (position, error) {
	at := position{epoch: all[0].epoch, begun: slices.ContainsFunc(all, func(p position) bool { return p.begun })}
	if !at.begun {
		return at, nil
	}
	taken := map[int64]int64{}
	for rank, p := range all {
		if !p.begun {
			p.left = share(spec.Count, rank, len(all))
		}
		at.step = min(at.step+p.step, MaxNumber)
		for _, run := range p.left {
			for i := int64(0); i < run.count && !p.padding; i++ {
				split := run.first + i*run.stride
				if _, twice := taken[split]; twice {
					return at, invalid("two of the states have split %d left, so they are not of one job", split)
				}
				taken[split] = run.taken
			}
		}
	}
	at.step /= int64(o.WorldSize)
	for i, split := range slices.Sorted(maps.Keys(taken)) {
		if i%o.WorldSize == o.Rank {
			at.left = appendSplit(at.left, split, taken[split])
		}
	}
	return at, nil
}
