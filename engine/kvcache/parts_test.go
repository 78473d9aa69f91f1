package kvcache_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine"
	"podlink/engine/kvcache"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/fakedevice"
	"podlink/tests/testkit"
)

// strided is a cache of bytes whose tensors are views of one buffer, which is data[0].
type strided struct {
	cache
	// strides has the one between tensors first.
	origin  int
	strides []int64
}

// drawStrided lays tensors and their axes out in any order, each with any padding and direction.
func (p *pair) drawStrided(t *rapid.T, node *engine.Node, name string, tensors int, shape []int64) strided {
	sizes, size := append([]int64{int64(tensors)}, shape...), int64(1)
	s := strided{strides: make([]int64, len(sizes))}
	for _, axis := range rapid.Permutation(testkit.Range(0, int64(len(sizes)))).Draw(t, "order") {
		size += rapid.SampledFrom([]int64{0, 0, 0, 1, 5}).Draw(t, "padding")
		if s.strides[axis] = size; rapid.IntRange(0, 5).Draw(t, "direction") == 5 {
			s.strides[axis], s.origin = -size, s.origin+int(size*(sizes[axis]-1))
		}
		size *= sizes[axis]
	}
	layout := kvcache.Layout{Tensors: tensors, DType: tensor.Uint8, Shape: shape, Strides: s.strides[1:]}
	below, span := layout.Span()
	start := func(tensor int) int { return s.origin + tensor*int(s.strides[0]) - below }
	if device := map[*engine.Node]*fakedevice.Device{p.near: p.nearDevice, p.far: p.farDevice}[node]; device != nil {
		base, data := device.Alloc(t, int(size))
		addresses := make([]memory.DeviceAddress, tensors)
		for i := range addresses {
			addresses[i] = base + memory.DeviceAddress(start(i))
		}
		s.cache = cache{testkit.Must(kvcache.WrapDevice(layout, device, addresses, nil)), [][]byte{data}}
	} else {
		whole, spans := testkit.Must(memory.Alloc(int(size))), make([]memory.Buffer, tensors)
		t.Cleanup(whole.Release)
		for i := range spans {
			spans[i] = whole.Slice(start(i), span)
		}
		s.cache = cache{testkit.Must(kvcache.WrapStrided(layout, spans)), [][]byte{whole.Bytes()}}
	}
	t.Cleanup(s.Close)
	s.scramble(rapid.Uint64().Draw(t, "seed"))
	require.NoError(t, node.Caches().Add(name, s.Cache, kvcache.ReadWrite))
	return s
}

// drawSliced returns a block shape, and a slice of it that has the wanted shape.
func drawSliced(t *rapid.T, want []int64) (shape []int64, slice []kvcache.Slice) {
	for _, n := range want {
		first, step := rapid.Int64Range(0, 2).Draw(t, "first"), rapid.SampledFrom([]int64{1, 1, 1, 2, -1}).Draw(t, "step")
		last := first + (n-1)*max(step, -step)
		s := kvcache.Slice{Start: first, Stop: last + 1, Step: step}
		if step < 0 {
			if s.Start, s.Stop = last, first-1; first == 0 {
				s.Stop = math.MinInt64
			}
		}
		shape, slice = append(shape, last+1+rapid.Int64Range(0, 1).Draw(t, "rest")), append(slice, s)
	}
	return shape, slice
}

func (s strided) offset(tensor int, block int64, slice []kvcache.Slice, shape []int64, item int64) int {
	offset := int64(tensor)*s.strides[0] + block*s.strides[1]
	for axis, n := range slices.Backward(shape) {
		offset, item = offset+(slice[axis].Start+item%n*slice[axis].Step)*s.strides[2+axis], item/n
	}
	return s.origin + int(offset)
}

