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
	"podlink/engine/internal/delivery"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/link"
	"podlink/engine/metrics"
	"podlink/engine/status"
)

const (
	// DefaultConnectTimeout is the default of ReadOptions.ConnectTimeout.
	DefaultConnectTimeout = timers.FeedConnect
	// MaxWorkers bounds the addresses of one reader. Each worker also needs a link, and a node has
	// at most link.MaxLinks of those.
	MaxWorkers = 1 << 16

	// keptLosses bounds ReaderStats.LastLosses.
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
	serial         int64
	opening        opening
	connectTimeout time.Duration
	allowLost      bool
	endsSeen       map[identity]bool // the feeds that the node had finished when the reader opened
	ctx            context.Context   //nolint:containedctx // ends the goroutines
	stop           context.CancelFunc
	goroutines     sync.WaitGroup
	closing        sync.Once

	mu       syncx.Mutex
	changed  syncx.Cond
	workers  []*worker
	lockstep *lockstep     // nil unless the feed is coordinated
	ready    []slot        // the batches that the user gets next, in order
	peeked   int           // how many of them the latest Peek returned and Take may still take
	peekedAt time.Time     // when that was; zero after the first Take
	decoding time.Duration // how long the user last took from a Peek to its first Take
	lastID   BatchID       // of the batch that arrived last
	waiting  int           // the user's calls that are blocked
	awaited  int           // calls of methodOpen and methodLeave that have no answer yet
	// workerErrors are errors of single workers that the user has yet to see.
	workerErrors []error
	// final, once it is set, is the answer to every read.
	final error

	pace                                        delivery.Pace
	paused                                      []*upstream // they wait to hear that the user is back
	unreported                                  []*arrival  // the user has taken more of these than their workers know
	progressAlarm, starvationAlarm, recallAlarm *alarm
	// wantedAt numbers, from 1, the batch that the user last found missing. watchedAt is what it
	// was when starvationAlarm was set, so the alarm can tell whether it is still the same wait.
	wantedAt, watchedAt int64

	// elapsed runs from the user's first request to the end, and waited while any call is blocked.
	elapsed, waited metrics.Stopwatch

	taken, missed int64
	losses        int
	lastLosses    []string
}

// Read starts to read a feed from the workers at those addresses. It does not wait for
// them, so their faults are reported by Next. A host name stands for every node that
// answers at one of its addresses.
//
// If this node has read a worker's feed to its end before, the reader waits briefly for a new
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
		r.goroutines.Go(w.start)
	}
	return r, nil
}

func (s *Service) newReader(name string, addresses []string, options ReadOptions) (_ *Reader, err error) {
	r := &Reader{
		service: s, name: name, allowLost: options.AllowLostWorkers, pace: delivery.Pace{Credit: 1},
		serial: s.lastSerial.Add(1), connectTimeout: cmp.Or(options.ConnectTimeout, DefaultConnectTimeout),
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
	if len(addresses) > link.MaxLinks {
		return nil, status.Errorf(status.ResourceExhausted,
			"there are %d addresses of workers, but a node can link to at most %d peers; give each reader a share of the workers", len(addresses), link.MaxLinks)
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
		r.lockstep.askAlarm = newAlarm(&r.mu, timers.FeedInquiry, r.lockstep.askAgain, s.logBug)
	}
	r.endsSeen = s.ends.of(r.opening)
	r.recallAlarm = newAlarm(&r.mu, timers.FeedRecall/2, r.returnRecalled, s.logBug)
	r.progressAlarm = newAlarm(&r.mu, timers.FeedDelivery, r.reportProgress, s.logBug)
	r.starvationAlarm = newAlarm(&r.mu, timers.FeedStarved, r.checkStarvation, s.logBug)
	return r, nil
}

// queueError lets the user see an error of one worker without waiting for the others.
// A consumer sees it in that worker's turn instead.
func (r *Reader) queueError(err error) {
	if r.lockstep == nil {
		r.workerErrors = append(r.workerErrors, err)
	}
}

// outcome returns why reading is over, or nil if it is not. No batch may be ready.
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
	r.elapsed.Set(false)
	r.stop()
	r.progressAlarm.stop()
	r.starvationAlarm.stop()
	r.recallAlarm.stop()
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
	r.awaited++
	r.mu.Later(func() {
		methodLeave.Start(u.session, addressTo(u.route, call.None{}), call.Options{}, func(call.None, error) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.noteAnswer()
		})
	})
}

func (r *Reader) noteAnswer() {
	if r.awaited--; r.awaited == 0 {
		r.changed.Broadcast()
	}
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
	r.goroutines.Wait()

	ctx, cancel := context.WithTimeout(context.Background(), timers.FeedFarewell)
	defer cancel()
	r.mu.Lock()
	for r.finish(closed); r.awaited > 0 && ctx.Err() == nil; {
		r.changed.Wait(ctx, &r.mu)
	}
	r.mu.Unlock()

	r.service.mu.Lock()
	defer r.service.mu.Unlock()
	delete(r.service.readers, r)
}
