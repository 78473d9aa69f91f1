package tensor_test

import (
	"encoding/binary"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/engine/tensor"
)

func laidOut(text string, ends ...uint64) (data []byte) {
	for _, end := range ends {
		data = binary.NativeEndian.AppendUint64(data, end)
	}
	return append(data, text...)
}

func TestStringsAreATableOfEndsAndTheirBytes(t *testing.T) {
	made, err := tensor.FromStrings([]int64{2, 2}, []string{"ab", "", "\x00\xff", "c"})
	require.NoError(t, err)
	defer made.Release()
	require.Equal(t, laidOut("ab\x00\xffc", 2, 2, 4, 5), made.Data.Bytes())
	items, err := made.Strings()
	require.NoError(t, err)
	require.Equal(t, [][]byte{[]byte("ab"), {}, {0, 255}, []byte("c")}, items)
	require.Equal(t, "string", made.DType.String())

	_, err = tensor.FromStrings([]int64{3}, []string{"a"})
	require.ErrorContains(t, err, "needs 3 items, but has 1")
	_, err = tensor.Alloc(tensor.String, []int64{1})
	require.ErrorContains(t, err, "items of one size")
	_, err = tensor.Tensor{DType: tensor.Int64}.Strings()
	require.ErrorContains(t, err, "int64, not string")
}

func TestATableIsChecked(t *testing.T) {
	tests := []struct {
		name  string
		shape []int64
		data  []byte
		want  string
	}{
		{"no items need no bytes", []int64{0, 3}, nil, ""},
		{"a scalar has one item", nil, laidOut("abc", 3), ""},
		{"a short table is refused", []int64{2}, laidOut("", 0), "needs 16 bytes for its table"},
		{"ends may not go back", []int64{3}, laidOut("ab", 2, 1, 2), "item 1 of a string tensor ends at 1"},
		{"an end may not pass the data", []int64{1}, laidOut("ab", 3), "must end from 0 to 2"},
		{"an end may not wrap", []int64{1}, laidOut("ab", math.MaxUint64), "must end from 0 to 2"},
		{"no bytes may be left over", []int64{1}, laidOut("ab", 1), "have 1 bytes, but 2 follow"},
		{"a huge shape is refused", []int64{1 << 61}, nil, "exceeds the limit"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			if err := tensor.Check(tensor.String, tt.shape, tt.data); tt.want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tt.want)
			}
		})
	}
}

func FuzzStrings(f *testing.F) {
	f.Add(laidOut("abc", 1, 3), uint8(2))
	f.Add(laidOut("abc", 3, 1), uint8(2))
	f.Fuzz(func(t *testing.T, data []byte, count uint8) {
		var items [][]byte
		shape := []int64{int64(count)}
		if err := tensor.EachString(tensor.String, shape, data, func(item []byte) { items = append(items, item) }); err != nil {
			require.Equal(t, status.InvalidArgument, status.CodeOf(err))
			return
		}
		again, err := tensor.FromStrings(shape, items)
		require.NoError(t, err)
		defer again.Release()
		require.Equal(t, string(data), string(again.Data.Bytes()))
	})
}
