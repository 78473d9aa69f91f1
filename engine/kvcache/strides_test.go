package kvcache

import (
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

// blockOfEachByte lists the bytes of a tensor's span that belong to an item.
func blockOfEachByte(l Layout) (blocks map[int]int, repeats bool) {
	blocks = map[int]int{}
	origin, _ := l.Span()
	for item := range l.TensorBytes() / l.DType.ItemBytes() {
		offset, rest, index := origin, item, 0
		for axis, n := range slices.Backward(l.Shape) {
			index, rest = rest%int(n), rest/int(n)
			offset += index * int(l.Strides[axis])
		}
		for b := range l.DType.ItemBytes() {
			_, seen := blocks[offset+b]
			blocks[offset+b], repeats = index, repeats || seen
		}
	}
	return blocks, repeats
}

func drawAnyStrides(t *rapid.T) Layout {
	l := Layout{Tensors: 1, DType: rapid.SampledFrom([]tensor.DType{tensor.Uint8, {Kind: tensor.Uint8.Kind, Bits: 16}}).Draw(t, "dtype")}
	l.Shape = rapid.SliceOfN(rapid.Int64Range(1, 3), 1, 3).Draw(t, "shape")
	l.Strides = rapid.SliceOfN(rapid.Int64Range(-40, 40), len(l.Shape), len(l.Shape)).Draw(t, "strides")
	return l
}

func TestAFootprintHasExactlyTheItemsBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l := drawAnyStrides(t)
		blocks, repeats := blockOfEachByte(l)
		if err := l.check(); err != nil || repeats {
			require.Equal(t, status.InvalidArgument, status.CodeOf(err))
			return
		}
		f, span := l.footprint(), l.spanBytes()
		require.Equal(t, []int{0, span - 1}, []int{slices.Min(slices.Collect(maps.Keys(blocks))), slices.Max(slices.Collect(maps.Keys(blocks)))})
		for offset := range span {
			want, inside := blocks[offset]
			block, left := f.locate(offset)
			require.Equal(t, inside, left > 0, "byte %d", offset)
			for i := range left {
				next, inside := blocks[offset+i]
				require.True(t, inside && next == want && block == want, "byte %d+%d", offset, i)
			}
		}
	})
}

func TestTensorsMayInterleaveButNotShareAByte(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l := drawAnyStrides(t)
		if l.check() != nil {
			return
		}
		addresses := rapid.SliceOfN(rapid.UintptrRange(0, 60), 1, 4).Draw(t, "addresses")
		own, _ := blockOfEachByte(l)
		used := map[int]bool{}
		for _, address := range addresses {
			for offset := range own {
				used[int(address)+offset] = true
			}
		}
		require.Equal(t, len(used) == len(own)*len(addresses), checkApart(addresses, l) == nil)
	})
}

func TestStridesAreChecked(t *testing.T) {
	for _, tt := range []struct {
		strides []int64
		code    status.Code
		text    string
	}{
		{[]int64{16}, status.InvalidArgument, "has 2 axes, but there are 1 strides"},
		{[]int64{0, 1}, status.InvalidArgument, "broadcast"},
		{[]int64{15, 1}, status.InvalidArgument, "one axis runs into another"},
		{[]int64{math.MinInt64, 1}, status.ResourceExhausted, "spans more than the limit"},
		{[]int64{1 << 62, 1}, status.ResourceExhausted, "spans more than the limit"},
	} {
		testkit.RequireCode(t, tt.code, testkit.ErrOf(small.WithStrides(tt.strides)), tt.text)
	}
	require.Nil(t, testkit.Must(small.WithStrides([]int64{16, 1})).Strides, "an older peer can read a dense cache")
}

func TestAGrantCoversNeitherPaddingNorOtherBlocks(t *testing.T) {
	// Two heads, each with three blocks of four bytes and two of padding.
	l := testkit.Must(Layout{Tensors: 1, DType: tensor.Uint8, Shape: []int64{3, 2, 4}}.WithStrides([]int64{6, 18, 1}))
	blocks, _ := blockOfEachByte(l)
	for _, name := range []string{"", "kv"} {
		g := &grant{entry: &entry{name: name, cache: &Cache{layout: l}, footprint: l.footprint()}, part: side{blocks: []int32{2, 0}}}
		for offset := range l.spanBytes() {
			want := true
			for end := offset + 1; end <= l.spanBytes(); end++ {
				block, inside := blocks[end-1]
				want = want && inside && (name != "" || block != 1)
				require.Equal(t, want, g.Covers(0, offset, end-offset), "bytes %d to %d of %q", offset, end, name)
			}
		}
	}
}

func TestASliceFollowsNumPy(t *testing.T) {
	const far = math.MaxInt64
	for slice, want := range map[Slice][]int{
		WholeAxis:                           {0, 1, 2, 3, 4},
		{Start: 1, Stop: -1}:                {1, 2, 3},
		{Start: -far, Stop: far, Step: 2}:   {0, 2, 4},
		{Start: far, Stop: -far, Step: -3}:  {4, 1},
		{Start: 3, Stop: 0, Step: -far - 1}: {3},
		{Start: 2, Stop: 9, Step: far}:      {2},
		{Start: -5, Kind: SliceIndex}:       {0},
		{Start: 5, Kind: SliceIndex}:        nil,
		{Start: 5, Stop: 9}:                 nil,
		{Start: 1, Stop: 3, Step: -1}:       nil,
	} {
		var got []int
		for p, found := slice.pick(5); found && len(got) < p.count; {
			got = append(got, p.first+len(got)*p.step)
		}
		require.Equal(t, want, got, "%+v", slice)
	}
}
