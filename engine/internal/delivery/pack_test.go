package delivery

import (
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/engine/wire"
)

func TestPackedBatchesComeOutAsTheyWentIn(t *testing.T) {
	pool := memory.NewSharedPool()
	defer pool.Close()
	shapes := [][]int64{{}, {0}, {3, 0}, {5}, {2, 8}, {memory.ShareThreshold/4 - 1}, {memory.ShareThreshold / 4}}
	rapid.Check(t, func(t *rapid.T) {
		elements := make([]taskrunner.Element, rapid.IntRange(0, 12).Draw(t, "batches"))
		for i := range elements {
			elements[i].Structure = rapid.SampledFrom([]string{"", "tree"}).Draw(t, "structure")
			for j, shape := range rapid.SliceOfN(rapid.SampledFrom(shapes), 0, 3).Draw(t, "shapes") {
				item, err := tensor.Alloc(tensor.Float32, shape)
				require.NoError(t, err)
				for k := range item.Data.Bytes() {
					item.Data.Bytes()[k] = byte(3*i + j + k)
				}
				elements[i].Tensors = append(elements[i].Tensors, item)
			}
			if size := rapid.SampledFrom([]int{-1, 0, 1, memory.ShareThreshold}).Draw(t, "text"); size >= 0 {
				text, err := tensor.FromStrings(nil, []string{strings.Repeat(string(rune('a'+i)), size)})
				require.NoError(t, err)
				elements[i].Tensors = append(elements[i].Tensors, text)
			}
			defer elements[i].Release()
		}
		var w wire.Writer
		buffers, err := Pack(&w, elements, pool)
		require.NoError(t, err)
		defer memory.ReleaseAll(buffers)
		batches, err := Unpack(wire.NewReader(w), buffers)
		require.NoError(t, err)
		require.Len(t, batches, len(elements))
		for i, b := range batches {
			require.True(t, tensor.SameLayout(&b, &elements[i].Batch))
			for j, item := range b.Tensors {
				require.Equal(t, string(elements[i].Tensors[j].Data.Bytes()), string(item.Data.Bytes()))
				require.Zero(t, uintptr(unsafe.Pointer(unsafe.SliceData(item.Data.Bytes())))%memory.Alignment)
			}
		}
	})
}

func FuzzUnpack(f *testing.F) {
	var w wire.Writer
	batch := tensor.Batch{Structure: "tree", Tensors: []tensor.Tensor{{DType: tensor.Int64, Shape: []int64{2, 3}}, {DType: tensor.Uint8, Shape: []int64{1 << 16}}}}
	writeRuns(&w, []taskrunner.Element{{Batch: batch}, {}, {}})
	f.Add([]byte(w), uint16(64))
	w = nil
	text := tensor.Tensor{DType: tensor.String, Shape: []int64{1}, Data: memory.Wrap(make([]byte, 9), nil)}
	writeRuns(&w, []taskrunner.Element{{Batch: tensor.Batch{Tensors: []tensor.Tensor{text}}}})
	f.Add([]byte(w), uint16(64)) // its table of zeros leaves a byte over
	f.Add([]byte(w[:20]), uint16(0))
	room := memory.Wrap(make([]byte, 1<<16), nil)
	f.Fuzz(func(t *testing.T, record []byte, smallBytes uint16) {
		batches, err := Unpack(wire.NewReader(record), []memory.Buffer{room.Slice(0, int(smallBytes)), room})
		if err != nil {
			require.Equal(t, status.InvalidArgument, status.CodeOf(err))
			return
		}
		require.LessOrEqual(t, len(batches), MaxBatches)
		for _, b := range batches {
			for _, item := range b.Tensors {
				_, err := tensor.New(item.DType, item.Shape, item.Data)
				require.NoError(t, err)
			}
		}
	})
}