func TestAnyLayoutsAndSlicesArePairedByIndex(t *testing.T) {
	const blocks = 5
	onEveryPath(t, func(t *testing.T, p *pair) {
		rapid.Check(t, func(t *rapid.T) {
			tensors, shape := rapid.IntRange(1, 3).Draw(t, "tensors"), rapid.SliceOfN(rapid.Int64Range(1, 7), 0, 3).Draw(t, "shape")
			nearShape, nearSlice := drawSliced(t, shape)
			farShape, farSlice := drawSliced(t, shape)
			way := rapid.SampledFrom([]string{"pull", "push", "held"}).Draw(t, "way")
			near := p.drawStrided(t, p.near, "", tensors, append([]int64{blocks}, nearShape...))
			far := p.drawStrided(t, p.far, map[bool]string{true: "kv"}[way != "held"], tensors, append([]int64{blocks}, farShape...))
			count := rapid.IntRange(0, blocks).Draw(t, "count")
			nearBlocks := rapid.Permutation(firstBlocks(blocks)).Draw(t, "near blocks")[:count]
			farBlocks := rapid.Permutation(firstBlocks(blocks)).Draw(t, "far blocks")[:count]

			wantNear, wantFar, items := near.snapshot(), far.snapshot(), int64(1)
			for _, n := range shape {
				items *= n
			}
			for tensor := range tensors {
				for i := range int64(count) * items {
					here, there := near.offset(tensor, nearBlocks[i/items], nearSlice, shape, i), far.offset(tensor, farBlocks[i/items], farSlice, shape, i)
					if way == "push" {
						wantFar[0][there] = wantNear[0][here]
					} else {
						wantNear[0][here] = wantFar[0][there]
					}
				}
			}

			service, part := p.near.Caches(), kvcache.Part{Local: near.Cache, LocalBlocks: nearBlocks, LocalSlice: nearSlice, RemoteSlice: farSlice}
			if way == "held" {
				require.NoError(t, p.far.Caches().Hold("r", far.Cache, append([]int64{0}, farBlocks...), testkit.Timeout, nil))
				part.Select = append([]int64{}, testkit.Range(1, int64(count+1))...)
				require.NoError(t, outcome(service.PullHeldParts(p.peer, "r", []kvcache.Part{part}, kvcache.Options{})))
			} else {
				part.Remote, part.RemoteBlocks = p.remote(t, "kv"), farBlocks
				start := map[string]func([]kvcache.Part, kvcache.Options) (*kvcache.Transfer, error){"pull": service.PullParts, "push": service.PushParts}[way]
				require.NoError(t, outcome(start([]kvcache.Part{part}, kvcache.Options{})))
			}
			require.True(t, near.equals(wantNear) && far.equals(wantFar))
		})
	})
}

// manyParts has a pair of caches for each part, and more parts than move at a time.
func (p *pair) manyParts(t *testing.T, bytes int) (near, far []cache, parts []kvcache.Part) {
	for i := range 40 {
		name, layout := string(rune('A'+i)), bytesLayout(1, 1, bytes+i)
		near, far = append(near, p.addCache(t, p.near, "", layout, kvcache.ReadWrite)), append(far, p.addCache(t, p.far, name, layout, kvcache.ReadWrite))
		parts = append(parts, kvcache.Part{Local: near[i].Cache, Remote: p.remote(t, name), Ranges: []kvcache.Range{{Bytes: int64(bytes + i)}}})
	}
	return near, far, parts
}

func countAll(caches []cache, value byte) (n int) {
	for _, c := range caches {
		n += c.count(value)
	}
	return n
}

func TestPartsAreOneTransfer(t *testing.T) {
	onEveryPath(t, func(t *testing.T, p *pair) {
		near, far, parts := p.manyParts(t, 100)
		for i := range far {
			far[i].fill(1)
		}
		parts[39].Ranges[0].Source = 1
		testkit.RequireCode(t, status.OutOfRange, outcome(p.near.Caches().PullParts(parts, kvcache.Options{})), "part 39", "of the source")
		require.Zero(t, countAll(near, 1), "a byte moved before the last part was checked")

		parts[39].Ranges[0].Source = 0
		for kind, start := range map[kvcache.EventKind]func([]kvcache.Part, kvcache.Options) (*kvcache.Transfer, error){
			kvcache.Read: p.near.Caches().PullParts, kvcache.Written: p.near.Caches().PushParts,
		} {
			for i := range far {
				far[i].scramble(uint64(i))
				near[i].fill(2)
			}
			require.NoError(t, outcome(start(parts, kvcache.Options{Tag: "all"})))
			require.Equal(t, kvcache.Event{Kind: kind, Cache: "A", Tag: "all"}, nextEvent(t, p.far))
			require.True(t, slices.EqualFunc(near, far, func(a, b cache) bool { return a.equals(b.data) }))
		}
		require.Zero(t, p.far.Caches().Stats().UnreadEvents)

		far[7].Close()
		testkit.RequireCode(t, status.FailedPrecondition, outcome(p.near.Caches().PullParts(parts, kvcache.Options{})), `cache "H"`, "stale")
	})
}

