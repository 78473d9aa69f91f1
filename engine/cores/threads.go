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
	// ThreadPatience is how long work waits at a limit on threads while none comes free. The
	// callbacks that have them may be waiting for that very work.
	ThreadPatience = 10 * time.Second
	// MaxProcessors keeps a large machine from starting threads that it may never use. Large
	// transfers add their own, and $GOMAXPROCS overrides it.
	MaxProcessors = 16
	// firstLoans of the least threads are for callbacks, and the rest run one processor.
	firstLoans = 2
	// roomInterval is how often a waiter looks for room that the host has given up.
	roomInterval = 100 * time.Millisecond
)

// supply counts threads that are started ahead of need. With one for each processor and each
// callback, the runtime goes on working however many the host takes later.
type supply struct {
	reserve func(total int) bool
	spare   func() int

	growing sync.Mutex
	total   int

	free     atomic.Int64 // for callbacks
	waiters  atomic.Int64
	line     chan struct{} // held by the first waiter
	returned chan struct{}
	lastLoan time.Time // to a waiter; line guards it
}

// threads is nil in a Go program, whose threads are its own affair.
var threads *supply

func newSupply(least int, reserve func(int) bool, spare func() int) *supply {
	s := &supply{
		reserve: reserve, spare: spare, total: least,
		line: make(chan struct{}, 1), returned: make(chan struct{}, 1),
	}
	s.free.Store(firstLoans)
	return s
}

// SupplyThreads says that the runtime has least threads, and that reserve brings them up to a
// total if it can. spare tells how many more may start. Call it from init.
func SupplyThreads(least int, reserve func(total int) bool, spare func() int) {
	threads = newSupply(least, reserve, spare)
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

// BorrowThread comes before a callback that may block one of the runtime's threads for long.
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
	case s.line <- struct{}{}:
		defer func() { <-s.line }()
	case <-ctx.Done():
		return status.FromContext(ctx)
	}
	for !s.takeFree() && !s.grow(1) {
		if min(time.Since(arrival), time.Since(s.lastLoan)) > ThreadPatience {
			return status.Errorf(status.ResourceExhausted,
				"the process is at its limit on threads (ulimit -u, or pids.max of its cgroup), and none has come free for %v", ThreadPatience)
		}
		select {
		case <-s.returned:
		case <-time.After(roomInterval):
		case <-ctx.Done():
			return status.FromContext(ctx)
		}
	}
	s.lastLoan = time.Now()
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
