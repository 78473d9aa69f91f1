package cuda

import (
	"unsafe"

	"podlink/engine/memory"
)

const (
	// tableMoves is the most that one launch of the kernel copies.
	tableMoves = 16384
	// pieceBytes is what one of its thread blocks copies. Longer runs are cut, to spread them.
	pieceBytes = 32 << 10
	// kernelThreads is as in copy.ptx.
	kernelThreads = 256
)

// route is the size from which a run is worth a call of its own.
type route int

const (
	overBus  route = 256 << 10
	onDevice route = 8 << 20
)

// move is an unbroken run, and an entry of the kernel's table.
type move struct {
	to, from memory.DeviceAddress
	size     int
}

// queue is one of podlink's own streams, with the copies that are being put on it. It gives
// the short ones to the kernel, thousands in one call. Its methods need the context.
type queue struct {
	kernel, stream, event uintptr
	// table is pinned, and has the moves that wait for a launch.
	table []move
	// parameters is pinned too: the table's address, and then the address of that.
	parameters []uintptr

	route route
	err   error
}

func newQueue(kernel uintptr) (_ *queue, err error) {
	q := &queue{kernel: kernel}
	// The highest priority lets a copy start between the thread blocks of the host's kernels.
	var least, greatest int32
	if err := call(cuCtxGetStreamPriorityRange, uintptr(unsafe.Pointer(&least)), uintptr(unsafe.Pointer(&greatest))); err != nil {
		return nil, err
	}
	if err := call(cuStreamCreateWithPriority, uintptr(unsafe.Pointer(&q.stream)), streamNonBlocking, uintptr(greatest)); err != nil {
		return nil, err
	}
	if q.event, err = newEvent(); err != nil {
		return nil, err
	}
	if q.table, err = allocPinned[move](tableMoves); err != nil {
		return nil, err
	}
	if q.parameters, err = allocPinned[uintptr](2); err != nil {
		return nil, err
	}
	q.parameters[0], q.parameters[1] = uintptr(unsafe.Pointer(&q.table[0])), uintptr(unsafe.Pointer(&q.parameters[0]))
	q.table = q.table[:0]
	return q, nil
}

// add copies count runs of size bytes, from where one span starts to where the other does.
// Only runs of one span are merged, since the driver refuses a copy over two allocations.
func (q *queue) add(to, from *memory.DeviceSpan, size, count int) {
	if to.Stride == size && from.Stride == size {
		size, count = size*count, 1
	}
	next := move{to.Address, from.Address, size}
	for range count {
		q.put(next)
		next.to += memory.DeviceAddress(to.Stride)
		next.from += memory.DeviceAddress(from.Stride)
	}
}

func (q *queue) put(m move) {
	if m.size >= int(q.route) {
		q.call(cuMemcpyAsync, uintptr(m.to), uintptr(m.from), uintptr(m.size), q.stream)
		return
	}
	for ; m.size > 0; m = (move{m.to + pieceBytes, m.from + pieceBytes, m.size - pieceBytes}) {
		if len(q.table) == tableMoves {
			q.flush()
		}
		q.table = append(q.table, move{m.to, m.from, min(m.size, pieceBytes)})
	}
}

// flush launches the kernel, and waits until the stream is idle and the table free.
func (q *queue) flush() {
	if len(q.table) > 0 {
		q.call(cuLaunchKernel, q.kernel, uintptr(len(q.table)), 1, 1, kernelThreads, 1, 1, 0, q.stream, uintptr(unsafe.Pointer(&q.parameters[1])), 0)
	}
	q.call(cuEventRecord, q.event, q.stream)
	q.call(cuEventSynchronize, q.event)
	if q.err != nil {
		_ = try(cuStreamSynchronize, q.stream) // what was queued before the failure still runs
	}
	q.table = q.table[:0]
}

// finish returns once the GPU has let go of all memory, and leaves the queue empty.
func (q *queue) finish() error {
	q.flush()
	err := q.err
	q.err = nil
	return err
}

// call does nothing after a failure. Its arguments are not Go's memory.
func (q *queue) call(fn function, arguments ...uintptr) {
	if q.err == nil {
		q.err = call(fn, arguments...)
	}
}
