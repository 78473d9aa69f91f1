package cores

import (
	"math"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"podlink/engine/internal/procfs"
)

// Under a limit on threads, podlink leaves the host a quarter of the limit, but at most maxHostThreads.
const maxHostThreads = 64

// SpareThreads returns how many more threads podlink may start, and still leave the host room
// under RLIMIT_NPROC and under pids.max of the process's cgroups. Far from a limit it is a lower bound.
func SpareThreads() int {
	spare := spareOfUser()
	for _, group := range procfs.Cgroups("pids") {
		if limit, limited := procfs.Number(filepath.Join(group, "pids.max"), ""); limited {
			used, _ := procfs.Number(filepath.Join(group, "pids.current"), "")
			spare = min(spare, spareUnder(limit, used))
		}
	}
	return spare
}

func spareUnder(limit, used int) int { return max(0, limit-used-min(limit/4, maxHostThreads)) }

// spareOfUser is for RLIMIT_NPROC, which counts the threads of all the user's processes, unless that is root.
func spareOfUser() int {
	var limit unix.Rlimit
	user := unix.Getuid()
	if user == 0 || unix.Getrlimit(unix.RLIMIT_NPROC, &limit) != nil || limit.Cur > math.MaxInt32 {
		return math.MaxInt32
	}
	// Counting the user's threads takes a millisecond. The kernel's total for all users is free,
	// and serves as an upper bound while it is far below the limit.
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil && 2*uint64(system.Procs) < limit.Cur {
		return spareUnder(int(limit.Cur), int(system.Procs))
	}
	used := 0
	processes, _ := os.ReadDir("/proc") // without it, the limit shows when a thread does not start
	for _, process := range processes {
		var tasks unix.Stat_t
		if name := process.Name(); name[0] <= '9' && unix.Stat("/proc/"+name+"/task", &tasks) == nil && int(tasks.Uid) == user {
			used += int(tasks.Nlink) - 2 // a folder has two links, and one for each folder in it
		}
	}
	return spareUnder(int(limit.Cur), used)
}
