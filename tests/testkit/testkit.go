// Package testkit holds the helpers that the Go tests of several packages share.
//
// It imports little of the engine, so that the tests of low packages can use it too. Hubs are
// in engine/rpc/rpctest, helpers for connections in conntest, and the fake clock in tests/fakeclock.
package testkit

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"podlink/engine/cores"
	"podlink/engine/status"
)

// Timeout bounds a wait for something that must happen. It is long enough for a busy machine.
const Timeout = time.Minute

// Main is the body of a package's TestMain. It tunes the runtime as the C library does, and fails the
// run if a goroutine outlives the tests.
func Main(m *testing.M) {
	cores.Tune(os.Getenv)
	goleak.VerifyTestMain(m)
}

// Eventually polls a condition on the caller's goroutine, and stops the test if it is not true within Timeout.
func Eventually(t testing.TB, condition func() bool, msgAndArgs ...any) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			require.FailNow(t, "the condition never became true", msgAndArgs...)
		}
	}
}

// Receive returns a channel's next value, and stops the test if none comes within Timeout.
func Receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(Timeout):
		require.FailNow(t, "nothing came on the channel")
	}
	return value
}

// Within returns a context that ends after a time-out, or with the test.
func Within(t testing.TB, timeout time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	t.Cleanup(cancel)
	return ctx
}

// Start runs a function on a new goroutine, and returns a channel that gets its result.
func Start[T any](run func() T) <-chan T {
	done := make(chan T, 1)
	go func() { done <- run() }()
	return done
}

// RequireCode stops the test unless an error has that code, and has each of parts in its text.
func RequireCode(t testing.TB, want status.Code, err error, parts ...string) {
	t.Helper()
	require.Equal(t, want.String(), status.CodeOf(err).String(), "error: %v", err)
	for _, part := range parts {
		require.ErrorContains(t, err, part)
	}
}

// ErrOf drops the first of a call's two results.
func ErrOf[T any](_ T, err error) error { return err }

// Must returns the first of a call's two results, and panics if the call failed.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Range returns the numbers that start at from and stop before to. It returns nil if there are none.
func Range[N ~int | ~int64 | ~uint64](from, to N) (numbers []N) {
	for n := from; n < to; n++ {
		numbers = append(numbers, n)
	}
	return numbers
}

// RandomBytes returns n bytes that differ from call to call.
func RandomBytes(n int) []byte { return Scramble(make([]byte, n)) }

// Scramble overwrites data with random bytes, and returns it.
func Scramble(data []byte) []byte {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], rand.Uint64())
	_, _ = rand.NewChaCha8(seed).Read(data) // It never fails.
	return data
}

// Filled returns a buffer from a memory.Pool in which every byte is fill. The pool's type is
// left open so that the tests inside package memory can import this package.
func Filled[Buffer any](t require.TestingT, pool interface{ Clone([]byte) (Buffer, error) }, size int, fill byte) Buffer {
	buffer, err := pool.Clone(bytes.Repeat([]byte{fill}, size))
	require.NoError(t, err)
	return buffer
}
