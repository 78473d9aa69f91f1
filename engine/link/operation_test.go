package link

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/tests/testkit"
)

func messages(contents ...[]byte) (scatters []fabric.Scatter) {
	for _, data := range contents {
		scatters = append(scatters, fabric.Scatter{Pieces: [][]byte{data}})
	}
	return scatters
}

// collect receives count messages.
func collect(into *[][]byte, count int, gate *memory.Gate) Receiver {
	return func(in fabric.Incoming) (bool, error) {
		data := make([]byte, in.ScatterLen())
		_, err := in.Read(fabric.Scatter{Pieces: [][]byte{data}, Gate: gate})
		if err == nil {
			*into = append(*into, data)
		} else if !errors.Is(err, fabric.ErrFenced) {
			return false, err
		}
		count--
		return count > 0, nil
	}
}

// echoTwice answers a request with two copies of it, once release is closed.
func echoTwice(t *testing.T, release <-chan struct{}) Service {
	return func(op *Operation, request []byte) error {
		<-release
		echo := bytes.Clone(request)
		return op.Exchange(testkit.Within(t, testkit.Timeout), messages(echo, echo), nil)
	}
}

func acquire(t *testing.T, l *Link) *Operation {
	t.Helper()
	op, err := l.Hold(testkit.Within(t, testkit.Timeout))
	require.NoError(t, err)
	t.Cleanup(op.Release)
	return op
}

func TestRequestsInARowAreServedInBothDirections(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client, server := newNode(t, o), newNode(t, o)
		atOnce := make(chan struct{})
		close(atOnce)
		client.SetService(echoTwice(t, atOnce))
		server.SetService(echoTwice(t, atOnce))
		dialed, accepted := client.linkTo(t, server)
		for l, size := range map[*Link]int{dialed: pullRequestBytes, accepted: pushRequestBytes} {
			for i := range byte(50) {
				op, request := acquire(t, l), bytes.Repeat([]byte{i}, size)
				require.NoError(t, op.Exchange(testkit.Within(t, testkit.Timeout), messages(request[1:]), nil), "a stray is dropped")
				var got [][]byte
				require.NoError(t, op.Exchange(testkit.Within(t, testkit.Timeout), messages(request), collect(&got, 2, nil)))
				require.Equal(t, [][]byte{request, request}, got)
				op.Observe("round", time.Second)
				op.Release()
			}
			assert.Equal(t, Timing{50, 1, 1, 1}, l.Stats().Phases["round"])
		}
	})
}

func TestHeldLinkIsBusy(t *testing.T) {
	client, server := newNode(t, nodeOptions{clusterID: 1}), newNode(t, nodeOptions{clusterID: 2})
	dialed, accepted := client.linkTo(t, server)
	here, there := acquire(t, dialed), acquire(t, accepted)
	_, err := dialed.Hold(testkit.Within(t, testkit.Timeout))
	assert.ErrorIs(t, err, ErrBusy)
	assert.Equal(t, Busy, check(client, 2, testkit.Timeout))
	expect(t, client, Busy, opUnlink, true, peerEntry(2, server.address))
	expect(t, server, Busy, opServerUnlink, false, peerEntry(1, client.address))
	here.Release()
	here.Release()
	assert.Equal(t, OK, check(client, 2, testkit.Timeout), "a check passes the peer's operation")
	there.Release()
	expect(t, client, OK, opUnlink, false, peerEntry(2, server.address))
}

func TestAbandonedExchangeIsDrainedBeforeTheNext(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, o nodeOptions) {
		client, server := newNode(t, o), newNode(t, o)
		release, serving := make(chan struct{}), make(chan struct{}, 2)
		server.SetService(func(op *Operation, request []byte) error {
			serving <- struct{}{}
			return echoTwice(t, release)(op, request)
		})
		dialed, accepted := client.linkTo(t, server)
		first, second := bytes.Repeat([]byte{1}, 100), bytes.Repeat([]byte{2}, 100)
		var (
			late, got [][]byte
			gate      memory.Gate
		)
		op := acquire(t, dialed)
		assert.Equal(t, TimedOut, CodeOf(op.Exchange(testkit.Within(t, 10*time.Millisecond), messages(first), collect(&late, 2, &gate))))
		gate.Close()
		op.Release()
		<-serving
		assert.Equal(t, TimedOut, CodeOf(dialed.Check(testkit.Within(t, 10*time.Millisecond))), "behind the abandoned exchange")
		assert.Equal(t, Busy, CodeOf(accepted.Check(testkit.Within(t, 10*time.Millisecond))), "while serving")

		close(release)
		require.NoError(t, acquire(t, dialed).Exchange(testkit.Within(t, testkit.Timeout), messages(second), collect(&got, 2, nil)))
		assert.Equal(t, [][]byte{second, second}, got)
		assert.Empty(t, late)
	})
}

func TestFailingServiceBreaksTheConnectionAndANativeLinkComesBack(t *testing.T) {
	for name, service := range map[string]Service{
		"error": func(*Operation, []byte) error { return errors.New("malformed") },
		"panic": func(*Operation, []byte) error { panic("bug") },
	} {
		t.Run(name, func(t *testing.T) {
			client, server := newNode(t, nodeOptions{}), newNode(t, nodeOptions{})
			server.SetService(service)
			dialed, _ := client.linkTo(t, server)
			op := acquire(t, dialed)
			assert.Equal(t, Failed, CodeOf(op.Exchange(testkit.Within(t, testkit.Timeout), messages(make([]byte, 64)), collect(new([][]byte), 1, nil))))
			op.Release()
			require.NoError(t, awaitCalls(t, dialed, "connected disconnected connected"))
			assert.NoError(t, dialed.Check(testkit.Within(t, testkit.Timeout)))
		})
	}
}

func TestRequestsBeyondTheLimitsBreakTheConnection(t *testing.T) {
	huge, err := memory.Alloc(MaxRequestBytes + 1)
	require.NoError(t, err)
	defer huge.Release()
	small := make([]byte, pullRequestBytes)
	for want, requests := range map[string][]fabric.Scatter{
		"the limit is":            messages(huge.Bytes()),
		"without waiting for an ": messages(small, small, small, small, small),
	} {
		client, server := newNode(t, nodeOptions{fabric: "inproc"}), newNode(t, nodeOptions{fabric: "inproc"})
		server.SetService(func(*Operation, []byte) error { panic("the link is in use") })
		dialed, accepted := client.linkTo(t, server)
		first := acquire(t, accepted).connection
		_ = acquire(t, dialed).Exchange(testkit.Within(t, testkit.Timeout), requests, nil)
		testkit.Eventually(t, func() bool { return first.err() != nil })
		assert.ErrorContains(t, first.err(), want)
	}
}
