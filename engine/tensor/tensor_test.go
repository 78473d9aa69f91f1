package tensor_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/tensor"
	"podlink/engine/wire"
)

func TestByteSize(t *testing.T) {
	tests := []struct {
		name    string
		dtype   tensor.DType
		shape   []int64
		want    int
		refusal string
	}{
		{"a scalar has one item", tensor.Int64, nil, 8, ""},
		{"axes multiply", tensor.Float32, []int64{2, 3}, 24, ""},
		{"an empty axis empties it", tensor.Float32, []int64{5, 0, 3}, 0, ""},
		{"a negative axis is refused", tensor.Uint8, []int64{0, -1}, 0, "negative"},
		{"a product that wraps is refused", tensor.Uint8, []int64{1 << 32, 1 << 32}, 0, "exceeds"},
		{"an empty axis hides no overflow", tensor.Int64, []int64{0, math.MaxInt64}, 0, "exceeds"},
		{"too many axes are refused", tensor.Uint8, make([]int64, tensor.MaxRank+1), 0, "65 axes"},
		{"part of a byte is refused", tensor.DType{Kind: tensor.Int, Bits: 4}, nil, 0, "not a supported"},
		{"an unknown kind is refused", tensor.DType{Kind: 99, Bits: 8}, nil, 0, "not a supported"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			size, err := tensor.ByteSize(tt.dtype, tt.shape)
			if tt.refusal != "" {
				assert.ErrorContains(t, err, tt.refusal)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, tt.want, size)
		})
	}
}

func TestNewNamesBothSizes(t *testing.T) {
	_, err := tensor.New(tensor.Float32, []int64{3}, memory.Wrap(make([]byte, 8), nil))
	assert.ErrorContains(t, err, "float32 tensor of shape [3] needs 12 bytes, but has 8")
}

func FuzzSpec(f *testing.F) {
	var seed wire.Writer
	tensor.WriteSpec(&seed, tensor.Float32, []int64{2, 3})
	f.Add([]byte(seed))
	f.Add([]byte{0, 8, 255})
	f.Fuzz(func(t *testing.T, record []byte) {
		r := wire.NewReader(record)
		dtype, shape, size := tensor.ReadSpec(r)
		if r.Finish() != nil {
			return
		}
		require.GreaterOrEqual(t, size, 0)
		var again wire.Writer
		tensor.WriteSpec(&again, dtype, shape)
		require.Equal(t, record, []byte(again))
	})
}
