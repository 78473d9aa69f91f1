package cores

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A thread that keeps the core for longer than briefTurn has long work of its own.
	briefTurn = 2 * time.Millisecond
	// rudeFactor times such a turn passes before a copy gives way again.
	rudeFactor = 10
)

var (
	epoch      = time.Now()
	politeFrom atomic.Int64
)

// GiveWay lets the threads that wait for this core go first. Call it between the steps of
// a long copy, or a short call may wait for the scheduler's next tick, which is milliseconds.
// Beside threads that never pause it soon stops, since each would take a whole time slice.
func GiveWay() {
	start := time.Since(epoch)
	if int64(start) < politeFrom.Load() {
		return
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	noteTurn(start, time.Since(epoch)-start)
}

func noteTurn(start, took time.Duration) {
	if took > briefTurn {
		politeFrom.Store(int64(start + rudeFactor*took))
	}
}
