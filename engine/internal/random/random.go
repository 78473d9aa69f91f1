// Package random draws numbers from the operating system.
//
// Go seeds math/rand from bytes that a process inherits when it forks. Sibling processes that
// load the C library would draw the same identifiers from it, and would retry in step.
package random

import (
	"crypto/rand"
	"encoding/binary"
	"time"
)

// Uint64 returns 64 random bits.
func Uint64() uint64 {
	var bits [8]byte
	_, _ = rand.Read(bits[:]) // cannot fail
	return binary.LittleEndian.Uint64(bits[:])
}

// Int64 returns a random number that is not negative.
func Int64() int64 { return int64(Uint64() >> 1) }

// UpTo returns a duration from 0 to limit, which must not be negative.
func UpTo(limit time.Duration) time.Duration { return time.Duration(Uint64() % (uint64(limit) + 1)) }
