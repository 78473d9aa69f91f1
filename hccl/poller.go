package hccl

import (
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/cores"
	"podlink/engine/status"
)

// How polling slows down. After spinTime of quiet, each pause is a quarter of the
// quiet so far, so waiting adds at most that share to a delay.
const (
	spinTime = 50 * time.Microsecond
	// activePause is the longest pause while a transfer is in flight.
	activePause = 200 * time.Microsecond
	// stallTime is how long a transfer may stand still and count as in flight.
	stallTime = time.Second
	// A pause below longestNap sleeps in the kernel, which is exact. A longer one uses a
	// Go timer, which is cheap.
	longestNap = time.Millisecond
	// backstopPause is how often the poller looks at a connection whose receiver
	// polls for itself, in case that gets stuck in a message.
	backstopPause = 2 * time.Millisecond
	// Past restingPause, pauses grow at a quarter of the rate. They stop at idlePause plus
	// pausePerSource for each source, since a round over many costs more, or at longestPause.
	restingPause   = 10 * time.Millisecond
	idlePause      = 50 * time.Millisecond
	pausePerSource = time.Millisecond
	longestPause   = 150 * time.Millisecond
)

// source is a connection or a listener.
type source interface {
	// poll makes what progress it can, and says how soon it wants another turn.
	poll(now time.Duration) (pause time.Duration)
	addTallies(sum *callTallies)
	ForceClose() error
}

// What the poller is doing. The word is also the futex that it naps on.
const (
	polling uint32 = iota
	poked
	napping  // in the kernel
	dozing   // on a timer, but not for long
	sleeping // on a timer
)

// poller has a goroutine for as long as it has sources.
type poller struct {
	longest time.Duration
	log     *slog.Logger
	state   atomic.Uint32
	// woke is set when a round may have woken a goroutine. That one is next on the
	// poller's processor, and must not wait out a spin or a nap.
	woke    atomic.Bool
	alarm   chan struct{}
	running sync.WaitGroup

	mu      sync.Mutex
	sources []source // replaced, never changed
	started bool
}

func newPoller(longest time.Duration, log *slog.Logger) *poller {
	return &poller{longest: longest, log: log, alarm: make(chan struct{}, 1)}
}

// pauseAfter says how long to pause when nothing has moved for a while.
func (p *poller) pauseAfter(quiet time.Duration, inFlight bool) time.Duration {
	switch {
	case quiet < spinTime:
		return 0
	case inFlight && quiet < stallTime:
		return min(quiet/4, activePause)
	default:
		return min(quiet/4, max(quiet/16, restingPause), p.longest)
	}
}

func (p *poller) list() []source {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sources
}

func (p *poller) add(s source) {
	p.mu.Lock()
	p.sources = append(slices.Clip(p.sources), s)
	if !p.started {
		p.started = true
		p.running.Go(p.run)
	}
	p.mu.Unlock()
	p.poke(true)
}

func (p *poller) remove(s source) {
	p.mu.Lock()
	p.sources = slices.DeleteFunc(slices.Clone(p.sources), func(other source) bool { return other == s })
	p.mu.Unlock()
	p.poke(false)
}

// poke asks for another round soon. Only an urgent one pays for cutting a short pause shorter.
func (p *poller) poke(urgent bool) {
	if state := p.state.Load(); state == poked || (!urgent && (state == napping || state == dozing)) {
		return
	}
	switch p.state.Swap(poked) {
	case napping:
		futex(&p.state, futexWake, 1, nil)
	case dozing, sleeping:
		signal(p.alarm)
	}
}

func (p *poller) run() {
	timer := time.NewTimer(p.longest)
	defer timer.Stop()
	for {
		p.state.Store(polling)
		p.mu.Lock()
		sources := p.sources
		p.started = len(sources) > 0
		p.mu.Unlock()
		if len(sources) == 0 {
			return
		}
		now, pause := clock(), min(idlePause+time.Duration(len(sources))*pausePerSource, p.longest)
		for _, s := range sources {
			pause = min(pause, p.poll(s, now))
		}
		onTimer := sleeping
		if pause <= backstopPause {
			onTimer = dozing
		}
		if p.woke.Swap(false) {
			runtime.Gosched()
		}
		switch {
		case pause <= 0:
			rest(0)
		case pause < longestNap:
			if p.state.CompareAndSwap(polling, napping) {
				timeout := unix.NsecToTimespec(int64(pause))
				futex(&p.state, futexWait, napping, &timeout)
			}
		case p.state.CompareAndSwap(polling, onTimer):
			timer.Reset(pause)
			select {
			case <-timer.C:
			case <-p.alarm:
			}
		}
	}
}

func (p *poller) poll(s source, now time.Duration) (pause time.Duration) {
	defer status.Recover(func(err error) {
		p.log.Error("polling HCCL failed", "error", err)
		p.remove(s)
	})
	return s.poll(now)
}

const futexWait, futexWake = 128, 129 // the private kinds

// futex may return early, which costs a poller nothing but a round.
func futex(word *atomic.Uint32, operation uintptr, value uint32, timeout *unix.Timespec) {
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), operation, uintptr(value), uintptr(unsafe.Pointer(timeout)), 0, 0)
}

// rest pauses a goroutine that polls for itself.
func rest(pause time.Duration) {
	switch {
	case pause <= 0:
		if cores.Copiers() == 1 {
			runtime.Gosched() // no other processor can take a goroutine that waits behind this one
		}
		// With few cores, the thread that is waited for may be queued behind this one.
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	case pause < longestNap:
		runtime.Gosched()
		timeout := unix.NsecToTimespec(int64(pause))
		_ = unix.Nanosleep(&timeout, nil) // waking early is harmless
	default:
		time.Sleep(pause)
	}
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
