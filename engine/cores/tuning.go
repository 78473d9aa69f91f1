package cores

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Each device in this file is worth a tenth of the speed of a feed or a KV pull, as
// docs/performance.md shows. Measure a new one with and without it before you add it.

// TuningVariable names the environment variable whose value "off" turns all the tuning off.
const TuningVariable = "PODLINK_TUNING"

const (
	// largeSendBytes is the least send after which the sender yields its core.
	largeSendBytes = 512 << 10
	// A yield that lasts longer than slowYield gave the core to a thread with long work of its own.
	slowYield = 2 * time.Millisecond
	// After a slow yield, there is no other for yieldPauseFactor times as long as it took.
	yieldPauseFactor = 10
)

var (
	tuned    atomic.Bool
	tuneOnce sync.Once

	started = time.Now()
	// noYieldUntil is a time.Duration since started.
	noYieldUntil atomic.Int64
)

func init() { readSwitch(os.Getenv) }

func readSwitch(getenv func(name string) string) { tuned.Store(getenv(TuningVariable) != "off") }

// Tune is for a process whose Go runtime serves only podlink: the C library's host, or a test.
// It reads the switch again with getenv, and may raise GOMAXPROCS by one. Only its first call counts.
//
// The engine never calls it, so a Go program keeps the GOMAXPROCS that it chose.
func Tune(getenv func(name string) string) { tuneOnce.Do(func() { tune(getenv) }) }

func tune(getenv func(name string) string) {
	readSwitch(getenv)
	if tuned.Load() && getenv("GOMAXPROCS") == "" && !startedWithGOMAXPROCS() {
		addSpareProcessor()
	}
}

// startedWithGOMAXPROCS reports whether the user gave the runtime its number of processors.
func startedWithGOMAXPROCS() bool { return os.Getenv("GOMAXPROCS") != "" }

// addSpareProcessor leaves the runtime an idle processor while every copier is at work. Without
// one it moves a processor to another thread during each of their system calls, and it polls
// the network only every 10 ms. Near a limit on threads there is no spare.
func addSpareProcessor() {
	if copiers := Copiers(); runtime.GOMAXPROCS(0) == copiers && threads.grow(1) {
		runtime.GOMAXPROCS(copiers + 1)
	}
}

// YieldAfterSend offers the core to other threads after a large send. The kernel often wakes a local
// receiver on the sender's core, and it then reads the bytes while they are still in the cache.
// It pauses beside threads that never sleep, since each would take a whole time slice.
func YieldAfterSend(bytes int) {
	if bytes < largeSendBytes {
		return
	}
	if start := time.Since(started); mayYield(start) {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		noteYield(start, time.Since(started)-start)
	}
}

func mayYield(now time.Duration) bool { return tuned.Load() && int64(now) >= noYieldUntil.Load() }

func noteYield(start, took time.Duration) {
	if took > slowYield {
		noYieldUntil.Store(int64(start + yieldPauseFactor*took))
	}
}
