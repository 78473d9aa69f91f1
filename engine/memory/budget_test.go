package memory

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// useUp makes a count look spent for the rest of the test.
func useUp(t *testing.T, count interface{ Add(int64) int64 }) {
	count.Add(1 << 40)
	t.Cleanup(func() { count.Add(-1 << 40) })
}

func TestAnImportCopiesWhatItCannotMapButNeverWhatMustFollow(t *testing.T) {
	for _, tt := range []struct {
		name                  string
		descriptors, mappings bool
	}{
		{"no descriptor to spare", true, false},
		{"no mapping to spare", false, true},
		{"neither", true, true},
	} {
		t.Run(tt.name, func(t *testing.T) {
			owned, err := AllocShared(ShareThreshold)
			require.NoError(t, err)
			defer owned.Release()
			segment, _ := owned.Segment()
			fd, err := unix.Dup(segment.FD())
			require.NoError(t, err)
			if tt.descriptors {
				useUp(t, &descriptors)
			}
			if tt.mappings {
				useUp(t, &mappings.own)
				t.Cleanup(func() { mappings.due = time.Time{} })
			}
			before := CurrentUsage()
			imported, err := ImportSegment(fd)
			require.NoError(t, err)

			returned := 0
			owned.data[5000] = 1
			copied, err := imported.View(5000, 100, func() { returned++ })
			require.NoError(t, err)
			assert.Equal(t, 1, returned, "a copy needs its loan no longer")
			following, err := imported.Follow(5000, 100, func() { returned++ })
			require.NoError(t, err)
			imported.Close()
			owned.data[5000] = 2
			assert.EqualValues(t, 1, copied.data[0])
			if tt.mappings {
				assert.Zero(t, following.Len())
			} else {
				assert.EqualValues(t, 2, following.data[0])
			}
			ReleaseAll([]Buffer{copied, following})

			after := CurrentUsage()
			assert.Equal(t, 2, returned)
			assert.Equal(t, before.CopiedLoanBytes+100, after.CopiedLoanBytes)
			assert.LessOrEqual(t, after.SegmentDescriptors, before.SegmentDescriptors)
			assert.LessOrEqual(t, after.SegmentMappings, before.SegmentMappings)
		})
	}
}

func TestHeldPrivateBuffersTakeFewMappings(t *testing.T) {
	pool, slabs := newPool(false), map[*slab]bool{}
	defer pool.Close()
	for range 10_000 {
		b, err := pool.Alloc(128 << 10)
		require.NoError(t, err)
		defer b.Release()
		slabs[b.block.slab] = true
	}
	assert.Less(t, len(slabs), 100)
}
