package wire_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/engine/wire"
)

// FuzzReader reads any fields from any record. What it accepts must be there.
func FuzzReader(f *testing.F) {
	var seed wire.Writer
	seed.U64(7)
	seed.Text("text")
	seed.Status(status.Errorf(status.NotFound, "gone"))
	f.Add([]byte(seed), []byte{0, 1, 2})
	f.Add([]byte{0xff, 0xff, 0xff, 0xff}, []byte{3, 1})
	f.Fuzz(func(t *testing.T, record, fields []byte) {
		r := wire.NewReader(record)
		for _, field := range fields {
			before, claimed := r.Len(), 0
			switch field % 4 {
			case 0:
				claimed, _ = 8, r.U64()
			case 1:
				claimed = 4 + len(r.Bytes())
			case 2:
				claimed, _ = 4, r.Status()
			case 3:
				claimed = 4 + 8*r.Count(8)
			}
			if r.Err() != nil {
				require.Equal(t, status.InvalidArgument, status.CodeOf(r.Finish()))
				return
			}
			require.LessOrEqual(t, claimed, before)
		}
	})
}
