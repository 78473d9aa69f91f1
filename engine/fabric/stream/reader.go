package stream

import (
	"encoding/binary"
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
	// partLeft is how much payload comes before the next mark.
	partLeft int
	mark     [markBytes]byte
}

// readParts reads size bytes of a payload into the pieces, or drops them if there are
// none. fabric.ErrWithdrawn says that a mark has ended the frame. If the gate closes,
// it drops the rest and returns fabric.ErrFenced.
func (r *reader) readParts(pieces [][]byte, size int, gate *memory.Gate) (fenced error) {
	to := fabric.NewCursor(pieces)
	for size > 0 {
		if r.partLeft == 0 {
			if err := r.readMark(); err != nil {
				return err
			}
		}
		n := min(size, r.partLeft)
		size, r.partLeft = size-n, r.partLeft-n
		var err error
		if to.Done() || fenced != nil {
			err = r.discard(n)
		} else {
			err = r.readFull(&to, n, gate)
		}
		if errors.Is(err, fabric.ErrFenced) {
			fenced = err
		} else if err != nil {
			return err
		}
	}
	return fenced
}

func (r *reader) readMark() error {
	if err := r.readRecord(r.mark[:]); err != nil {
		return err
	}
	r.partLeft = partBytes
	return checkMark(r.mark[:])
}

func checkMark(mark []byte) error {
	switch binary.LittleEndian.Uint32(mark) {
	case markWhole:
		return nil
	case markWithdrawn:
		return fabric.ErrWithdrawn
	default:
		return errChecksum
	}
}

// readFull reads size bytes. If the gate closes first, it drops the rest of
// them from the pipe and returns fabric.ErrFenced.
func (r *reader) readFull(to *fabric.Cursor, size int, gate *memory.Gate) error {
	for size > 0 {
		n, err := r.readSome(to, size, gate)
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
		n := to.Fill(r.buffered[:min(size, len(r.buffered))])
		r.buffered = r.buffered[n:]
		return n, nil
	}
	var listed int
	if r.vector, listed = to.AppendUpTo(r.vector[:0], MaxPieces, min(size, callBytes)); listed == size && len(r.vector) < MaxPieces {
		r.vector = append(r.vector, r.readAhead)
	}
	n, err := r.readPipe(gate)
	taken := to.Advance(min(n, size))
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
	to := fabric.NewCursor([][]byte{record})
	return r.readFull(&to, len(record), nil)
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
