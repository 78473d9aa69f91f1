package memory

import (
	"math"

	"podlink/engine/internal/procfs"
)

// Cgroups returns the folders of this process's control group and of its visible ancestors.
func Cgroups(controller string) []string { return procfs.Cgroups(controller) }

// spareBytes estimates how much more memory this process can touch before the kernel ends it.
func spareBytes() int {
	spare := math.MaxInt
	if kibibytes, ok := procfs.Number("/proc/meminfo", "MemAvailable:"); ok {
		spare = kibibytes << 10
	}
	for _, group := range Cgroups("memory") {
		spare = min(spare, spareInCgroup(group))
	}
	return spare
}

func spareInCgroup(folder string) int {
	spare := math.MaxInt
	for _, files := range []struct{ limit, label, usage, reclaimable string }{
		{"max", "", "current", "inactive_file"},
		{"high", "", "current", "inactive_file"},
		// Version 1 has the least limit of the group and all its ancestors here.
		{"stat", "hierarchical_memory_limit", "usage_in_bytes", "total_inactive_file"},
	} {
		prefix := folder + "/memory."
		if limit, ok := procfs.Number(prefix+files.limit, files.label); ok {
			used, _ := procfs.Number(prefix+files.usage, "")
			reclaimable, _ := procfs.Number(prefix+"stat", files.reclaimable)
			spare = min(spare, limit-max(0, used-reclaimable))
		}
	}
	return spare
}
