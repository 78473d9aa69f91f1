package memory

import "slices"

// copyStep bounds one uninterruptible copy. A longer one would stall the
// collector, and with it every other call into the library.
const copyStep = 1 << 20

// Copy is the built-in copy for payloads of any size. dst and src must not
// overlap.
func Copy(dst, src []byte) int {
	n := min(len(dst), len(src))
	for done := 0; done < n; done += copyStep {
		end := min(done+copyStep, n)
		copyPiece(dst[done:end], src[done:end])
	}
	return n
}

// Clear is the built-in clear for payloads of any size.
func Clear(data []byte) {
	for piece := range slices.Chunk(data, copyStep) {
		clearPiece(piece)
	}
}

//go:noinline
func clearPiece(piece []byte) { clear(piece) }
