package procfs

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestARangeIsMappedOnlyIfAllOfItIs(t *testing.T) {
	const maps = "1000-2000 rw-p 0 0:0 0\n2000-3000 rw-s 0 0:0 0 /a b\n3000-4000 r--p 0 0:0 0\n4000-5000 ---p 0 0:0 0\n6000-7000 rw-p 0 0:0 0\n"
	for _, tt := range []struct {
		address, size      uint64
		readable, writable bool
	}{
		{0x1800, 0x1800, true, true},
		{0x1800, 0x1801, true, false},
		{0x3fff, 2, false, false},
		{0x5fff, 2, false, false},
		{0x6000, 0x1001, false, false},
		{0x6000, 1<<64 - 1, false, false},
	} {
		readable, writable := findMapped(maps, tt.address, tt.size)
		assert.Equal(t, []bool{tt.readable, tt.writable}, []bool{readable, writable}, "%#x bytes at %#x", tt.size, tt.address)
	}
}
