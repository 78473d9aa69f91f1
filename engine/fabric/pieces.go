package fabric

import "sync"

// Pieces is a list of pieces that is kept for reuse. Long lists would otherwise
// set the collector going, which stops every copy in the process.
type Pieces struct{ List [][]byte }

// maxSparePieces bounds the room that an idle list keeps.
const maxSparePieces = 4096

var sparePieces = sync.Pool{New: func() any { return new(Pieces) }}

// NewPieces returns an empty list.
func NewPieces() *Pieces { return sparePieces.Get().(*Pieces) }

// Free gives up a list that nothing reads any more. It may be left out, and p may be nil.
func (p *Pieces) Free() {
	if p != nil && cap(p.List) <= maxSparePieces {
		clear(p.List)
		p.List = p.List[:0]
		sparePieces.Put(p)
	}
}
