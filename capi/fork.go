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

// A child inherits the peers' memory that the host had on loan when it forked. The peer
// must not reuse that memory while the child can read it, so the loan goes back only
// once the child is gone.

// childPoll is how often the children are checked while a loan waits for them.
const childPoll = 100 * time.Millisecond

func init() {
	memory.ForkGuard = func(data []byte, fd int) func() {
		guarded := C.podlink_guard_mapping(address(data), C.size_t(len(data)), C.int(fd))
		return func() { C.podlink_unguard_mapping(guarded) }
	}
}

func forksBegun() uint64 { return atomic.LoadUint64((*uint64)(unsafe.Pointer(&C.podlink_forks_begun))) }

func forksEnded() uint64 { return atomic.LoadUint64((*uint64)(unsafe.Pointer(&C.podlink_forks_ended))) }

// forks is a range of fork numbers, which does not include end.
type forks struct{ first, end uint64 }

func (f forks) haveChildren() bool {
	return bool(C.podlink_children_remain(C.uint64_t(f.first), C.uint64_t(f.end)))
}

var inherited struct {
	sync.Mutex
	loans map[forks][]memory.Buffer // nil unless a poll is due
}

// keepForChildren retains the loans among buffers, if a child of firstFork or of a later fork is alive.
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
