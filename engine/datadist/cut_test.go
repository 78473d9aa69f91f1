package datadist

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const limit = uint64(1<<31 - 1)

// steps returns n numbers from first on.
func steps(first, step uint64, n int) (numbers []uint64) {
	for i := range uint64(n) {
		numbers = append(numbers, first+i*step)
	}
	return numbers
}

func TestContiguousCuts(t *testing.T) {
	whole := message{none, limit, []span{{0, limit}}}
	for length, want := range map[uint64][]message{
		1:         {{none, 1, []span{{0, 1}}}},
		limit:     {whole},
		limit + 1: {whole, {none, 1, []span{{limit, 1}}}},
		2 * limit: {whole, {none, limit, []span{{limit, limit}}}},
	} {
		assert.Equal(t, want, cutContiguous(length), "length %d", length)
	}
}

func TestPagedCuts(t *testing.T) {
	type outline struct {
		firstBlock, blocks uint64
		pieces             int
	}
	for _, tt := range []struct {
		name                string
		source, destination []uint64
		length              uint64
		want                []outline
	}{
		{"one run into one run", steps(5, 1, 200), steps(9, 1, 200), 4, []outline{{5, 200, 1}}},
		{"a gap in the source splits a run of destinations", list(1, 3), list(0, 1), 4, []outline{{1, 1, 1}, {3, 1, 1}}},
		{"a repeated source", list(1, 1), list(0, 1), 4, []outline{{1, 1, 1}, {1, 1, 1}}},
		{"block numbers do not wrap", list(none, 0), list(0, 1), 4, []outline{{none, 1, 1}, {0, 1, 1}}},
		{"64 pieces fit", steps(10, 1, 64), steps(0, 2, 64), 4, []outline{{10, 64, 64}}},
		{"the 64th piece may grow", steps(10, 1, 65), append(steps(0, 2, 64), 127), 4, []outline{{10, 65, 64}}},
		{"a 65th piece starts at its real source block", steps(10, 1, 130), steps(0, 2, 130), 4, []outline{{10, 64, 64}, {74, 64, 64}, {138, 2, 2}}},
		{"a run ends at the size limit", steps(0, 1, 5), steps(0, 1, 5), limit / 2, []outline{{0, 2, 1}, {2, 2, 1}, {4, 1, 1}}},
		{"the run goes on through a 65th piece", steps(0, 1, 101), steps(0, 2, 101), limit / 100, []outline{{0, 64, 64}, {64, 36, 36}, {100, 1, 1}}},
	} {
		messages, err := cut(blockPairs{tt.destination, tt.source}, tt.length, tt.length)
		require.NoError(t, err)
		var got []outline
		var landed []uint64
		for _, message := range messages {
			got = append(got, outline{message.firstBlock, message.size / tt.length, len(message.pieces)})
			for _, piece := range message.pieces {
				landed = append(landed, steps(piece.offset/tt.length, 1, int(piece.size/tt.length))...)
			}
		}
		assert.Equal(t, tt.want, got, tt.name)
		assert.Equal(t, tt.destination, landed, tt.name)
	}
	_, err := cut(blockPairs{list(0), list(0)}, 4, limit+1)
	requireCode(t, 5, err)
}
