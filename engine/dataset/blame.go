package dataset

import (
	"fmt"
	"slices"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

const (
	// fatalDeaths is how many workers must die in turn under a batch before it is reported.
	fatalDeaths = 3
	// fewBatches is how many a dead worker may have owed for them to be tried one by one at once.
	// More are first tried as usual, since most deaths have nothing to do with the data.
	fewBatches = 16
)

// loss is a break of a worker's connection. It counts as a death unless the worker is cleared, by coming
// back or by having left on purpose.
type loss struct {
	address            string
	at                 time.Time
	confirmed, cleared bool
}

// blame is the record of the workers that died while they owed a track's batches.
type blame struct {
	// shared fall on several batches, and own on the next one alone.
	shared []sharedLoss
	own    []*loss
	small  bool
}

// sharedLoss falls on the batches before until.
type sharedLoss struct {
	*loss
	until int64
}

// sharedFrom returns those of the shared losses that fall on a position or a later one.
func (b *blame) sharedFrom(position int64) (shared []sharedLoss) {
	for _, l := range b.shared {
		if position < l.until {
			shared = append(shared, l)
		}
	}
	return shared
}

// charge records a loss against the track of an attempt that has orders out. Workers that were asked side
// by side count once, since an outage of the reader's own network takes them all.
func (a *attempt) charge(l *loss) {
	switch t := a.track; {
	case a.orders == 0 || a.deaths != t.deaths():
	case a.alone:
		t.own = append(t.own, l)
	default:
		t.shared = append(t.shared, sharedLoss{l, t.next + int64(a.owed)})
		t.small = t.split < 0 && a.worker.owed <= fewBatches
	}
}

// acquit follows the arrival of a batch.
func (t *track) acquit() { t.shared, t.own = t.sharedFrom(t.next), nil }

func (b *blame) losses() (losses []*loss) {
	for _, l := range b.shared {
		losses = append(losses, l.loss)
	}
	return slices.DeleteFunc(append(losses, b.own...), func(l *loss) bool { return l.cleared })
}

func (b *blame) deaths() int { return len(b.losses()) }

// isSuspect reports whether the next batch is to be made by a worker that has no other order from
// this reader, so that its death would say which batch is at fault.
func (b *blame) isSuspect() bool {
	deaths := b.deaths()
	return deaths > 1 || deaths == 1 && b.small
}

func (t *track) mayRetry(now time.Time) bool {
	losses := t.losses()
	if len(losses) < fatalDeaths-1 {
		return true
	}
	if len(losses) >= fatalDeaths {
		return false
	}
	over := now.Sub(losses[len(losses)-1].at) >= timers.DatasetQuarantine
	if !over {
		t.dataset().checkLater()
	}
	return over
}

// verdict is the error for a batch that kills its workers.
func (t *track) verdict() error {
	losses := t.losses()
	if len(losses) < fatalDeaths || slices.ContainsFunc(losses, func(l *loss) bool { return !l.confirmed }) {
		return nil
	}
	return status.Errorf(status.Aborted, "%s kills the workers that make it: %q died in turn, and no other is asked", t.name(t.next), addressesOf(losses))
}

// suspicion names a batch under which more than one worker has died, or is empty.
func (d *Dataset) suspicion() string {
	for t := range d.tracks {
		if losses := t.losses(); len(losses) > 1 {
			return fmt.Sprintf("; %s of epoch %d, or one after it, may kill its workers, since %q died in turn while they owed it", t.name(t.next), t.pass.start.epoch, addressesOf(losses))
		}
	}
	return ""
}

func addressesOf(losses []*loss) (addresses []string) {
	for _, l := range losses {
		addresses = append(addresses, l.address)
	}
	return addresses
}
