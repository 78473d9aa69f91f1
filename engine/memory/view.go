package memory

import (
	"encoding/binary"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapImported maps pages of a peer's segment, copy-on-write or read-only. It returns nil
// if the process cannot spare that. Undo it with unmapImported.
func mapImported(fd int, pages pageRange, writable bool) []byte {
	size := pages.end - pages.start
	if !mayMap(size, &importedBytes, writable) {
		return nil
	}
	// After mlockall(MCL_FUTURE), a writable mapping would be copied whole as it is made.
	data, err := mapFile(fd, pages.start, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_NORESERVE)
	if err != nil {
		return nil
	}
	_ = unix.Munlock(data)
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	if unix.Mprotect(data, protection) != nil {
		unmap(data)
		return nil
	}
	mappings.own.Add(1)
	importedBytes.Add(int64(size))
	return data
}

func unmapImported(data []byte) {
	if data != nil {
		mappings.own.Add(-1)
		importedBytes.Add(-int64(len(data)))
		unmap(data)
	}
}

func discardWrites(data []byte) error {
	// MADV_DONTNEED refuses pages that the host locked.
	_ = unix.Munlock(data)
	return unix.Madvise(data, unix.MADV_DONTNEED)
}

var pagemap = sync.OnceValues(func() (int, error) {
	return unix.Open("/proc/self/pagemap", unix.O_RDONLY|unix.O_CLOEXEC, 0)
})

// mayHaveWrites asks the kernel whether any page of a copy-on-write mapping has
// been copied. That is several times cheaper than dropping the pages unseen and
// faulting them in again.
func mayHaveWrites(data []byte) bool {
	const (
		entryBytes       = 8
		presentOrSwapped = 3 << 62
		fileBacked       = 1 << 61
	)
	fd, err := pagemap()
	if err != nil {
		return true
	}
	var table [1024 * entryBytes]byte
	page := int(uintptr(unsafe.Pointer(&data[0]))) / pageBytes
	for end := page + len(data)/pageBytes; page < end; page += len(table) / entryBytes {
		entries := table[:min(len(table), (end-page)*entryBytes)]
		// The call is short, and telling the scheduler of it would wake its monitor thread.
		n, _, errno := unix.RawSyscall6(unix.SYS_PREAD64, uintptr(fd), uintptr(unsafe.Pointer(&entries[0])), uintptr(len(entries)), uintptr(page*entryBytes), 0, 0)
		if errno != 0 || int(n) != len(entries) {
			return true
		}
		for ; len(entries) > 0; entries = entries[entryBytes:] {
			if entry := binary.NativeEndian.Uint64(entries); entry&presentOrSwapped != 0 && entry&fileBacked == 0 {
				return true
			}
		}
	}
	return false
}
