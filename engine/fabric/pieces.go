package fabric

import (
	"sync"

	"podlink/engine/memory"
)

// Pieces is a list of pieces that is kept for reuse. Long lists would otherwise
// set the collector going, which stops every copy in the process.
type Pieces struct {
	List [][]byte
	// Buffer, if set, is a reference to the memory of the pieces, which Free drops.
	Buffer memory.Buffer
}

// maxSparePieces bounds the room that an idle list keeps.
const maxSparePieces = 4096

var sparePieces = sync.Pool{New: func() any { return new(Pieces) }}

// NewPieces returns an empty list.
func NewPieces() *Pieces { return sparePieces.Get().(*Pieces) }

// Free gives up a list that nothing reads any more. It may be left out for a list
// with no Buffer, and p may be nil.
func (p *Pieces) Free() {
	if p == nil {
		return
	}
	p.Buffer.Release()
	if cap(p.List) <= maxSparePieces {
		clear(p.List)
		*p = Pieces{List: p.List[:0]}
		sparePieces.Put(p)
	}
}
