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

func (p *crossProcess) copy(job *Job, s *step) error {
	s.grantID = 0
	s.local = append(s.local[:0], unix.Iovec{Base: (*byte)(unsafe.Pointer(&s.grantID)), Len: slotBytes})
	s.remote = append(s.remote[:0], unix.RemoteIovec{Base: p.export.table + uintptr(job.Grant.slot)*slotBytes, Len: slotBytes})
	size := slotBytes
	for i := range s.extents {
		e := &s.extents[i]
		for run := range e.Count {
			s.local = append(s.local, unix.Iovec{Base: &job.hostRun(e, run)[0], Len: uint64(e.Size)})
			s.remote = append(s.remote, unix.RemoteIovec{Base: p.export.addresses[e.From.Region] + uintptr(e.From.offsetOf(run)), Len: e.Size})
		}
		size += e.bytes()
	}
	n, err := unix.ProcessVMReadv(p.pid, s.local, s.remote, 0)
	clear(s.local)
	switch {
	case err != nil:
		return status.Errorf(status.Unavailable, "process_vm_readv %w: %w", errUnusable, err)
	case s.grantID != job.Grant.ID:
		return status.Errorf(status.Unavailable, "process_vm_readv %w: process %d is no longer the peer", errUnusable, p.pid)
	case n != size:
		return status.Errorf(status.FailedPrecondition, "the memory of one of the two caches was unmapped or protected while it was registered")
	}
	return nil
}
