package memory

import (
	"bytes"
	"math"
	"os"
	"strconv"
)

// spareBytes estimates how much more memory this process can touch before the kernel ends it.
func spareBytes() int {
	spare := math.MaxInt
	if kibibytes, ok := numberIn("/proc/meminfo", "MemAvailable:"); ok {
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
		if limit, ok := numberIn(prefix+files.limit, files.label); ok {
			used, _ := numberIn(prefix+files.usage, "")
			reclaimable, _ := numberIn(prefix+"stat", files.reclaimable)
			spare = min(spare, limit-max(0, used-reclaimable))
		}
	}
	return spare
}

// numberIn returns the number that follows a label in a file of the kernel's.
func numberIn(path, label string) (n int, ok bool) {
	text, _ := os.ReadFile(path) // a missing file has no number
	_, rest, _ := bytes.Cut(text, []byte(label))
	for field := range bytes.FieldsSeq(rest) {
		n, err := strconv.Atoi(string(field))
		return n, err == nil
	}
	return 0, false
}
