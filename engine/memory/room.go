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
	// A container sees its own control group at the root, in one version or the other.
	for _, group := range []struct{ prefix, limit, usage string }{
		{"/sys/fs/cgroup/memory.", "max", "current"},
		{"/sys/fs/cgroup/memory/memory.", "limit_in_bytes", "usage_in_bytes"},
	} {
		if limit, ok := numberIn(group.prefix+group.limit, ""); ok {
			used, _ := numberIn(group.prefix+group.usage, "")
			reclaimable, _ := numberIn(group.prefix+"stat", "inactive_file")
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
