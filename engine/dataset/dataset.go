package dataset

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"podlink/engine/internal/delivery"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/metrics"
	"podlink/engine/status"
)

const (
	// DefaultConnectTimeout is the default of Options.ConnectTimeout.
	DefaultConnectTimeout = timers.DatasetConnect
	// DefaultInterleave is the default of Options.Interleave.
	DefaultInterleave = 8
)

// Options says which part of a data set a reader gets. The zero value reads all of it.
type Options struct {
	// Rank r of WorldSize W gets the indexes or the splits r, r + W and so on.
	Rank, WorldSize int
	// Remainder is for a data set with a length.
	Remainder Remainder
	// Steps, if positive, is the length of every pass over splits. A rank that runs out reads its splits again.
	Steps int64
	// Interleave is how many splits are read in turn.
	Interleave int
	// Prefetch, if positive, bounds the batches that are made ahead of need, for each thread of a
	// worker or each open split. By default that follows their size and the user's speed.
	Prefetch int
	// ConnectTimeout is how long the first worker is waited for, and another once a batch seems to
	// have killed them all. If it is negative, for ever.
	ConnectTimeout time.Duration
}

func (o *Options) check() error {
	return cmp.Or(
		checkRange("the world size", o.WorldSize, 1, MaxWorldSize), checkRange("the rank", o.Rank, 0, o.WorldSize-1),
		checkRange("the remainder", int(o.Remainder), int(Drop), int(Uneven)), checkRange("steps", o.Steps, 0, MaxNumber),
		checkRange("interleave", o.Interleave, 1, MaxInterleave), checkRange("prefetch", o.Prefetch, 0, MaxPrefetch))
}

func (o *Options) checkAgainst(spec Spec) error {
	switch {
	case o.Steps > 0 && !spec.Splits:
		return invalid("steps is for splits, but the data set has %v; its remainder makes the ranks' steps equal", spec)
	case o.WorldSize > 1 && spec.Keyed:
		return invalid("a keyed data set is not dealt to ranks; give each its own keys and a world size of 1")
	}
	return nil
}

// Dataset reads one data set from any number of workers. Its methods may be called from any goroutine.
type Dataset struct {
	service    *Service
	serial     int64
	name       string
	options    Options
	keyPool    *memory.Pool
	goroutines sync.WaitGroup
	closing    sync.Once

	mu      syncx.Mutex
	changed syncx.Cond
	closed  error

	root    worker    // its children are the user's addresses
	workers []*worker // all but root
	usable  []*worker // those that are reading
	// dissenters counts those that disagree.
	dissenters int
	// spec is what the first worker said, which was specFrom. The others are waited for until gatherUntil.
	spec        *Spec
	specFrom    string
	gatherUntil time.Time
	// aloneSince is when the user began to wait with no worker, and aloneLogged whether the log says so.
	aloneSince  time.Time
	aloneLogged bool

	// start is where the next pass begins, and current the pass that the state follows.
	start   position
	current *Pass
	// moves counts the user's changes of the position. A pass from before one no longer affects it.
	moves int
	// stray is a pass from before the latest move, if it has returned the latest batch.
	stray  *Pass
	passes []*Pass // those that are open
	ahead  *Pass   // the next epoch's, which is fetched before the user asks for it

	pace delivery.Pace
	// weight and sourceTime are about those of a recent batch, and typical is the best pace of a worker.
	weight              int
	sourceTime, typical time.Duration
	placed              uint64 // counts the attempts
	check               *time.Timer
	checkIsSet          bool

	waiting, reading       metrics.Stopwatch
	taken, padded, reasked int64
	losses                 int
	lastLosses             []string
	warnings               int
	lastWarning            string
}

// Open starts to look for the workers of a data set; see SetAddresses. It does not wait for them, and
// orders nothing before the first pass.
func (s *Service) Open(name string, addresses []string, options Options) (*Dataset, error) {
	options.WorldSize, options.Interleave = cmp.Or(options.WorldSize, 1), cmp.Or(options.Interleave, DefaultInterleave)
	options.ConnectTimeout = cmp.Or(options.ConnectTimeout, DefaultConnectTimeout)
	addresses, err := parseAddresses(addresses)
	err = cmp.Or(checkName(name), options.check(), err)
	d := &Dataset{service: s, name: name, serial: s.lastSerial.Add(1), options: options, pace: delivery.Pace{Credit: 1}}
	d.mu.Lock()
	defer d.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && s.closed {
		err = errNodeClosed
	}
	if err != nil {
		return nil, status.Annotate(err, "open data set %.100q", name)
	}
	s.readers[d] = struct{}{}
	d.keyPool = memory.NewSharedPool()
	d.root.dataset = d
	d.root.ctx, d.root.stop = context.WithCancel(context.Background())
	d.root.setChildren(addresses)
	return d, nil
}

// update makes a change under the lock, and then does all that the change allows.
func (d *Dataset) update(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	d.schedule()
	d.changed.Broadcast()
}

// await waits until the data set is known, and then while ready returns errNotYet. With no ready, the
// wait is not one for a batch.
func (d *Dataset) await(ctx context.Context, ready func() error) error {
	for d.closed == nil {
		err := d.checkAgreement()
		if err == nil {
			err = errNotYet
			if d.isGathered() {
				if err = d.options.checkAgainst(*d.spec); err == nil && ready != nil {
					err = ready()
				}
			}
		}
		if err != errNotYet { //nolint:errorlint // it is never wrapped
			return err
		}
		start := time.Now()
		if err := d.checkAlone(start); err != nil {
			return err
		}
		if ctx.Err() != nil {
			return d.explain(status.FromContext(ctx))
		}
		d.checkLater()
		if ready == nil {
			d.changed.Wait(ctx, &d.mu)
			continue
		}
		d.waiting.Start(start)
		d.changed.Wait(ctx, &d.mu)
		now := time.Now()
		d.waiting.Stop(now)
		d.pace.Waited += now.Sub(start)
		d.service.meters.readWait.Observe(now.Sub(start))
	}
	return d.closed
}

