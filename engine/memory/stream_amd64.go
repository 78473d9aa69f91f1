package memory

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const (
	lineBytes = 64
	// readAheadBytes covers the time that a line takes to arrive. The CPU's
	// own prefetcher starts afresh at every page, and cannot guess the next move.
	readAheadBytes = 4096
	// minStreamBytes keeps partial lines, which must go through the cache, rare.
	minStreamBytes = 1024
)

func streamAll(moves []Move) {
	if !cpu.X86.HasAVX2 {
		CopyAll(moves)
		return
	}
	for i, m := range moves {
		if len(m.To) < minStreamBytes {
			copy(m.To, m.From)
		} else {
			stream(m.To, m.From, unsafe.SliceData(moves[min(i+1, len(moves)-1)].From))
		}
	}
	finishStreaming()
}

func stream(to, from []byte, next *byte) {
	start := int(-uintptr(unsafe.Pointer(&to[0])) % lineBytes)
	end := start + (len(to)-start)/lineBytes*lineBytes
	turn := max(start, end-readAheadBytes)
	copy(to[:start], from)
	if turn > start {
		streamLines(&to[start], &from[start], &from[start+readAheadBytes], turn-start)
	}
	streamLines(&to[turn], &from[turn], next, end-turn)
	copy(to[end:], from[end:len(to)])
}

// streamLines copies n bytes of whole, aligned lines, and prefetches as many at
// ahead, where there need be no memory.
//
//go:noescape
func streamLines(to, from, ahead *byte, n int)

// finishStreaming orders the streamed stores before all later ones.
func finishStreaming()
