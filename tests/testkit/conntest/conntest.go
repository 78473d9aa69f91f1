// Package conntest drives a fabric's connections in tests.
package conntest

import (
	"sync"
	"testing"

	"podlink/engine/fabric"
	"podlink/tests/testkit"
)

// Ignore is a receiver that reads nothing.
func Ignore(fabric.Incoming) error { return nil }

// Whole returns data as a scatter of one piece.
func Whole(data []byte) fabric.Scatter { return fabric.Scatter{Pieces: [][]byte{data}} }

// Send sends a message, and returns a channel that gets its outcome.
func Send(conn fabric.Conn, m fabric.Message) <-chan error {
	done := make(chan error, 1)
	m.Done = func(err error) { done <- err }
	conn.Send(m)
	return done
}

// Serve receives on a connection until it ends, which is with the test at the latest.
// The function that it returns waits for that end and gives the reason.
func Serve(t testing.TB, conn fabric.Conn, receive func(fabric.Incoming) error) (wait func() error) {
	ended := testkit.Start(func() error { return conn.Serve(receive) })
	wait = sync.OnceValue(func() error { return <-ended })
	t.Cleanup(func() {
		_ = conn.ForceClose()
		_ = wait()
	})
	return wait
}
