package datadist

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/link"
)

func TestARowPullOfAPagedCacheIsRefused(t *testing.T) {
	prompt, decoder := linkedPair(t, "tcp")
	source := prompt.make(allocation{id: 1, blocks: true, tensors: 2, shape: []int64{4, 8}, ids: list(none)})
	destination := decoder.make(allocation{id: 1, tensors: 2, shape: []int64{4, 8}})
	before := destination.snapshot()

	requireCode(t, link.InvalidParameter, decoder.pull(pulling{}))
	requireCode(t, link.InvalidParameter, decoder.pull(pulling{source: new(int64(1)), sourceRow: 2}))
	prompt.make(allocation{id: 2, blocks: true, tensors: 2, shape: []int64{4, 8}})
	requireCode(t, link.InvalidParameter, decoder.pull(pulling{source: new(int64(2))}))
	require.Equal(t, before, destination.tensors)

	require.NoError(t, decoder.pull(pulling{blocks: list(0, 1, 2, 3), sourceBlocks: list(0, 1, 2, 3)}))
	require.Equal(t, source.tensors, destination.tensors)
}
