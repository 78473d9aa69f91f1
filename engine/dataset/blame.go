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
	// shared fall on the batches before until, and own on the next one alone.
	shared, own []*loss
	until       int64
	small       bool
}

// charge records a loss against the track of an attempt that has orders out. Workers that were asked side
// by side count once, since an outage of the reader's own network takes them all.
func (a *attempt) charge(l *loss) {
	switch t := a.track; {
	case a.orders == 0 || a.deaths != t.deaths():
	case a.alone:
		t.own = append(t.own, l)
	default:
		t.shared, t.until = append(t.shared, l), max(t.until, t.next+int64(a.owed))
		t.small = t.split < 0 && a.worker.owed <= fewBatches
	}
}

// acquit follows the arrival of a batch.
func (t *track) acquit() {
	if t.own = nil; t.next >= t.until {
		t.shared = nil
	}
}

func (b *blame) losses() []*loss {
	if b.shared == nil && b.own == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Concat(b.shared, b.own), func(l *loss) bool { return l.cleared })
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
