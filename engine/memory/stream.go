package memory

// Move is one copy of a list. Its slices are equally long and do not overlap.
type Move struct{ To, From []byte }

// CopyAll makes each move, through the CPU's caches.
func CopyAll(moves []Move) {
	for _, m := range moves {
		Copy(m.To, m.From)
	}
}

// StreamAll is CopyAll for a part of more bytes than the CPU's caches hold.
// Where the CPU can, it writes past them and reads ahead into the next move.
// It cannot be interrupted within a move, so keep each to about a megabyte.
func StreamAll(moves []Move) { streamAll(moves) }
