package main

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"podlink/engine/memory"
)

// maxHostThreads is the most that is left to the host of a limit on threads. Up to that it gets a quarter.
const maxHostThreads = 64

// spareThreads returns how many more threads podlink may start, and still leave the host room
// under RLIMIT_NPROC and under pids.max of the process's cgroups. Far from a limit it is a lower bound.
func spareThreads() int {
	spare := spareOfUser()
	for _, group := range memory.Cgroups("pids") {
		if limit, limited := numberIn(filepath.Join(group, "pids.max")); limited {
			used, _ := numberIn(filepath.Join(group, "pids.current"))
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
	// Counting takes a millisecond, and the threads of all users are usually few enough.
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil && 2*uint64(system.Procs) < limit.Cur {
		return spareUnder(int(limit.Cur), int(system.Procs))
	}
	used := 0
	processes, _ := os.ReadDir("/proc") // without it, the limit shows when a thread does not start
	for _, process := range processes {
		var tasks unix.Stat_t
		if name := process.Name(); name[0] <= '9' && unix.Stat("/proc/"+name+"/task", &tasks) == nil && int(tasks.Uid) == user {
			used += int(tasks.Nlink) - 2
		}
	}
	return spareUnder(int(limit.Cur), used)
}

func numberIn(path string) (n int, ok bool) {
	text, _ := os.ReadFile(path) // a missing file has no number
	n, err := strconv.Atoi(string(bytes.TrimSpace(text)))
	return n, err == nil
}
