package mover

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/status"
)

// crossProcess has the kernel copy from the peer's process. The same system call reads
// the grant's slot of the table there, which proves that the pid is still the peer's.
type crossProcess struct {
	pid    int
	export Export
}

const (
	// maxVector is the most pieces on each side of one system call.
	maxVector = 1024
	// maxGapBytes is the most that is read and thrown away between two runs. The kernel looks up
	// the pages of each remote piece, which takes about as long as copying this much.
	maxGapBytes = 1024
)

// vectors is the arguments of one system call.
type vectors struct {
	local   []unix.Iovec
	remote  []unix.RemoteIovec
	bytes   int
	grantID uint64
	gap     [maxGapBytes]byte
}

func (p *crossProcess) copy(job *Job, s *step) error {
	v := &s.vectors
	p.begin(job, v)
	for i := range s.extents {
		e := &s.extents[i]
		from, to := p.export.addresses[e.From.Region], job.To[e.To.Region].Bytes()
		for run := range e.Count {
			if len(v.local) > maxVector-2 || len(v.remote) == maxVector {
				if err := p.read(job, v); err != nil {
					return err
				}
				p.begin(job, v)
			}
			offset := e.To.offsetOf(run)
			v.add(to[offset:offset+e.Size], from+uintptr(e.From.offsetOf(run)))
		}
	}
	return p.read(job, v)
}

func (p *crossProcess) begin(job *Job, v *vectors) {
	v.grantID, v.bytes = 0, slotBytes
	v.local = append(v.local[:0], unix.Iovec{Base: (*byte)(unsafe.Pointer(&v.grantID)), Len: slotBytes})
	v.remote = append(v.remote[:0], unix.RemoteIovec{Base: p.export.table + uintptr(job.Grant.slot)*slotBytes, Len: slotBytes})
}

// add joins a run to the one before, on each side where it can. A gap is shorter than a page,
// so it lies in pages that the runs around it have.
func (v *vectors) add(to []byte, from uintptr) {
	v.bytes += len(to)
	last := &v.remote[len(v.remote)-1]
	if gap := from - last.Base - uintptr(last.Len); gap > maxGapBytes {
		v.remote = append(v.remote, unix.RemoteIovec{Base: from, Len: len(to)})
	} else if last.Len += int(gap) + len(to); gap > 0 {
		v.local, v.bytes = append(v.local, unix.Iovec{Base: &v.gap[0], Len: uint64(gap)}), v.bytes+int(gap)
	}
	if before := &v.local[len(v.local)-1]; uintptr(unsafe.Pointer(before.Base))+uintptr(before.Len) == addressOf(to) {
		before.Len += uint64(len(to))
	} else {
		v.local = append(v.local, unix.Iovec{Base: &to[0], Len: uint64(len(to))})
	}
}

func (p *crossProcess) read(job *Job, v *vectors) error {
	n, err := unix.ProcessVMReadv(p.pid, v.local, v.remote, 0)
	clear(v.local)
	switch {
	case err != nil:
		return status.Errorf(status.Unavailable, "process_vm_readv %w: %w", errUnusable, err)
	case v.grantID != job.Grant.ID:
		return status.Errorf(status.Unavailable, "process_vm_readv %w: process %d is no longer the peer", errUnusable, p.pid)
	case n != v.bytes:
		return status.Errorf(status.FailedPrecondition, "the memory of one of the two caches was unmapped or protected while it was registered")
	}
	return nil
}