func TestEndingATransferFencesEveryPart(t *testing.T) {
	onEveryPath(t, func(t *testing.T, p *pair) {
		near, far, parts := p.manyParts(t, 600<<10)
		for _, end := range []func(*kvcache.Transfer){(*kvcache.Transfer).Cancel, func(*kvcache.Transfer) { near[39].Close() }} {
			for i := range far {
				far[i].fill(1)
			}
			transfer := testkit.Must(p.near.Caches().PullParts(parts, kvcache.Options{}))
			near[0].awaitFirstByte(t, 1)
			end(transfer)
			require.True(t, transfer.IsDone())
			for i := range near {
				near[i].fill(poison)
			}
			// A later call on the link outlasts what was on the wire.
			other := p.addCache(t, p.near, "", far[0].Layout(), kvcache.ReadWrite)
			require.NoError(t, outcome(parts[0].Remote.Pull(other.everything())))
			require.Zero(t, countAll(near, 1))
		}
	})
}

func TestTwoPartsMayNotWriteToTheSameByte(t *testing.T) {
	p := newPair(t, "inproc", false)
	near, _, remote := p.caches(t, bytesLayout(2, 4, 8))
	blocks := func(block int64, slice kvcache.Slice, layers kvcache.Layers) kvcache.Part {
		list, both := []int64{block}, []kvcache.Slice{slice}
		return kvcache.Part{Local: near.Cache, Remote: remote, LocalBlocks: list, RemoteBlocks: list, LocalSlice: both, RemoteSlice: both, Layers: layers}
	}
	bytes := func(offset, size int64) kvcache.Part {
		return kvcache.Part{Local: near.Cache, Remote: remote, Ranges: []kvcache.Range{{Destination: offset, Bytes: size}}}
	}
	all, whole := kvcache.Layers{}, kvcache.WholeAxis
	for name, tt := range map[string]struct {
		parts   []kvcache.Part
		refusal string
	}{
		"other blocks":       {[]kvcache.Part{blocks(0, whole, all), blocks(1, whole, all)}, ""},
		"other layers":       {[]kvcache.Part{blocks(0, whole, kvcache.Layers{End: 1}), blocks(0, whole, kvcache.Layers{First: 1, End: 2})}, ""},
		"halves":             {[]kvcache.Part{blocks(0, kvcache.Slice{Stop: 4}, all), blocks(0, kvcache.Slice{Start: 4, Stop: 8}, all)}, ""},
		"odd and even":       {[]kvcache.Part{blocks(0, kvcache.Slice{Stop: 8, Step: 2}, all), blocks(0, kvcache.Slice{Start: 1, Stop: 8, Step: 2}, all)}, ""},
		"adjacent ranges":    {[]kvcache.Part{bytes(0, 4), bytes(4, 4)}, ""},
		"a shared layer":     {[]kvcache.Part{blocks(2, whole, all), blocks(2, whole, kvcache.Layers{First: 1, End: 2})}, "parts 0 and 1 both write to the same items of block 2"},
		"a slice in a slice": {[]kvcache.Part{blocks(0, kvcache.Slice{Start: 2, Stop: 3}, all), blocks(0, kvcache.Slice{Stop: 5}, all)}, "both write"},
		"steps that meet":    {[]kvcache.Part{blocks(0, kvcache.Slice{Stop: 8, Step: 2}, all), blocks(0, kvcache.Slice{Start: 1, Stop: 8, Step: 3}, all)}, "both write"},
		"a long range":       {[]kvcache.Part{bytes(0, 20), bytes(24, 2), bytes(19, 2)}, "parts 0 and 2 both write to byte 19"},
		"blocks and ranges":  {[]kvcache.Part{blocks(0, whole, all), bytes(20, 2)}, "use one of the two"},
	} {
		for _, err := range []error{outcome(p.near.Caches().PullParts(tt.parts, kvcache.Options{})), outcome(p.near.Caches().PushParts(tt.parts, kvcache.Options{}))} {
			if tt.refusal == "" {
				require.NoError(t, err, name)
			} else {
				testkit.RequireCode(t, status.InvalidArgument, err, tt.refusal)
			}
		}
	}
}
