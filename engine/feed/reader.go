package feed

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

const (
	// DefaultConnectTimeout is the default of ReadOptions.ConnectTimeout.
	DefaultConnectTimeout = timers.FeedConnect
	// MaxWorkers bounds the addresses of one reader.
	MaxWorkers = 1 << 16

	keptLosses = 16
)

// ErrEnd is the clean end of a feed: every worker has finished.
var ErrEnd = errors.New("the feed has ended")

// ReadOptions must fit the feed's mode. The zero value is for first come, first served.
type ReadOptions struct {
	// Consumer is the reader's index at a coordinated feed.
	Consumer *int
	// Trainer is the reader's id at a cross-trainer feed.
	Trainer string
	// ConnectTimeout is how long a worker is waited for, at first and after it is
	// lost. If it is negative, for ever.
	ConnectTimeout time.Duration
	// AllowLostWorkers makes the end clean even if workers were lost or never
	// answered, provided that one finished.
	AllowLostWorkers bool
}

// Reader reads one feed from several workers. Its methods may be called from any
// goroutine.
type Reader struct {
	service        *Service
	name           string
	opening        opening
	connectTimeout time.Duration
	allowLost      bool
	endsSeen       map[identity]bool // as of its start
	ctx            context.Context   //nolint:containedctx // the life of the followers
	stop           context.CancelFunc
	followers      sync.WaitGroup
	closing        sync.Once

	// Calls, replies and releases go through mu.Later, as in Feed.
	mu       syncx.Mutex
	changed  syncx.Cond
	workers  []*worker
	lockstep *lockstep // nil unless the feed is coordinated
	ready    []slot
	shown    int       // how many of ready the latest Peek returned
	shownAt  time.Time // when, until the first Take
	waiting  int       // the user's calls that are blocked
	leaving  int       // calls of methodLeave that have no answer yet
	// complaints are errors of single workers that the user has yet to see.
	complaints []error
	final      error

	pace                      pace
	resting                   []*upstream
	unreported                []*arrival
	progress, hunger, keeping *alarm
	// wantedAt is 1 + taken, as of the last time that no batch was ready. watchedAt is
	// what it was when the hunger alarm was set.
	wantedAt, watchedAt int64

	taken, missed int64
	losses        int
	lastLosses    []string
}

