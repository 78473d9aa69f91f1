package stream

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// scriptedPipe reads from fixed bytes, and keeps what is written.
type scriptedPipe struct {
	input   []byte
	written bytes.Buffer
}

func (p *scriptedPipe) Read(pieces [][]byte, _ *memory.Gate) (int, error) {
	if len(p.input) == 0 {
		return 0, io.EOF
	}
	to := fabric.NewCursor(pieces)
	n := to.Fill(p.input)
	p.input = p.input[n:]
	return n, nil
}

func (p *scriptedPipe) Write(pieces [][]byte, _ *memory.Gate, _ bool) (int, error) {
	return p.written.Write(bytes.Join(pieces, nil))
}

func (p *scriptedPipe) Close() error { return nil }

func connOver(pipe Pipe, checksums bool) fabric.Conn {
	config := Config{Checksums: checksums}.withDefaults()
	return NewConn(config.agree(config.greeting(), 0), []Pipe{pipe}, nil)
}

func readAll(in fabric.Incoming) error {
	buffers, _ := in.Read(fabric.Scatter{Pieces: [][]byte{make([]byte, min(in.ScatterLen(), 4096))}})
	memory.ReleaseAll(buffers)
	return nil
}

func FuzzFrames(f *testing.F) {
	for _, checksums := range []bool{false, true} {
		var seed scriptedPipe
		sender := connOver(&seed, checksums)
		sender.Send(fabric.Message{Confirm: true})
		sender.Send(fabric.Message{
			Header: []byte("header"), Buffers: []memory.Buffer{memory.Wrap([]byte("buffer"), nil), {}},
			Scatter: fabric.Scatter{Pieces: [][]byte{[]byte("scatter")}},
		})
		sender.(*conn).sendControl(sender.(*conn).lanes[0], kindHeartbeat, make([]byte, 8), nil)
		require.NoError(f, sender.Close())
		require.ErrorIs(f, connOver(&scriptedPipe{input: seed.written.Bytes()}, checksums).Serve(readAll), fabric.ErrPeerClosed)
		f.Add(seed.written.Bytes(), checksums)
	}
	f.Fuzz(func(t *testing.T, input []byte, checksums bool) {
		err := connOver(&scriptedPipe{input: input}, checksums).Serve(readAll)
		require.Equal(t, status.Unavailable, status.CodeOf(err))
		require.NotContains(t, err.Error(), "bug in podlink")
	})
}

func FuzzHandshake(f *testing.F) {
	config := Config{Secret: "secret"}.withDefaults()
	var seed scriptedPipe
	require.NoError(f, writeRecord(&seed, nil, config.greeting().encode()))
	require.NoError(f, writeRecord(&seed, nil, make([]byte, 32)))
	f.Add(seed.written.Bytes())
	f.Add([]byte("\x16\x03\x01"))
	f.Fuzz(func(t *testing.T, input []byte) {
		_, _, err := config.answer(&scriptedPipe{input: input}, func(place) error { return nil })
		require.Error(t, err, "bytes made without the secret passed")
		_, err = config.greet(&scriptedPipe{input: input}, fabric.Route{}, place{})
		require.Error(t, err, "bytes made without the secret passed")
	})
}

func TestOversizeFramesAreRefusedFromTheirHeadAlone(t *testing.T) {
	head := func(p prefix, table ...tableEntry) []byte {
		var w wire.Writer
		p.kind = kindMessage
		p.write(&w, false)
		for _, entry := range table {
			entry.write(&w)
		}
		w.U32(0)
		return w
	}
	half := tableEntry{size: fabric.MaxPayloadBytes/2 + 1}
	for why, input := range map[string][]byte{
		"description has 16777217 bytes":            head(prefix{headerBytes: fabric.MaxHeaderBytes + 1}),
		"has 65537 buffers":                         head(prefix{buffers: fabric.MaxBuffers + 1}),
		"has 18446744073709551615 bytes":            head(prefix{scatterBytes: 1<<64 - 1}),
		"has 68719476738 bytes":                     head(prefix{buffers: 2}, half, half),
		"a buffer has 9223372036854775808 bytes":    head(prefix{buffers: 2}, tableEntry{size: 1 << 63}, tableEntry{size: 1 << 63}),
		"is lent on a fabric that shares no memory": head(prefix{buffers: 1}, tableEntry{size: 1, loan: Loan{ID: 1}}),
	} {
		assert.ErrorContains(t, connOver(&scriptedPipe{input: input}, false).Serve(readAll), why)
	}
}
