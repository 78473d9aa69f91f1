package stream

import (
	"errors"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/memory"
)

// readAheadBytes lets one system call fetch many small frames. Payload beyond it
// goes straight to its destination.
const readAheadBytes = 32 << 10

// reader is the receiving side of a lane. One goroutine uses it.
type reader struct {
	// The heartbeat watches these.
	receivedBytes atomic.Uint64
	promisedBytes atomic.Uint64 // what the peer says it has sent
	waiting       atomic.Bool

	pipe      Pipe
	readAhead []byte
	buffered  []byte // the unread part of readAhead
	vector    [][]byte
}

// readFull fills the pieces. If the gate closes first, it drops the rest of
// their length from the pipe and returns fabric.ErrFenced.
func (r *reader) readFull(pieces [][]byte, size int, gate *memory.Gate) error {
	to := fabric.NewCursor(pieces)
	for size > 0 {
		n, err := r.readSome(&to, size, gate)
		if errors.Is(err, fabric.ErrFenced) {
			if err := r.discard(size); err != nil {
				return err
			}
		}
		if err != nil {
			return err
		}
		size -= n
	}
	return nil
}

func (r *reader) readSome(to *fabric.Cursor, size int, gate *memory.Gate) (int, error) {
	if len(r.buffered) > 0 {
		if !gate.Enter() {
			return 0, fabric.ErrFenced
		}
		defer gate.Leave()
		n := to.Fill(r.buffered)
		r.buffered = r.buffered[n:]
		return n, nil
	}
	var listed int
	if r.vector, listed = to.AppendSome(r.vector[:0], MaxPieces, callBytes); listed == size && len(r.vector) < MaxPieces {
		r.vector = append(r.vector, r.readAhead)
	}
	n, err := r.readPipe(gate)
	taken := to.Advance(n)
	r.buffered = r.readAhead[:n-taken]
	return taken, err
}

func (r *reader) readPipe(gate *memory.Gate) (int, error) {
	r.waiting.Store(true)
	n, err := r.pipe.Read(r.vector, gate)
	r.waiting.Store(false)
	r.receivedBytes.Add(uint64(n))
	clear(r.vector)
	return n, err
}

func (r *reader) readRecord(record []byte) error {
	if len(r.buffered) >= len(record) {
		r.buffered = r.buffered[copy(record, r.buffered):]
		return nil
	}
	return r.readFull([][]byte{record}, len(record), nil)
}

// await returns once some bytes are buffered.
func (r *reader) await() error {
	if len(r.buffered) > 0 {
		return nil
	}
	r.vector = append(r.vector[:0], r.readAhead)
	n, err := r.readPipe(nil)
	r.buffered = r.readAhead[:n]
	return err
}

func (r *reader) discard(size int) error {
	for size > 0 {
		if err := r.await(); err != nil {
			return err
		}
		n := min(size, len(r.buffered))
		r.buffered, size = r.buffered[n:], size-n
	}
	return nil
}
