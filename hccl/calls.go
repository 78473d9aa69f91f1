package hccl

import (
	"time"

	"github.com/ebitengine/purego"

	"podlink/engine/status"
)

// Reading the clock twice costs as much as a call. So past the first calls of a
// function on a connection, one call is timed for many.
const (
	exactlyTimedCalls = 1024
	timingStride      = 17
)

var epoch = time.Now()

// clock is monotonic, and half the cost of time.Now.
func clock() time.Duration { return time.Since(epoch) }

// caller makes vendor calls, one at a time, and keeps their statistics.
type caller struct {
	library *library
	// arguments is reused so that a call allocates nothing. It keeps nothing alive,
	// so it carries only addresses that are pinned or outside the Go heap.
	arguments [6]uintptr
	tallies   callTallies
}

func (c *caller) call(fn function, arguments ...uintptr) result {
	n := copy(c.arguments[:], arguments)
	tally, weight := &c.tallies[fn], 1
	if tally.count >= exactlyTimedCalls {
		if weight = timingStride; tally.count%timingStride != 0 {
			tally.count++
			r, _, _ := purego.SyscallN(c.library.functions[fn], c.arguments[:n]...)
			return result(int32(r))
		}
	}
	start := clock()
	r, _, _ := purego.SyscallN(c.library.functions[fn], c.arguments[:n]...)
	took := clock() - start
	tally.add(callTally{1, took, took, time.Duration(weight) * took})
	return result(int32(r))
}

// callAlone makes a call that belongs to no handle.
func (f *Fabric) callAlone(lib *library, fn function, arguments ...uintptr) error {
	c := &caller{library: lib}
	defer f.retire(c)
	return callError(fn, c.call(fn, arguments...))
}

// callError names the call. Its code is not UNAVAILABLE: LLM-DataDist tries no failed call again.
func callError(fn function, r result) error {
	if r == success {
		return nil
	}
	return status.Errorf(status.Internal, "%s gave %w", symbols[fn], r)
}

type callTally struct {
	count              int64
	least, most, total time.Duration
}

type callTallies [functionCount]callTally

func (t *callTally) add(other callTally) {
	if t.count == 0 {
		*t = other
	} else if other.count > 0 {
		*t = callTally{t.count + other.count, min(t.least, other.least), max(t.most, other.most), t.total + other.total}
	}
}

func (t *callTallies) add(other *callTallies) {
	for fn := range t {
		t[fn].add(other[fn])
	}
}

// CallStats describes the calls of one vendor function. The count is exact. The
// times of a function that a connection calls often come from a sample.
type CallStats struct {
	Count        int64   `json:"count"`
	MinSeconds   float64 `json:"min_seconds"`
	MaxSeconds   float64 `json:"max_seconds"`
	TotalSeconds float64 `json:"total_seconds"`
}

// Stats returns the statistics of every vendor function that was called, by its name.
func (f *Fabric) Stats() map[string]CallStats {
	f.mu.Lock()
	sum := f.retired
	f.mu.Unlock()
	for _, source := range f.poller.list() {
		source.addTallies(&sum)
	}
	stats := map[string]CallStats{}
	for fn, t := range sum {
		if t.count > 0 {
			stats[symbols[fn]] = CallStats{t.count, t.least.Seconds(), t.most.Seconds(), t.total.Seconds()}
		}
	}
	return stats
}

// retire takes over the statistics of a caller that is done.
func (f *Fabric) retire(c *caller) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.retired.add(&c.tallies)
	c.tallies = callTallies{}
}
