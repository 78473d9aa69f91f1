package cores

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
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

	// A small heap may grow by maxGrowthFactor times its live bytes before it is collected, so long
	// as that is no more than garbageBytes. Go's default factor is 1.
	maxGrowthFactor  = 4
	garbageBytes     = 16 << 20
	defaultGCPercent = 100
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
// It reads the switch again with getenv, and may change GOMAXPROCS and GOGC unless the user has set
// them. Only its first call counts.
//
// The engine never calls it, so a Go program keeps the settings that it chose.
func Tune(getenv func(name string) string) { tuneOnce.Do(func() { tune(getenv) }) }

func tune(getenv func(name string) string) {
	readSwitch(getenv)
	// The runtime obeys the variables that the process started with, which the host may have changed since.
	mayChange := func(name string) bool { return tuned.Load() && getenv(name) == "" && os.Getenv(name) == "" }
	if mayChange("GOMAXPROCS") {
		addSpareProcessor()
	}
	if mayChange("GOGC") {
		paceCollector(defaultGCPercent)
	}
}

// addSpareProcessor leaves the runtime an idle processor while every copier is at work. Without
// one it moves a processor to another thread during each of their system calls, and it polls
// the network only every 10 ms. Near a limit on threads there is no spare.
func addSpareProcessor() {
	if copiers := Copiers(); runtime.GOMAXPROCS(0) == copiers && threads.grow(1) {
		runtime.GOMAXPROCS(copiers + 1)
	}
}

// paceCollector makes collections rarer while the heap is small, which is usual because tensors lie
// outside it. A fixed higher GOGC would multiply a large heap too, so this runs after each collection.
func paceCollector(percent int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	wanted := gcPercentFor(live[0].Value.Uint64())
	if wanted != percent { // setting it stops every goroutine for a moment
		debug.SetGCPercent(wanted)
	}
	runtime.AddCleanup(new(*int), paceCollector, wanted) // the next collection frees this object
}

func gcPercentFor(liveBytes uint64) int {
	return defaultGCPercent * int(min(max(garbageBytes/max(liveBytes, 1), 1), maxGrowthFactor))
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
