package wire_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/engine/wire"
)

func TestRecordsAreLittleEndianAndReadBack(t *testing.T) {
	failure := &status.Error{Code: status.NotFound, Message: "gone", Type: "KeyError"}
	var w wire.Writer
	w.U16(0x0102)
	w.Text("ab")
	require.Equal(t, []byte{2, 1, 2, 0, 0, 0, 'a', 'b'}, []byte(w))
	w.I64(-5)
	w.Bool(true)
	w.Status(nil)
	w.Status(failure)

	read := func(r *wire.Reader) []any { return []any{r.U16(), r.Text(), r.I64(), r.Bool(), r.Status(), r.Status()} }
	r := wire.NewReader(w)
	assert.Equal(t, []any{uint16(0x0102), "ab", int64(-5), true, nil, failure}, read(r))
	require.NoError(t, r.Finish())

	for size := range w {
		short := wire.NewReader(w[:size])
		read(short)
		assert.Equal(t, status.InvalidArgument, status.CodeOf(short.Finish()), "cut at %d", size)
	}
	long := wire.NewReader(append(w, 0))
	read(long)
	assert.ErrorContains(t, long.Finish(), "left over")
}

func TestCountRefusesAListThatCannotFit(t *testing.T) {
	r := wire.NewReader([]byte{0xff, 0xff, 0xff, 0xff, 1, 2, 3})
	assert.Zero(t, r.Count(1))
	assert.ErrorContains(t, r.Err(), "4294967295 items")
}
