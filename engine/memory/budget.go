package memory

import (
	"bytes"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"podlink/engine/internal/procfs"
)

// Sharing memory saves copies, but takes descriptors, mappings and address space that
// the host may need more. So it may use only a part of each limit, and stops before
// the process comes near that limit. From then on, bytes are copied.

// A segment may keep a descriptor only while all segments have fewer than this many
// eighths of the process's limit.
const (
	passingEighths = 1 // for a pool or a peer's loans
	lastingEighths = 3 // for a cache, a shared array or a program
)

var descriptors atomic.Int64

// keepDescriptor counts fd, if the process can spare it. Undo that with closeDescriptor.
func keepDescriptor(fd, eighths int) bool {
	limit := softLimit(unix.RLIMIT_NOFILE)
	// The kernel gives out the lowest free number, which shows how many are in use.
	next, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return false
	}
	_ = unix.Close(next)
	if next < limit/4*3 && descriptors.Load() < int64(limit/8*eighths) {
		descriptors.Add(1)
		return true
	}
	return false
}

func closeDescriptor(fd int) {
	descriptors.Add(-1)
	_ = unix.Close(fd)
}

func softLimit(resource int) int {
	var limit unix.Rlimit
	if unix.Getrlimit(resource, &limit) != nil {
		return math.MaxInt
	}
	return int(min(limit.Cur, math.MaxInt))
}

// mappings counts those of shareable segments, this process's and its peers'.
var mappings mappingCount

type mappingCount struct {
	own atomic.Int64

	mu           sync.Mutex
	limit, other int
	due          time.Time
}

// spare reports whether the process can spare one more.
func (c *mappingCount) spare() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	own := int(c.own.Load())
	if start := time.Now(); start.After(c.due) {
		if limit, ok := procfs.Number("/proc/sys/vm/max_map_count", ""); ok {
			list, _ := os.ReadFile("/proc/self/maps") // if this fails, only our own count
			c.limit, c.other = limit, bytes.Count(list, []byte("\n"))-own
		}
		// The list is slow to read when it is long.
		c.due = start.Add(max(time.Second, 100*time.Since(start)))
	}
	return c.limit == 0 || own < c.limit/4 && own+c.other < c.limit/8*7
}

// spareAddresses returns how many more bytes ulimit -v lets the process map, and ulimit -d
// too if they are private and writable.
func spareAddresses(private bool) int {
	spare := math.MaxInt
	within := func(resource int, label string) {
		if limit := softLimit(resource); limit < math.MaxInt {
			kibibytes, _ := procfs.Number("/proc/self/status", label)
			spare = min(spare, limit-kibibytes<<10)
		}
	}
	within(unix.RLIMIT_AS, "VmSize:")
	if private {
		within(unix.RLIMIT_DATA, "VmData:")
	}
	return spare
}

// The sizes of the mappings of peers' segments, and of the shared slabs, which grow with what peers keep.
var importedBytes, sharedSlabBytes atomic.Int64

// mayMap reports whether the process can spare a mapping that adds to one of those sizes.
func mayMap(size int, total *atomic.Int64, private bool) bool {
	taken := int(total.Load())
	return taken+size <= spareAddresses(private)/4+taken/4 && mappings.spare()
}
