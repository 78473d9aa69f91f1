package cores

import (
	"context"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/status"
)

const (
	// ThreadTimeout is how long a callback waits at a limit on threads while none comes free.
	// It must not wait for ever, since the callbacks that have the threads may be waiting for it.
	ThreadTimeout = 10 * time.Second
	// MaxProcessors keeps a large machine from starting threads that it may never use.
	// $GOMAXPROCS overrides it.
	MaxProcessors = 16
	// firstCallbackThreads is how many of the threads started at loading are kept for callbacks.
	// The others are what the runtime needs with one processor.
	firstCallbackThreads = 2
	// roomInterval is how often a waiter checks whether the host has ended threads of its own.
	roomInterval = 100 * time.Millisecond
)

// supply counts threads that are started ahead of need. With one for each processor and each
// callback, the runtime goes on working however many the host takes later.
type supply struct {
	reserve func(total int) bool
	spare   func() int

	growing sync.Mutex
	total   int

	free       atomic.Int64 // threads that callbacks may borrow
	waiters    atomic.Int64
	turn       chan struct{} // a lock that the first waiter has, and the others queue for
	returned   chan struct{}
	lastServed time.Time // when a waiter last got a thread; turn guards it
}

// threads is nil in a Go program, where the runtime starts threads as usual.
var threads *supply

func newSupply(least int, reserve func(int) bool, spare func() int) *supply {
	s := &supply{
		reserve: reserve, spare: spare, total: least,
		turn: make(chan struct{}, 1), returned: make(chan struct{}, 1),
	}
	s.free.Store(firstCallbackThreads)
	return s
}

// SupplyThreads makes the runtime live on threads that are started ahead of need. Call it from init.
//
// least is how many have been started. reserve starts more until there are total, and reports whether
// it could. If the limits on threads leave too few for GOMAXPROCS it is lowered, even if the user
// set it, because a processor without a thread could hang the runtime.
func SupplyThreads(least int, reserve func(total int) bool) {
	threads = newSupply(least, reserve, SpareThreads)
	wanted := runtime.GOMAXPROCS(0)
	if os.Getenv("GOMAXPROCS") == "" {
		wanted = min(wanted, MaxProcessors)
	}
	if processors := threads.addProcessors(wanted); processors < runtime.GOMAXPROCS(0) {
		runtime.GOMAXPROCS(processors)
	}
}

// addProcessors returns how many of the wanted processors the runtime can run. They take at most
// a quarter of the spare threads.
func (s *supply) addProcessors(wanted int) int {
	spare, processors := s.spare(), 1
	for processors < min(wanted, 1+spare/4) && s.reserve(s.total+1) {
		processors++
		s.total++
	}
	return processors
}

// grow adds n threads, unless that would take the room that is left to the host.
func (s *supply) grow(n int) bool {
	if s == nil {
		return true
	}
	s.growing.Lock()
	defer s.growing.Unlock()
	if s.spare() < n || !s.reserve(s.total+n) {
		return false
	}
	s.total += n
	return true
}

// BorrowThread must be called before a callback that may block one of the runtime's threads for long.
// At a limit on threads it waits its turn. Unless it fails, call ReturnThread afterwards.
func BorrowThread(ctx context.Context) error { return threads.borrow(ctx) }

// ReturnThread ends what BorrowThread began.
func ReturnThread() { threads.giveBack() }

func (s *supply) borrow(ctx context.Context) error {
	if s == nil || s.waiters.Load() == 0 && s.takeFree() {
		return nil
	}
	arrival := time.Now()
	s.waiters.Add(1)
	defer s.waiters.Add(-1)
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return status.FromContext(ctx)
	}
	for !s.takeFree() && !s.grow(1) {
		if min(time.Since(arrival), time.Since(s.lastServed)) > ThreadTimeout {
			return status.Errorf(status.ResourceExhausted,
				"the process is at its limit on threads (ulimit -u, or pids.max of its cgroup), and none has come free for %v", ThreadTimeout)
		}
		select {
		case <-s.returned:
		case <-time.After(roomInterval):
		case <-ctx.Done():
			return status.FromContext(ctx)
		}
	}
	s.lastServed = time.Now()
	return nil
}

func (s *supply) takeFree() bool {
	for free := s.free.Load(); free > 0; free = s.free.Load() {
		if s.free.CompareAndSwap(free, free-1) {
			return true
		}
	}
	return false
}

func (s *supply) giveBack() {
	if s == nil {
		return
	}
	if s.free.Add(1); s.waiters.Load() > 0 {
		select {
		case s.returned <- struct{}{}:
		default:
		}
	}
}
