package dataset

// position is a place in an epoch. With only an epoch it is the start.
type position struct {
	epoch int64
	// done, for indexes, counts the batches that all ranks together have had.
	done int64

	// For splits, these are the rank's steps so far, and the splits that it has left, in turn.
	// They are its whole share unless the epoch is begun.
	begun bool
	step  int64
	left  []splitRun
	// padding says that the rank has run out, and is reading its share again.
	padding bool
}

func (p *position) isStart() bool { return p.done == 0 && !p.begun }

// splitRun is count splits: first, first + stride and so on. Of each, the first batches are taken.
type splitRun struct{ first, stride, count, taken int64 }

// share returns the splits that are dealt to a rank.
func share(splits int64, rank, worldSize int) []splitRun {
	if count := dealt(splits, rank, worldSize); count > 0 {
		return []splitRun{{first: int64(rank), stride: int64(worldSize), count: count}}
	}
	return nil
}

// dealt returns how many of n things a rank gets.
func dealt(n int64, rank, worldSize int) int64 {
	return (n + int64(worldSize-1-rank)) / int64(worldSize)
}

// appendSplit adds one split to a list, in the last run if it continues that.
func appendSplit(runs []splitRun, split, taken int64) []splitRun {
	if len(runs) > 0 {
		last := &runs[len(runs)-1]
		if last.count == 1 && last.taken == taken && split > last.first {
			last.stride = split - last.first
		}
		if last.taken == taken && split == last.first+last.count*last.stride {
			last.count++
			return runs
		}
	}
	return append(runs, splitRun{first: split, stride: 1, count: 1, taken: taken})
}

// continues reports whether all of a run could join the last one of a list.
func continues(runs []splitRun, run splitRun) bool {
	if len(runs) == 0 {
		return false
	}
	last := runs[len(runs)-1]
	return last.taken == run.taken && last.stride == run.stride && run.first == last.first+last.count*last.stride
}

// Remainder says what becomes of the last batches of an epoch, if there are fewer than ranks.
type Remainder int

const (
	// Drop leaves them out.
	Drop Remainder = iota
	// Pad gives the ranks that are short the first batches of the epoch once more.
	Pad
	// Uneven gives some ranks one step more than the others.
	Uneven
)

// stepsFor returns the rank's steps over that many batches.
func (o *Options) stepsFor(batches int64) int64 {
	switch o.Remainder {
	case Pad:
		return dealt(batches, 0, o.WorldSize)
	case Uneven:
		return dealt(batches, o.Rank, o.WorldSize)
	default:
		return batches / int64(o.WorldSize)
	}
}
