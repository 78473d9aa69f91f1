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
	// careful says that one death is enough for the batches to be tried one by one.
	careful bool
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
// by side count once, since an outage of the reader's own network takes them all. One that died before it
// was sent its order does not count.
func (a *attempt) charge(l *loss) {
	switch t := a.track; {
	case a.orders == 0 || a.deaths != t.deaths() || a.alone && !a.greeted:
	case a.alone:
		t.own = append(t.own, l)
	default:
		t.shared = append(t.shared, sharedLoss{l, t.next + int64(a.owed)})
		// A last worker must not be spent on a try that would not say which batch is at fault.
		t.careful = t.split < 0 && a.worker.owed <= fewBatches || len(t.dataset().usable) == 1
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
	return deaths > 1 || deaths == 1 && b.careful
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

// isKiller reports whether several workers have died under the next batch, the last with nothing else to do.
func (b *blame) isKiller() bool {
	return b.deaths() > 1 && slices.ContainsFunc(b.own, func(l *loss) bool { return l.confirmed && !l.cleared })
}

// suspect returns the track that is likeliest to have killed workers, or nil if none has died under any.
func (d *Dataset) suspect() (worst *track) {
	for t := range d.tracks {
		if t.isKiller() {
			return t
		}
		if t.deaths() > 0 && (worst == nil || t.deaths() > worst.deaths()) {
			worst = t
		}
	}
	return worst
}

func (d *Dataset) hasKiller() bool {
	t := d.suspect()
	return t != nil && t.isKiller()
}

// suspicion names the batch that workers have died under, or is empty.
func (d *Dataset) suspicion() string {
	t := d.suspect()
	if t == nil {
		return ""
	}
	batch, dead := fmt.Sprintf("%s of epoch %d", t.name(t.next), t.pass.start.epoch), addressesOf(t.losses())
	switch {
	case t.isKiller():
		return fmt.Sprintf("; %s seems to kill its workers: %q died in turn, the last while it made only that", batch, dead)
	case len(dead) > 1:
		return fmt.Sprintf("; %s, or one after it, may kill its workers, since %q died in turn while they owed it", batch, dead)
	default:
		return fmt.Sprintf("; %q owed %s, among others, when it was lost", dead[0], batch)
	}
}

func addressesOf(losses []*loss) (addresses []string) {
	for _, l := range losses {
		addresses = append(addresses, l.address)
	}
	return addresses
}
