// Package cores shares the machine between long copies and the short calls beside them.
package cores

import (
	"runtime"
	"sync"
	"sync/atomic"
)

const (
	// maxCopiers is about where threads stop adding to the speed of memory.
	maxCopiers = 8
	// ballastBytes makes collections several times rarer while the heap is small, as it
	// is with payloads outside it. The ballast itself is never touched, and takes no memory.
	ballastBytes = 8 << 20
)

// Copiers returns how many threads of the process should copy at once.
var Copiers = sync.OnceValue(func() int { return min(runtime.NumCPU(), runtime.GOMAXPROCS(0), maxCopiers) })

// ballast is set once the runtime is owned.
var ballast atomic.Pointer[[ballastBytes]byte]

// OwnRuntime says that the Go runtime serves podlink alone, which may then tune it.
var OwnRuntime = sync.OnceFunc(func() { ballast.Store(new([ballastBytes]byte)) })

func ownsRuntime() bool { return ballast.Load() != nil }

// sleepers has room for each goroutine that may sleep in the kernel and keep its processor.
// Near a limit on threads there is none.
var sleepers = sync.OnceValue(func() chan struct{} {
	room := 2 * Copiers()
	processors := max(runtime.GOMAXPROCS(0), Copiers()+1) + room
	if !threads.grow(processors - runtime.GOMAXPROCS(0)) {
		return nil
	}
	runtime.GOMAXPROCS(processors)
	return make(chan struct{}, room)
})

// KeepProcessorFree sees to it that copies leave the runtime a processor. Without one it
// looks at the network only every 10 ms, and a call from the host waits as long.
func KeepProcessorFree() {
	if ownsRuntime() {
		sleepers()
	}
}

// TrySleep returns what sleep does, which blocks briefly in a system call, or false
// if the runtime has no processor to spare for that.
func TrySleep(sleep func() bool) bool {
	if !ownsRuntime() {
		return false
	}
	select {
	case sleepers() <- struct{}{}:
		defer func() { <-sleepers() }()
		return sleep()
	default:
		return false
	}
}