// Read starts to read a feed from the workers at those addresses. It does not wait for
// them, so their faults are reported by Next. A host name stands for every node that
// answers at one of its addresses.
//
// If this node has had the end of a worker's feed before, the reader waits briefly for a new
// one of that name. Failing that it gets nothing from there; see WorkerStats.Reread.
func (s *Service) Read(name string, addresses []string, options ReadOptions) (*Reader, error) {
	r, err := s.newReader(name, addresses, options)
	if err != nil {
		return nil, status.Annotate(err, "read feed %.100q", name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, status.Annotate(errNodeClosed, "read feed %q", name)
	}
	s.readers[r] = struct{}{}
	r.ctx, r.stop = context.WithCancel(context.Background())
	s.activeReaders.Add(1)
	context.AfterFunc(r.ctx, func() { s.activeReaders.Add(-1) })
	for _, w := range r.workers {
		r.followers.Go(w.start)
	}
	return r, nil
}

func (s *Service) newReader(name string, addresses []string, options ReadOptions) (_ *Reader, err error) {
	r := &Reader{
		service: s, name: name, allowLost: options.AllowLostWorkers, pace: pace{appetite: 1},
		connectTimeout: cmp.Or(options.ConnectTimeout, DefaultConnectTimeout),
	}
	if err := checkName("its name", name); err != nil {
		return nil, err
	}
	if r.opening, err = options.opening(name); err != nil {
		return nil, err
	}
	if len(addresses) == 0 || len(addresses) > MaxWorkers {
		return nil, status.Errorf(status.InvalidArgument, "there are %d addresses of workers, but there must be 1 to %d", len(addresses), MaxWorkers)
	}
	seen := map[string]bool{}
	for _, address := range addresses {
		if address, err = fabric.ParseAddress(address); err != nil {
			return nil, err
		}
		if seen[address] {
			return nil, status.Errorf(status.InvalidArgument, "the address %q is given twice", address)
		}
		seen[address] = true
		r.workers = append(r.workers, &worker{reader: r, address: address, state: connecting})
	}
	if r.opening.mode == coordinated {
		r.lockstep = &lockstep{reader: r}
		r.lockstep.inquiry = newAlarm(&r.mu, timers.FeedInquiry, r.lockstep.inquireAgain, s.logBug)
	}
	r.endsSeen = s.ends.of(r.opening)
	r.keeping = newAlarm(&r.mu, timers.FeedRecall/2, r.returnRecalled, s.logBug)
	r.progress = newAlarm(&r.mu, timers.FeedDelivery, r.reportProgress, s.logBug)
	r.hunger = newAlarm(&r.mu, timers.FeedStarved, r.checkHunger, s.logBug)
	return r, nil
}

// complain has the user see an error of one worker without waiting for the others.
// A consumer sees it in its turn instead.
func (r *Reader) complain(err error) {
	if r.lockstep == nil {
		r.complaints = append(r.complaints, err)
	}
}

// outcome returns nil unless reading is over, given that no batch is ready.
func (r *Reader) outcome() error {
	if r.lockstep != nil {
		if over, err := r.lockstep.outcome(); !over || err != nil {
			return err
		}
	} else if slices.ContainsFunc(r.workers, func(w *worker) bool { return w.state == connecting || w.state == reading }) {
		return nil
	}
	var loss error
	anyFinished := false
	for _, w := range r.workers {
		if w.err != nil {
			return w.err
		}
		if r.lockstep != nil && w.state == reading {
			return nil // its ending is about to be recorded
		}
		loss, anyFinished = cmp.Or(loss, w.lostEarlier, w.loss), anyFinished || w.state == done
	}
	if loss != nil && (!r.allowLost || !anyFinished) {
		return loss
	}
	return ErrEnd
}

// finish makes err the answer to every later read, and leaves the workers. It needs the lock.
func (r *Reader) finish(err error) {
	r.final = cmp.Or(r.final, err)
	r.stop()
	r.progress.stop()
	r.hunger.stop()
	r.keeping.stop()
	for _, w := range r.workers {
		r.leave(w.upstream)
	}
	for len(r.ready) > 0 { // from subscriptions that were replaced
		r.ready[0].arrival.from.retire()
	}
	r.changed.Broadcast()
}

// leave gives a worker its batches back and tells it to send no more, unless it is done already.
func (r *Reader) leave(u *upstream) {
	if u == nil || u.isComplete() && len(u.unsettled) == 0 {
		return
	}
	u.retire()
	r.leaving++
	r.mu.Later(func() {
		methodLeave.Start(u.session, addressTo(u.route, call.None{}), call.Options{}, func(call.None, error) {
			r.mu.Lock()
			defer r.mu.Unlock()
			if r.leaving--; r.leaving == 0 {
				r.changed.Broadcast()
			}
		})
	})
}

// Close gives the workers back every batch that the user has not taken, and waits a
// moment for them to hear of it. Batches that were taken stay valid. It may be repeated.
func (r *Reader) Close() { r.closing.Do(r.close) }

func (r *Reader) close() {
	closed := status.Errorf(status.Cancelled, "read feed %q: the reader is closed", r.name)
	r.mu.Lock()
	r.final = cmp.Or(r.final, closed)
	r.stop()
	r.mu.Unlock()
	r.followers.Wait()

	ctx, cancel := context.WithTimeout(context.Background(), timers.FeedFarewell)
	defer cancel()
	r.mu.Lock()
	for r.finish(closed); r.leaving > 0 && ctx.Err() == nil; {
		r.changed.Wait(ctx, &r.mu)
	}
	r.mu.Unlock()

	r.service.mu.Lock()
	defer r.service.mu.Unlock()
	delete(r.service.readers, r)
}

// ReaderStats describes a reader at one moment.
type ReaderStats struct {
	Name string `json:"name"`
	Mode string `json:"mode"`
	// Taken counts the batches that the user has had, and Missed those that left a
	// cross-trainer cache before this trainer came to them.
	Taken  int64 `json:"taken"`
	Missed int64 `json:"missed"`
	// Losses counts the times that a worker was lost. LastLosses describes the last 16.
	Losses     int           `json:"losses"`
	LastLosses []string      `json:"last_losses"`
	Workers    []WorkerStats `json:"workers"`
}

// WorkerStats describes one address of a reader.
type WorkerStats struct {
	Address string `json:"address"`
	// State is "connecting", "reading", "finished", "absent" or "failed".
	State  string `json:"state"`
	Fabric string `json:"fabric"`
	Taken  int64  `json:"taken"`
	// Reread is true if this node had read that worker's feed to its end before.
	Reread bool `json:"reread"`
}

// Stats returns the current figures.
func (r *Reader) Stats() ReaderStats {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats := ReaderStats{
		Name: r.name, Mode: r.opening.mode.String(), Taken: r.taken, Missed: r.missed,
		Losses: r.losses, LastLosses: append([]string{}, r.lastLosses...),
	}
	for _, w := range r.workers {
		described := WorkerStats{Address: w.address, State: string(w.state), Taken: w.taken, Reread: w.reread}
		if w.upstream != nil {
			described.Fabric = w.upstream.session.Info().Fabric
		}
		stats.Workers = append(stats.Workers, described)
	}
	return stats
}

// Losses returns how often a worker has been lost. It is cheap enough for every step.
func (r *Reader) Losses() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.losses
}
