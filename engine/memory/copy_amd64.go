package memory

import "golang.org/x/sys/cpu"

// minStringBytes repays the start-up of the CPU's string instructions.
const minStringBytes = 32 << 10

// copyPiece is a real call so that the scheduler can stop a long Copy.
//
// The runtime uses those instructions only on Intel's CPUs. AMD's gain as much from them
// when the bytes come from memory, because they do not read the lines that they overwrite.
//
//go:noinline
func copyPiece(dst, src []byte) {
	if len(dst) >= minStringBytes && cpu.X86.HasERMS {
		moveString(&dst[0], &src[0], len(dst))
	} else {
		copy(dst, src)
	}
}

//go:noescape
func moveString(to, from *byte, n int)
