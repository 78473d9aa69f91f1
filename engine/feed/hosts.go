package feed

import (
	"context"
	"slices"
	"strings"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// candidate is one address of a host name.
type candidate struct {
	address     string
	is4         bool
	incarnation uint64 // of the node that answered there, or 0
}

// resolve turns a host name that stands for several nodes into a worker for each. A name that
// stands for a single node, by however many addresses, stays as it is.
func (w *worker) resolve(ctx context.Context) error {
	r := w.reader
	if strings.HasPrefix(w.address, "localhost:") {
		return nil
	}
	found, err := r.service.resolve(ctx, w.address)
	if err != nil {
		return err
	}
	var all []*candidate
	for _, at := range found {
		address := at.String()
		if !slices.ContainsFunc(all, func(c *candidate) bool { return c.address == address }) {
			all = append(all, &candidate{address: address, is4: at.Addr().Is4()})
		}
	}
	if len(all) < 2 {
		return nil
	}
	if err := r.probe(ctx, all); err != nil {
		return err
	}
	w.expand(all)
	return nil
}

// probe learns which node is at each address. It waits for the first until ctx ends, and then
// briefly for the others.
func (r *Reader) probe(ctx context.Context, all []*candidate) error {
	type answer struct {
		from        *candidate
		incarnation uint64
		err         error
	}
	asking, stop := context.WithCancel(r.ctx)
	defer stop()
	answers := make(chan answer, len(all))
	for _, c := range all {
		r.goroutines.Go(func() {
			defer status.Recover(r.service.logBug)
			incarnation, err := r.incarnationAt(asking, c.address)
			answers <- answer{c, incarnation, err}
		})
	}
	detach := context.AfterFunc(ctx, stop)
	defer detach()
	answered, err := false, status.Errorf(status.Unavailable, "none of the name's %d addresses answered", len(all))
	for range all {
		a := <-answers
		if a.from.incarnation = a.incarnation; a.err != nil {
			if status.CodeOf(a.err) != status.Cancelled {
				err = a.err
			}
			continue
		}
		answered = true
		detach()
		wait := r.briefWait()
		if len(silentIn(all)) == 0 {
			wait = timers.FeedOtherFamily
		}
		defer time.AfterFunc(wait, stop).Stop()
	}
	if answered {
		return nil
	}
	return err
}

func (r *Reader) incarnationAt(ctx context.Context, address string) (uint64, error) {
	session, err := r.service.hub.Connect(ctx, address)
	if err != nil {
		return 0, err
	}
	defer session.Peer().Release()
	return session.Info().Life, nil
}

// silentIn returns the addresses that have not answered, in the family that has the most answers.
func silentIn(all []*candidate) (silent []string) {
	lead := 0
	for _, c := range all {
		if c.incarnation != 0 && c.is4 {
			lead++
		} else if c.incarnation != 0 {
			lead--
		}
	}
	for _, c := range all {
		if c.incarnation == 0 && c.is4 == (lead >= 0) {
			silent = append(silent, c.address)
		}
	}
	return silent
}

// expand gives the reader a worker for each node that answered, and for each silent address.
func (w *worker) expand(all []*candidate) {
	r := w.reader
	var nodes []string
	incarnations := map[uint64]bool{0: true}
	for _, c := range all {
		if !incarnations[c.incarnation] {
			nodes, incarnations[c.incarnation] = append(nodes, c.address), true
		}
	}
	silent := silentIn(all)
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(nodes) == 1 {
		// They may be the same host's other cards, so this is no error.
		if len(silent) > 0 {
			r.warnOfLoss(w.address, status.Errorf(status.Unavailable,
				"read feed %q: %q also stands for %q, where no worker answered; only the one at %q is read", r.name, w.address, silent, nodes[0]))
		}
		return
	}
	w.address = nodes[0]
	for _, address := range slices.Concat(nodes[1:], silent) {
		if !slices.ContainsFunc(r.workers, func(other *worker) bool { return other.address == address }) {
			added := &worker{reader: r, address: address, state: connecting}
			r.workers = append(r.workers, added)
			r.goroutines.Go(added.keepSubscribed)
		}
	}
}
