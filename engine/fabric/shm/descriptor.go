package shm

import (
	"sync"

	"golang.org/x/sys/unix"
)

// reserve is a descriptor that is given up to receive a segment when the host has used
// all the others. The kernel would drop the segment, and its loans could never be read.
var reserve = reservedDescriptor{fd: -1}

type reservedDescriptor struct {
	mu sync.Mutex
	fd int
}

// without runs use with the descriptor free, and takes one again afterwards if it can.
func (r *reservedDescriptor) without(use func() error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	closeDescriptor(r.fd)
	r.fd = -1
	defer r.take()
	return use()
}

func (r *reservedDescriptor) ensure() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.take()
}

func (r *reservedDescriptor) take() {
	if r.fd < 0 {
		r.fd, _ = unix.Eventfd(0, unix.EFD_CLOEXEC) // -1 if it fails
	}
}

func descriptors(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote them
	for i := range messages {
		rights, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, rights...)
	}
	return fds
}

func closeDescriptor(fd int) {
	if fd >= 0 {
		_ = unix.Close(fd)
	}
}
