package procfs

import (
	"os"
	"strconv"
	"strings"
)

// Mapped reports whether this process may read, and write, all of size bytes at an address.
func Mapped(address, size uintptr) (readable, writable bool, _ error) {
	maps, err := os.ReadFile("/proc/self/maps")
	readable, writable = findMapped(string(maps), uint64(address), uint64(size))
	return readable, writable, err
}

func findMapped(maps string, address, size uint64) (readable, writable bool) {
	writable = true
	for line := range strings.Lines(maps) {
		span, rights, _ := strings.Cut(line, " ")
		low, high, _ := strings.Cut(span, "-")
		// The kernel wrote these numbers.
		start, _ := strconv.ParseUint(low, 16, 64)
		end, _ := strconv.ParseUint(high, 16, 64)
		if end <= address {
			continue
		}
		if start > address || !strings.HasPrefix(rights, "r") {
			break
		}
		if writable = writable && strings.HasPrefix(rights, "rw"); size <= end-address {
			return true, writable
		}
		address, size = end, size-(end-address)
	}
	return false, false
}
