package cores

import (
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// moveInterval keeps a member that the kernel moves back from fighting it.
const moveInterval = 2 * time.Millisecond

// Team is the threads of one long copy, numbered from 0. The kernel often wakes two of
// them on one core, and leaves another idle until its next tick.
type Team struct {
	members [maxCopiers]struct {
		core     atomic.Int32 // the latest, counted from 1
		nextMove time.Duration
	}
}

// Spread moves a member off a core that it shares with an earlier one. Call it between steps.
func (t *Team) Spread(member int) {
	var core uint32
	if _, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0); errno != 0 {
		return
	}
	own := &t.members[member]
	own.core.Store(int32(core) + 1)
	for i := range member {
		if t.members[i].core.Load() == int32(core)+1 && time.Since(epoch) >= own.nextMove {
			t.moveToFreeCore()
			own.nextMove = time.Since(epoch) + moveInterval
		}
	}
}

// moveToFreeCore leaves the thread's affinity as it was.
func (t *Team) moveToFreeCore() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	free := allowed
	for i := range t.members {
		if core := t.members[i].core.Load(); core > 0 {
			free.Clear(int(core - 1))
		}
	}
	if free.Count() > 0 && unix.SchedSetaffinity(0, &free) == nil {
		_ = unix.SchedSetaffinity(0, &allowed) // it held a moment ago
	}
}
