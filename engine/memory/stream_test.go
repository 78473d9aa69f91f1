package memory

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestStreamAllEqualsCopyAtEverySizeAndAlignment(t *testing.T) {
	source := make([]byte, 1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	rapid.Check(t, func(t *rapid.T) {
		got, want := make([]byte, len(source)), make([]byte, len(source))
		var moves []Move
		for at := 0; len(moves) < 5; {
			at += rapid.IntRange(0, 70).Draw(t, "gap")
			from := rapid.IntRange(0, 4096).Draw(t, "from")
			size := rapid.SampledFrom([]int{0, 960, 4032, 9000}).Draw(t, "size") + rapid.IntRange(0, 200).Draw(t, "more")
			moves = append(moves, Move{To: got[at : at+size], From: source[from : from+size]})
			at += copy(want[at:], source[from:from+size])
		}
		StreamAll(moves)
		require.True(t, bytes.Equal(got, want))
	})
}

func TestCopyEqualsTheBuiltInAtEverySizeAndAlignment(t *testing.T) {
	source := make([]byte, 2*copyStep+200)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	rapid.Check(t, func(t *rapid.T) {
		got, want := make([]byte, len(source)), make([]byte, len(source))
		to, from := rapid.IntRange(0, 70).Draw(t, "to"), rapid.IntRange(0, 70).Draw(t, "from")
		size := rapid.SampledFrom([]int{50, 32 << 10, copyStep, 2 * copyStep}).Draw(t, "size") + rapid.IntRange(-50, 50).Draw(t, "more")
		require.Equal(t, copy(want[to:], source[from:from+size]), Copy(got[to:], source[from:from+size]))
		require.True(t, bytes.Equal(got, want))
	})
}

func TestGatherJoinsPiecesOfAnySize(t *testing.T) {
	var pieces [][]byte
	for i, size := range []int{0, 3, 5000, 1<<20 + 77, 1} {
		pieces = append(pieces, bytes.Repeat([]byte{byte(i), 7, 9}, size)[:size])
	}
	pool := NewSharedPool()
	defer pool.Close()
	joined, err := pool.Gather(pieces)
	require.NoError(t, err)
	defer joined.Release()
	require.True(t, bytes.Equal(bytes.Join(pieces, nil), joined.Bytes()))
}
