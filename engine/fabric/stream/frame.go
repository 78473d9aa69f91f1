package stream

import (
	"encoding/binary"
	"hash/crc32"
	"sync"

	"podlink/engine/fabric"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// A frame is a prefix, the header, a table of buffers, a checksum of those two,
// the buffers that are not lent, the scatter, and a trailer if any payload
// bytes came before it. Checksums are 0 when they are off.
//
// Where both sides know of parts, a mark stands between every two parts of the
// payload, and says whether the frame goes on.
const (
	prefixBytes     = 24
	tableEntryBytes = 32
	checksumBytes   = 4
	trailerBytes    = 8
	markBytes       = 4
	partBytes       = 2 << 20
)

type frameKind uint8

const (
	kindMessage frameKind = iota + 1
	kindConfirmation
	kindHeartbeat
	kindFarewell
)

// The two marks differ in every bit.
const (
	markWhole     = 0x5a5a5a5a
	markWithdrawn = 0xa5a5a5a5
)

var errChecksum = status.Errorf(status.DataLoss, "a checksum shows that bytes were changed on the way")

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

// checksum extends sum, in steps short enough not to hold the scheduler up.
func checksum(sum uint32, pieces ...[]byte) uint32 {
	for _, piece := range pieces {
		for len(piece) > 0 {
			step := min(len(piece), 1<<20)
			sum, piece = crc32.Update(sum, castagnoli(), piece[:step]), piece[step:]
		}
	}
	return sum
}

func checksumIf(on bool, data []byte) uint32 {
	if !on {
		return 0
	}
	return checksum(0, data)
}

type prefix struct {
	kind         frameKind
	confirm      bool
	headerBytes  int
	buffers      int
	scatterBytes uint64
}

func (p prefix) write(w *wire.Writer, checksums bool) {
	w.U8(uint8(p.kind))
	w.Bool(p.confirm)
	w.U16(0)
	w.Count(p.headerBytes)
	w.Count(p.buffers)
	w.U64(p.scatterBytes)
	w.U32(checksumIf(checksums, *w))
}

func parsePrefix(record []byte, checksums bool) (prefix, error) {
	if err := verify(record, checksums); err != nil {
		return prefix{}, err
	}
	r := wire.NewReader(record)
	p := prefix{kind: frameKind(r.U8()), confirm: r.Bool()}
	r.U16()
	p.headerBytes, p.buffers, p.scatterBytes = int(r.U32()), int(r.U32()), r.U64()
	if p.kind < kindMessage || p.kind > kindFarewell {
		return prefix{}, status.Errorf(status.InvalidArgument, "malformed message: unknown frame kind %d", p.kind)
	}
	return p, fabric.CheckLimits(p.headerBytes, p.buffers, p.scatterBytes)
}

// verify checks a record that ends in its own checksum.
func verify(record []byte, checksums bool) error {
	end := len(record) - checksumBytes
	if binary.LittleEndian.Uint32(record[end:]) != checksumIf(checksums, record[:end]) {
		return errChecksum
	}
	return nil
}

// Loan names a buffer that travels by reference. An ID of 0 means that it does not.
type Loan struct {
	ID, Segment, Offset uint64
}

type tableEntry struct {
	size uint64
	loan Loan
}

func (e tableEntry) write(w *wire.Writer) {
	w.U64(e.size)
	w.U64(e.loan.ID)
	w.U64(e.loan.Segment)
	w.U64(e.loan.Offset)
}

func readTableEntry(r *wire.Reader) tableEntry {
	return tableEntry{size: r.U64(), loan: Loan{ID: r.U64(), Segment: r.U64(), Offset: r.U64()}}
}
