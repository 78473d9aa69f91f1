package respcache

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/status"
)

func TestRecentRequestIDs(t *testing.T) {
	tests := []struct {
		name            string
		tracked, shards int
		ids             []int64
		refused         []int64
	}{
		{"a repeat is refused", 2, 1, []int64{1, 2, 1, 2}, []int64{1, 2}},
		{"zero always passes and takes no room", 1, 1, []int64{5, 0, 0, 5}, []int64{5}},
		{"the oldest is forgotten first", 2, 1, []int64{1, 2, 3, 2, 1, 2}, []int64{2}},
		{"a refusal does not renew", 2, 1, []int64{1, 2, 1, 3, 1}, []int64{1}},
		{"shards forget separately", 2, 2, []int64{1, 2, 4, 6, 1, 2}, []int64{1}},
		{"negative ids have a shard", 3, 3, []int64{math.MinInt64, -1, math.MinInt64, -1}, []int64{math.MinInt64, -1}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			recent, err := NewRecentRequestIDs(tt.tracked, tt.shards)
			require.NoError(t, err)
			var refused []int64
			for _, id := range tt.ids {
				if err := recent.TrackUnique(id, "RecvTensor"); err != nil {
					require.Equal(t, status.Aborted, status.CodeOf(err))
					refused = append(refused, id)
				}
			}
			require.Equal(t, tt.refused, refused)
		})
	}
}

func TestRecentRequestIDsRefuseBadSizes(t *testing.T) {
	for _, size := range [][2]int{{0, 1}, {-1, 1}, {5, 0}, {2, 3}, {math.MaxInt, MaxShards + 1}} {
		_, err := NewRecentRequestIDs(size[0], size[1])
		require.Equal(t, status.InvalidArgument, status.CodeOf(err), "%d ids in %d shards", size[0], size[1])
	}
}

func TestUniqueRequestIDSkipsZero(t *testing.T) {
	issuedIDs.Store(-firstID - 2)
	require.Equal(t, []int64{-1, 1, 2}, []int64{UniqueRequestID(), UniqueRequestID(), UniqueRequestID()})
}
