package tensor

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"

	"podlink/engine/memory"
)

func vector(dtype DType, data string) Tensor {
	return Tensor{DType: dtype, Shape: []int64{int64(len(data) / dtype.ItemBytes())}, Data: memory.Wrap([]byte(data), nil)}
}

func words(values ...int64) string {
	data, _ := binary.Append(nil, binary.LittleEndian, values)
	return string(data)
}

func counts(values ...int64) Tensor { return vector(Int64, words(values...)) }

func inColumns(column string) string { return "[" + columnsNode + "," + column + "]" }

func shown(tensors []Tensor) (texts []string) {
	for _, t := range tensors {
		texts = append(texts, fmt.Sprintf("%v%v %s", t.DType, t.Shape, t.Data.Bytes()))
	}
	return texts
}

func number(n int64) string { return "int64[] " + words(n) }

var expansions = []struct {
	name      string
	batch     Batch
	structure string
	tensors   []string
}{
	{
		"ragged rows of narrow integers become int64, among other leaves",
		Batch{
			[]Tensor{vector(Uint8, "ab"), counts(3), counts(1, 0, 1), vector(DType{Int, 32}, "\xff\xff\xff\xff\x07\x00\x00\x00"), vector(Uint8, "z")},
			`["dict",["\ud800",1,"c"],"array",` + inColumns(`["list",["tuple","number"]]`) + `,["namedtuple","P",["x","y"],null,["array","|S1"]]]`,
		},
		`["dict",["\ud800",1,"c"],"array",["list",["tuple","number"],["tuple"],["tuple","number"]],["namedtuple","P",["x","y"],null,["array","|S1"]]]`,
		[]string{"uint8[2] ab", number(-1), number(7), "uint8[1] z"},
	},
	{
		"records take one value from each column",
		Batch{
			[]Tensor{counts(2), vector(DType{Uint, 16}, "\xff\xff\x01\x00"), vector(Uint8, "a\x00éé")},
			inColumns(`["list",["records",["dict",["n","s"]],"number","str"]]`),
		},
		`["list",["dict",["n","s"],"number","str"],["dict",["n","s"],"number","str"]]`,
		[]string{number(65535), "uint8[2] a\x00", number(1), "uint8[0] "},
	},
	{
		"mixed values keep their order, and scalars their type",
		Batch{
			[]Tensor{counts(4), vector(Uint8, "\x00\x01\x02\x00"), counts(1, 2), vector(Uint8, "xyz"), vector(Uint8, "\x00"), vector(Uint8, "s")},
			inColumns(`["dict",["a","b",3,4],["mixed","bytes",null,"scalar"]]`),
		},
		`["dict",["a","b",3,4],"bytes",null,"scalar","bytes"]`,
		[]string{"uint8[1] x", "uint8[] s", "uint8[2] yz"},
	},
}

func TestExpandColumns(t *testing.T) {
	for _, tt := range expansions {
		t.Run(tt.name, func(t *testing.T) {
			got, err := tt.batch.ExpandColumns()
			if err != nil || got.Structure != tt.structure || !slices.Equal(shown(got.Tensors), tt.tensors) {
				t.Errorf("got %s %q, %v; want %s %q", got.Structure, shown(got.Tensors), err, tt.structure, tt.tensors)
			}
			got.Release()
		})
	}
}

func TestExpandColumnsUpToTheLimitOfABatch(t *testing.T) {
	for n, want := range map[int]int{MaxBatchTensors: MaxBatchTensors, MaxBatchTensors + 1: 2} {
		b := Batch{[]Tensor{counts(int64(n)), vector(DType{Bool, 8}, strings.Repeat("\x01", n))}, inColumns(`["list","number"]`)}
		got, err := b.ExpandColumns()
		if err != nil || len(got.Tensors) != want || got.HasColumns() != (want == 2) {
			t.Errorf("%d values gave %d tensors and %v, want %d", n, len(got.Tensors), err, want)
		}
		got.Release()
	}
}

func FuzzExpandColumns(f *testing.F) {
	for _, tt := range expansions {
		var data []string
		for _, t := range tt.batch.Tensors {
			data = append(data, string(t.Data.Bytes()))
		}
		f.Add(tt.batch.Structure, strings.Join(data, "|"))
	}
	f.Add(inColumns(`["list",null]`), words(1<<35)+"|")
	f.Add(inColumns(`["list","str"]`), words(-1)+"|")
	f.Fuzz(func(t *testing.T, structure, data string) {
		b, held := Batch{Structure: structure}, 0
		for part := range strings.SplitSeq(data, "|") {
			held++
			b.Tensors = append(b.Tensors, Tensor{Uint8, []int64{int64(len(part))}, memory.Wrap([]byte(part), func() { held-- })})
		}
		got, err := b.ExpandColumns()
		if err != nil {
			t.Fatal(err)
		}
		for _, tensor := range got.Tensors {
			if _, err := New(tensor.DType, tensor.Shape, tensor.Data); err != nil {
				t.Error(err)
			}
		}
		got.Release()
		if b.Release(); held != 0 {
			t.Errorf("%d buffers are still held", held)
		}
	})
}
