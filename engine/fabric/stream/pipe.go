// Package stream is podlink's own protocol over byte pipes: the handshake and
// its authentication, framing, lanes, heartbeats and checksums. The tcp, shm and
// hccl fabrics bring the pipes.
//
// A connection has one pipe for each lane. Small and bare messages take the
// first lane, and large ones are spread over the others.
package stream

import "podlink/engine/memory"

// MaxPieces is the most pieces in one call on a Pipe: the kernel's limit for a
// vectored call.
const MaxPieces = 1024

// Pipe is a reliable stream of bytes. One goroutine may read while another
// writes. The pieces of a call are not all empty. They are touched only from
// inside the gate, which is not held while waiting for the peer; a closed gate
// gives 0 and fabric.ErrFenced.
type Pipe interface {
	// Read waits for at least one byte.
	Read(pieces [][]byte, gate *memory.Gate) (int, error)
	// Write takes at least one byte, or without wait perhaps none.
	Write(pieces [][]byte, gate *memory.Gate, wait bool) (int, error)
	// Close ends the calls in progress, and may be repeated.
	Close() error
}

// unsentLimiter is a Pipe that can bound how many written bytes wait in the kernel.
type unsentLimiter interface{ LimitUnsent(bytes int) }