var errNotYet = status.Errorf(status.Internal, "not yet")

func (d *Dataset) awaitSpec(ctx context.Context) error { return d.await(ctx, nil) }

// Describe waits for a worker, and returns what it serves.
func (d *Dataset) Describe(ctx context.Context) (Spec, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.awaitSpec(ctx); err != nil {
		return Spec{}, status.Annotate(err, "describe data set %q", d.name)
	}
	return *d.spec, nil
}

// Len returns the rank's steps in a whole epoch, or -1 if only reading can tell. It waits as Describe does.
func (d *Dataset) Len(ctx context.Context) (int64, error) {
	switch spec, err := d.Describe(ctx); {
	case err != nil:
		return 0, err
	case spec.Splits:
		return cmp.Or(d.options.Steps, -1), nil
	case spec.Keyed:
		return -1, nil
	default:
		return d.options.stepsFor(spec.Count), nil
	}
}

// Epoch returns the epoch that is being read, or between passes the one that is next.
func (d *Dataset) Epoch() int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.start.epoch
}

// SetEpoch chooses the epoch of the next pass. If it is that already, a loaded position is kept.
func (d *Dataset) SetEpoch(epoch int64) error {
	if err := checkRange("the epoch", epoch, 0, MaxNumber-1); err != nil {
		return status.Annotate(err, "set the epoch of data set %q", d.name)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if epoch != d.start.epoch {
		d.moveTo(position{epoch: epoch})
	} else if d.current != nil && d.current.isExhausted() {
		d.current.repeated = true
	}
	return nil
}

// Seek has the next pass over a data set with a length start at a step of this rank. It waits as Describe does.
func (d *Dataset) Seek(ctx context.Context, epoch, step int64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := cmp.Or(checkRange("the epoch", epoch, 0, MaxNumber-1), checkRange("the step", step, 0, MaxNumber))
	if err == nil {
		err = d.awaitSpec(ctx)
	}
	switch {
	case err != nil:
	case d.spec.Splits:
		err = invalid("splits are read from their start, or from a state")
	case d.spec.Keyed:
		d.moveTo(position{epoch: epoch, done: step})
	default:
		if err = checkRange("the step", step, 0, dealt(d.spec.Count, 0, d.options.WorldSize)); err == nil {
			d.moveTo(position{epoch: epoch, done: min(step*int64(d.options.WorldSize), d.spec.Count)})
		}
	}
	return status.Annotate(err, "seek in data set %q", d.name)
}

func (d *Dataset) moveTo(at position) {
	d.start, d.current, d.stray = at, nil, nil
	d.moves++
}

// Begin starts a pass, at the start of the epoch or at a position that was loaded. Close it.
//
// A pass that reaches its end advances the epoch. So does Begin after one that has returned all
// its batches, since many trainers count their steps and never ask for the end.
func (d *Dataset) Begin() *Pass {
	var p *Pass
	d.update(func() {
		last := d.current
		switch {
		case last == nil:
		case last.isExhausted() && !last.repeated:
			d.moveTo(position{epoch: last.start.epoch + 1})
		case last.returned() == 1 && !last.start.isStart():
			d.warn("a peek has used up the position that was loaded, so this pass repeats epoch %d from its start; peek before you load the state, or load it again", last.start.epoch)
		}
		if p, d.ahead = d.ahead, nil; p == nil || p.start.epoch != d.start.epoch || !d.start.isStart() {
			if p != nil {
				p.finish(errPassClosed)
			}
			p = &Pass{dataset: d, start: d.start}
		}
		for _, t := range p.tracks {
			t.retry() // what failed ahead of its epoch may work now
		}
		if last != nil && last.final == nil && last.returned() > 0 {
			p.interrupted, last.interrupted = last, nil
		}
		p.moves, d.current, d.stray, d.passes = d.moves, p, nil, append(d.passes, p)
		d.reading.Start(time.Now())
		if d.closed != nil {
			p.finish(d.closed)
		}
	})
	return p
}

// warn tells of a use that is allowed, but that gives other batches than the user may expect.
func (d *Dataset) warn(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	d.warnings, d.lastWarning = d.warnings+1, fmt.Sprintf("data set %q: %s", d.name, text)
	d.mu.Later(func() { d.service.hub.Log().Warn(text, "dataset", d.name) })
}

// Close ends the passes and leaves the workers. Batches that were taken stay valid. It may be repeated.
func (d *Dataset) Close() { d.closing.Do(d.close) }

func (d *Dataset) close() {
	d.update(func() {
		d.closed = status.Errorf(status.Cancelled, "it is closed")
		for _, p := range slices.Clone(d.passes) {
			p.finish(d.closed)
		}
		if d.ahead != nil {
			d.ahead.finish(d.closed)
			d.ahead = nil
		}
		d.root.stop()
		if d.check != nil {
			d.check.Stop()
		}
	})
	d.goroutines.Wait()
	d.keyPool.Close()
	d.service.mu.Lock()
	defer d.service.mu.Unlock()
	delete(d.service.readers, d)
}
