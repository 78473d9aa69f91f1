package kvcache

import (
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/cores"
	"podlink/engine/memory"
	"podlink/engine/status"
)

const (
	// stepBytes bounds how long a fence waits, and is the most that a transfer
	// copies on its caller's thread.
	stepBytes = 512 << 10
	// uncachedBytes is the size of a transfer that would not stay in a core's caches anyway.
	uncachedBytes = 4 << 20
)

// copiers lets all the transfers of the process take turns on its cores.
var copiers = sync.OnceValue(func() semaphore { return make(semaphore, cores.Copiers()) })

// errNoAccess says that the kernel will not read the source for this process.
var errNoAccess = errors.New("process_vm_readv")

// reading is a transfer's plan, read from a source under a grant.
type reading struct {
	steps
	transfer *Transfer
	source   *source
	grant    ticket
	next     atomic.Int64
	failure  atomic.Pointer[error]
}

// scratch is the lists of one step, kept for reuse.
type scratch struct {
	extents []extent
	moves   []memory.Move
	local   []unix.Iovec
	remote  []unix.RemoteIovec
	witness uint64
	barrier atomic.Uint32
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// copyAll runs every step, on several cores if there are many.
func (r *reading) copyAll(way path) error {
	var helpers sync.WaitGroup
	for range min(cap(copiers()), r.count/2) - 1 {
		helpers.Go(func() { r.copyWhileAny(way) })
	}
	r.copyWhileAny(way)
	helpers.Wait()
	if err := r.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (r *reading) fail(err error) { r.failure.CompareAndSwap(nil, &err) }

func (r *reading) copyWhileAny(way path) {
	defer status.Recover(r.fail)
	for r.failure.Load() == nil {
		step := int(r.next.Add(1) - 1)
		if step >= r.count {
			return
		}
		if err := r.copyInTurn(way, step); err != nil {
			r.fail(err)
		}
		cores.GiveWay()
	}
}

func (r *reading) copyInTurn(way path, step int) error {
	copiers() <- struct{}{}
	defer copiers().release()
	return r.copyStep(way, step)
}

func (r *reading) copyStep(way path, step int) (err error) {
	t, src := r.transfer, r.source
	if !t.gate.Enter() {
		return errCacheClosed // or the transfer has ended, and has its own reason
	}
	defer t.gate.Leave()
	if !src.gate.Enter() {
		return src.partner.whyGone()
	}
	defer src.gate.Leave()
	if !r.grant.standsOn(src.board) {
		return errRevoked
	}
	room := scratches.Get().(*scratch)
	defer scratches.Put(room)
	room.extents = r.extents(room.extents[:0], step)
	if way == mapped {
		r.copyMapped(room)
	} else {
		err = r.copyAcross(room)
	}
	room.barrier.Add(1) // keeps the copy's loads ahead of the check
	if !r.grant.standsOn(src.board) {
		return errRevoked
	}
	return err
}

func (r *reading) copyMapped(room *scratch) {
	tensors := r.source.tensors[r.from.layers.First:]
	room.moves = room.moves[:0]
	for _, e := range room.extents {
		from := tensors[e.layer].Bytes()[e.from : e.from+e.size]
		room.moves = append(room.moves, memory.Move{To: r.destination(r.transfer.entry.cache, e), From: from})
	}
	if r.bytes() >= uncachedBytes {
		memory.StreamAll(room.moves)
	} else {
		memory.CopyAll(room.moves)
	}
	clear(room.moves)
}

// copyAcross has the kernel read the peer's memory. The same call reads the
// grant's slot of the board there, which proves that the pid is still that peer.
func (r *reading) copyAcross(room *scratch) error {
	src := r.source
	room.witness = 0
	room.local = append(room.local[:0], unix.Iovec{Base: (*byte)(unsafe.Pointer(&room.witness)), Len: slotBytes})
	room.remote = append(room.remote[:0], unix.RemoteIovec{Base: src.boardAddress + uintptr(r.grant.slot)*slotBytes, Len: slotBytes})
	size := slotBytes
	for _, e := range room.extents {
		room.local = append(room.local, unix.Iovec{Base: &r.destination(r.transfer.entry.cache, e)[0], Len: uint64(e.size)})
		room.remote = append(room.remote, unix.RemoteIovec{Base: src.addresses[r.from.layers.First+e.layer] + uintptr(e.from), Len: e.size})
		size += e.size
	}
	n, err := unix.ProcessVMReadv(src.pid, room.local, room.remote, 0)
	clear(room.local)
	switch {
	case err != nil:
		return status.Errorf(status.Unavailable, "%w: %w", errNoAccess, err)
	case room.witness != r.grant.id:
		return status.Errorf(status.Unavailable, "%w: process %d is no longer the peer", errNoAccess, src.pid)
	case n != size:
		return status.Errorf(status.FailedPrecondition, "the memory of one of the two caches was unmapped or protected while it was registered")
	}
	return nil
}
