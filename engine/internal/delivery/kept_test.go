package delivery

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/engine/wire"
)

func TestKeptLabelsKeepABoundedNumberOfPacks(t *testing.T) {
	const imageBytes, perDelivery, deliveries = 30 << 10, 8, 200
	pool := memory.NewSharedPool()
	defer pool.Close()
	full := func(size int, value byte) tensor.Tensor {
		return tensor.Tensor{DType: tensor.Uint8, Shape: []int64{int64(size)}, Data: memory.Wrap(bytes.Repeat([]byte{value}, size), nil)}
	}
	before := keptPackBytes.Load()
	var labels tensor.Batch
	for range deliveries {
		first, elements := len(labels.Tensors), make([]taskrunner.Element, perDelivery)
		for i := range elements {
			elements[i].Tensors = []tensor.Tensor{full(imageBytes, byte(i)), full(10, byte(first+i))}
		}
		var w wire.Writer
		buffers, err := Pack(&w, elements, pool)
		require.NoError(t, err)
		batches, err := Unpack(wire.NewReader(w), buffers)
		require.NoError(t, err)
		for i, b := range batches {
			require.Equal(t, elements[i].Tensors[0].Data.Bytes(), b.Tensors[0].Data.Bytes())
			labels.Tensors = append(labels.Tensors, b.Tensors[1].Retain())
		}
		memory.ReleaseAll(buffers)
	}
	assert.Less(t, keptPackBytes.Load()-before, int64(maxKeptPackBytes+MaxWeight))
	for i, label := range labels.Tensors {
		require.Equal(t, full(10, byte(i)).Data.Bytes(), label.Data.Bytes())
	}
	labels.Release()
	assert.LessOrEqual(t, keptPackBytes.Load(), before)
}
