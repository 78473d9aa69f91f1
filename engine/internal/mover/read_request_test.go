package mover

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSmallRunsOfABlockTakeOneRow(t *testing.T) {
	// Two of four heads for each of 16 tokens, as a plan gives them for each order in the destination.
	byToken := List{{From: Place{Offset: 4096, Stride: 1024}, Size: 512, Count: 16}}
	var byHead List
	for token := range 16 {
		byHead = append(byHead, Extent{From: Place{Offset: 4096 + 1024*token, Stride: 256}, Size: 256, Count: 2})
	}
	for _, extents := range []List{byToken, byHead} {
		var request readRequest
		request.addRows(extents)
		require.Equal(t, []row{{offset: 4096, size: 512, count: 16, stride: 1024}}, slices.Collect(request.all()))

		request = readRequest{}
		request.addRuns(extents)
		require.Len(t, request.rows, request.count*runBytes, "an older peer takes no strides")
	}
}
