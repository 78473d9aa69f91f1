package feed

import (
	"cmp"
	"slices"
)

// lockstep puts a consumer's batches in the order that all consumers share: the workers take
// turns, sorted by the identity of their feeds. The reader's lock guards it.
type lockstep struct {
	reader *Reader
	turns  []*upstream // nil until every worker has answered
	next   int
	// askAlarm spaces the calls of askWaitReason, and asking is set while one is in flight.
	askAlarm *alarm
	asking   bool
}

// begin tells the workers whom this consumer reads, once all have answered.
func (l *lockstep) begin() {
	var turns []*upstream
	var workerSet uint64
	for _, w := range l.reader.workers {
		if w.upstream == nil {
			return
		}
		turns, workerSet = append(turns, w.upstream), workerSet+uint64(w.upstream.feed)
	}
	slices.SortFunc(turns, func(a, b *upstream) int { return cmp.Compare(a.feed, b.feed) })
	l.turns = turns
	for _, u := range turns {
		u.report(report{workerSet: workerSet | 1}) // 0 means unknown
	}
}

// merge moves batches to the ready queue until it has enough, or a worker must be waited for.
func (l *lockstep) merge(enough int) {
	r := l.reader
	for len(r.ready) < enough && len(l.turns) > 0 {
		l.next %= len(l.turns)
		u := l.turns[l.next]
		switch {
		case u.undecided:
			return
		case len(u.waiting) > 0:
			l.takeTurn(u)
			l.next++
		case !u.isComplete() || u.ending.kind >= failed:
			return
		default:
			l.turns = slices.Delete(l.turns, l.next, l.next+1)
		}
	}
}

// takeTurn uses one batch of the worker's oldest delivery, or one turn of a skip.
func (l *lockstep) takeTurn(u *upstream) {
	a := u.waiting[0]
	if a.skip == 0 {
		l.reader.ready = append(l.reader.ready, slot{a, a.merged})
	}
	u.begun = a.sequence + 1
	if a.merged++; a.merged == max(a.skip, len(a.batches)) {
		u.waiting = slices.Delete(u.waiting, 0, 1)
	}
}

// preview appends the batches that merge would queue next, until line has enough. It begins no
// round, since the consumers cannot drop a lost worker's round that one of them has begun.
func (l *lockstep) preview(line []slot, enough int) []slot {
	for turn := 0; turn < enough*len(l.turns) && len(line) < enough; turn++ {
		u := l.turns[(l.next+turn)%len(l.turns)]
		s, arrived := u.laterTurn(turn / len(l.turns))
		switch {
		case u.undecided || !arrived && (!u.isComplete() || u.ending.kind >= failed):
			return line
		case arrived && s.arrival.skip == 0:
			line = append(line, s)
		}
	}
	return line
}

// laterTurn finds what the worker's turn uses after n others.
func (u *upstream) laterTurn(n int) (_ slot, arrived bool) {
	for _, a := range u.waiting {
		left := max(a.skip, len(a.batches)) - a.merged
		if n < left {
			return slot{a, a.merged + n}, true
		}
		n -= left
	}
	return slot{}, false
}

// outcome says whether and how reading is over, given that no batch is ready.
func (l *lockstep) outcome() (over bool, err error) {
	if l.turns == nil {
		// Nothing has been read, so any worker's failure is the first.
		for _, w := range l.reader.workers {
			if err := cmp.Or(w.err, w.upstream.failure()); err != nil {
				return true, err
			}
		}
		return false, nil
	}
	if len(l.turns) == 0 {
		return true, nil
	}
	for _, u := range l.turns {
		if err := u.failure(); err != nil && u.ending.kind == broken {
			return true, err
		}
	}
	err = l.turns[l.next].failure()
	return err != nil, err
}

// awaited returns the worker whose turn it is, if another could serve meanwhile.
func (l *lockstep) awaited() *upstream {
	hasBatches := func(u *upstream) bool {
		return slices.ContainsFunc(u.waiting, func(a *arrival) bool { return a.skip == 0 })
	}
	if !slices.ContainsFunc(l.turns, hasBatches) {
		return nil
	}
	return l.turns[l.next%len(l.turns)]
}
