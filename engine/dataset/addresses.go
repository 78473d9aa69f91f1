package dataset

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/timers"
	"podlink/engine/link"
	"podlink/engine/status"
)

// SetAddresses replaces the addresses of the workers. Those that stay are not disturbed. A host name
// stands for a worker at each of its addresses, and is looked up again every second.
func (d *Dataset) SetAddresses(addresses []string) error {
	addresses, err := parseAddresses(addresses)
	if err != nil {
		return status.Annotate(err, "set the addresses of data set %q", d.name)
	}
	d.update(func() { d.root.setChildren(addresses) })
	return nil
}

func parseAddresses(addresses []string) ([]string, error) {
	if len(addresses) > link.MaxLinks {
		return nil, status.Errorf(status.ResourceExhausted,
			"there are %d addresses of workers, but a node can link to at most %d peers; give each reader a share of the workers", len(addresses), link.MaxLinks)
	}
	parsed := make([]string, len(addresses))
	for i, address := range addresses {
		var err error
		if parsed[i], err = fabric.ParseAddress(address); err != nil {
			return nil, err
		}
	}
	return parsed, nil
}

// setChildren makes the worker stand for those at other addresses.
func (w *worker) setChildren(addresses []string) {
	d := w.dataset
	if w.ctx.Err() != nil {
		addresses = nil
	}
	wanted := map[string]bool{}
	for _, address := range addresses {
		wanted[address] = true
	}
	w.children = slices.DeleteFunc(w.children, func(child *worker) bool {
		stays := wanted[child.address]
		if delete(wanted, child.address); !stays {
			child.remove()
		}
		return !stays
	})
	for _, address := range addresses {
		if wanted[address] && len(d.workers) < link.MaxLinks {
			delete(wanted, address)
			child := &worker{dataset: d, address: address, state: connecting, isDelegate: w.delegates}
			child.ctx, child.stop = context.WithCancel(w.ctx)
			w.children, d.workers = append(w.children, child), append(d.workers, child)
			d.goroutines.Go(child.run)
		}
	}
}

func (w *worker) remove() {
	d := w.dataset
	w.stop()
	w.setChildren(nil)
	w.confirmLoss(errBroken)
	w.setState(refused, nil)
	w.dropAttempts()
	d.workers = slices.DeleteFunc(d.workers, func(other *worker) bool { return other == w })
}

// isGathered reports whether the data set is known, and the other workers have had time to disagree.
func (d *Dataset) isGathered() bool {
	if !d.gatherUntil.IsZero() {
		isSilent := func(w *worker) bool { return w.state == connecting && w.err == nil }
		if slices.ContainsFunc(d.workers, isSilent) && time.Now().Before(d.gatherUntil) {
			d.checkLater()
			return false
		}
		d.gatherUntil = time.Time{}
	}
	return d.spec != nil
}

// checkAgreement fails for as long as a worker serves another data set under the name. Nobody can tell
// which is meant, and ranks that chose by timing would differ.
func (d *Dataset) checkAgreement() error {
	if d.dissenters == 0 {
		return nil
	}
	return d.workers[slices.IndexFunc(d.workers, func(w *worker) bool { return w.state == disagreeing })].err
}

// checkAlone fails if the user waits for workers in vain: all refuse this reader, none has ever answered,
// or a batch has killed them.
func (d *Dataset) checkAlone(now time.Time) error {
	if len(d.usable) > 0 {
		return nil
	}
	if d.aloneSince.IsZero() {
		d.aloneSince = now
	}
	code, mayCome := status.Unavailable, len(d.workers) == 0
	var refusal error
	for _, w := range d.workers {
		switch {
		case w.state == refused:
			refusal = cmp.Or(refusal, status.Annotate(w.err, "worker %q", w.address))
		case len(w.children) == 0:
			mayCome = true
			if status.CodeOf(w.err) == status.NotFound {
				code = status.NotFound
			}
		}
	}
	switch waited, limit := now.Sub(d.aloneSince), d.options.ConnectTimeout; {
	case !mayCome && refusal != nil:
		return refusal
	case d.spec == nil && limit > 0 && waited >= limit:
		d.aloneSince = time.Time{}
		return status.Errorf(code, "no worker has served it within %v; check the addresses, or allow more time: %s", limit, d.absences())
	case limit > 0 && waited >= limit && d.hasKiller():
		d.aloneSince = time.Time{}
		return status.Errorf(status.Aborted, "no worker has come back within %v%s", limit, d.suspicion())
	case waited >= timers.DatasetAlone && !d.aloneLogged:
		d.aloneLogged = true
		why := d.absences()
		d.mu.Later(func() { d.service.hub.Log().Warn("waiting for a worker", "dataset", d.name, "why", why) })
	}
	return nil
}

// absences says why some of the workers cannot be used.
func (d *Dataset) absences() string {
	const most = 4
	var reasons []string
	for _, w := range d.workers {
		if len(reasons) == most {
			reasons = append(reasons, "and others")
			break
		}
		if w.err != nil {
			reasons = append(reasons, fmt.Sprintf("%q: %v", w.address, w.err))
		} else if len(w.children) == 0 {
			reasons = append(reasons, fmt.Sprintf("%q has not answered", w.address))
		}
	}
	return cmp.Or(strings.Join(reasons, "; "), "there are no addresses") + d.suspicion()
}

// explain adds to the end of a wait what it was for.
func (d *Dataset) explain(err error) error {
	if len(d.usable) == 0 {
		return status.Errorf(status.CodeOf(err), "%w, and there is no worker: %s", err, d.absences())
	}
	if p := d.current; p != nil && len(p.tracks) > 0 && len(p.tracks[0].attempts) > 0 {
		t := p.tracks[0]
		return status.Errorf(status.CodeOf(err), "%w while worker %q owed %s", err, t.attempts[0].worker.address, t.name(t.next))
	}
	return err
}
