//go:build !amd64

package memory

// copyPiece is a real call so that the scheduler can stop a long Copy.
//
//go:noinline
func copyPiece(dst, src []byte) { copy(dst, src) }
