package main

// #include "fork.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// A loan that the host held at a fork is the child's too, and its owner must not reuse
// the memory while the child can read it. So it goes back only once the child is gone.

// childPoll is how often that is looked for, while there is a loan that waits.
const childPoll = 100 * time.Millisecond

func init() {
	memory.ForkGuard = func(data []byte, fd int) func() {
		guarded := C.podlink_guard_mapping(address(data), C.size_t(len(data)), C.int(fd))
		return func() { C.podlink_unguard_mapping(guarded) }
	}
}

func forksBegun() uint64 { return atomic.LoadUint64((*uint64)(unsafe.Pointer(&C.podlink_forks_begun))) }

func forksEnded() uint64 { return atomic.LoadUint64((*uint64)(unsafe.Pointer(&C.podlink_forks_ended))) }

// forks is those from first to before end.
type forks struct{ first, end uint64 }

func (f forks) haveChildren() bool {
	return bool(C.podlink_children_remain(C.uint64_t(f.first), C.uint64_t(f.end)))
}

var inherited struct {
	sync.Mutex
	loans map[forks][]memory.Buffer // nil unless a poll is due
}

// keepForChildren retains the loans among buffers that the host has held since firstFork.
func keepForChildren(buffers []memory.Buffer, firstFork uint64) {
	during := forks{firstFork, forksBegun()}
	if during.first == during.end || !during.haveChildren() {
		return
	}
	inherited.Lock()
	defer inherited.Unlock()
	for _, b := range buffers {
		if !b.Borrowed() {
			continue
		}
		if inherited.loans == nil {
			inherited.loans = map[forks][]memory.Buffer{}
			time.AfterFunc(childPoll, returnInherited)
		}
		inherited.loans[during] = append(inherited.loans[during], b.Retain())
	}
}

func returnInherited() {
	defer status.Recover(func(error) {}) // the loans stay out, which is safe
	var due []memory.Buffer
	start := time.Now()
	inherited.Lock()
	for during, loans := range inherited.loans {
		if !during.haveChildren() {
			due = append(due, loans...)
			delete(inherited.loans, during)
		}
	}
	if len(inherited.loans) == 0 {
		inherited.loans = nil
	} else {
		time.AfterFunc(max(childPoll, 100*time.Since(start)), returnInherited)
	}
	inherited.Unlock()
	memory.ReleaseAll(due)
}
