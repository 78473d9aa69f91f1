// Package cores decides how podlink uses the machine's cores and threads. Its API is not stable.
//
// tuning.go holds all that steers the schedulers or the collector for speed, and one switch turns
// that off. threads.go keeps the C library within limits on threads, which is always needed.
//
// Here a core is a CPU, and a processor is one of the GOMAXPROCS slots in which Go runs goroutines.
package cores

import (
	"runtime"
	"sync"
)

// maxCopiers is about where more threads stop making a copy faster.
const maxCopiers = 8

// Copiers returns how many threads of the process should copy at once.
var Copiers = sync.OnceValue(func() int { return min(runtime.NumCPU(), runtime.GOMAXPROCS(0), maxCopiers) })
