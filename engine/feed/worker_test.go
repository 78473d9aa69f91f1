package feed

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

var shortConnect = ReadOptions{ConnectTimeout: 500 * time.Millisecond}

func TestMistakesAreNamed(t *testing.T) {
	const address, nowhere = "127.0.0.1:1000", "127.0.0.1:1001"
	tests := map[string]struct {
		feed, address string
		options       ReadOptions
		code          status.Code
		text          string
	}{
		"unknown feed":    {"g", address, shortConnect, status.NotFound, `no feed of that name; its feeds include ["f"]`},
		"other mode":      {"f", address, plain, status.FailedPrecondition, "read it with a consumer index"},
		"no such index":   {"f", address, consumer(2), status.FailedPrecondition, "consumers are 0 to 1"},
		"nobody is there": {"f", nowhere, shortConnect, status.Unavailable, nowhere},
	}
	for name, tt := range tests {
		runOnFakeClock(t, name, func(t *testing.T) {
			newNodeWith(t, nodeOptions{listen: address}).serve(counting{end: 1}, ServeOptions{Consumers: 2})
			r, err := newNode(t).Read(tt.feed, []string{tt.address}, tt.options)
			require.NoError(t, err)
			for range 2 {
				_, err = r.Next(soon(t))
				assert.Equal(t, tt.code, status.CodeOf(err))
				assert.ErrorContains(t, err, tt.text)
			}
		})
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		n, index := newNode(t), 0
		for _, options := range []ServeOptions{{Consumers: -1}, {CacheBytes: -1}, {Consumers: 1, CacheBytes: 1}, {PrefetchBytes: -1}} {
			_, err := n.Serve("f", taskrunner.Push(0), options)
			assert.Equal(t, status.InvalidArgument, status.CodeOf(err), "%+v", options)
		}
		for _, addresses := range [][]string{nil, {"no port"}, {n.hub.Address(), " " + n.hub.Address()}} {
			_, err := n.Read("f", addresses, plain)
			assert.Equal(t, status.InvalidArgument, status.CodeOf(err), "%q", addresses)
		}
		_, err := n.Read("f", []string{n.hub.Address()}, ReadOptions{Consumer: &index, Trainer: "a"})
		assert.ErrorContains(t, err, "both")
	})
}

func TestAWorkerThatServesLateIsWaitedFor(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNode(t)
		r := newNode(t).read(plain, w)
		testkit.Eventually(t, func() bool { return w.hub.Metrics().Counter("rpc_requests_total").Value() > 0 })
		w.serve(counting{end: 3}, ServeOptions{})
		assert.Equal(t, testkit.Range(0, 3), r.rest())
	})
}

func TestALostWorkerIsNeverASilentEnd(t *testing.T) {
	losses := map[string]func(*node, *Feed){
		"it dies":            func(n *node, _ *Feed) { n.vanish() },
		"it closes the feed": func(_ *node, f *Feed) { f.Close() },
	}
	for name, lose := range losses {
		for _, allow := range []bool{false, true} {
			runOnFakeClock(t, name, func(t *testing.T) {
				doomed, sound, n := newNode(t), newNode(t), newNode(t)
				address := doomed.hub.Address()
				f := doomed.serve(counting{end: 1, pause: time.Hour}, ServeOptions{})
				sound.serve(counting{end: 100}, ServeOptions{})
				r := n.read(ReadOptions{ConnectTimeout: shortConnect.ConnectTimeout, AllowLostWorkers: allow}, doomed, sound)
				testkit.Eventually(t, func() bool { return r.Stats().Workers[0].State == "reading" })
				lose(doomed, f)

				got, err := r.readUpTo(-1)
				assert.Equal(t, testkit.Range(0, 100), got)
				if allow {
					assert.ErrorIs(t, err, ErrEnd)
				} else {
					testkit.RequireCode(t, status.Unavailable, err, address)
				}
				assert.Equal(t, 1, r.Losses())
			})
		}
	}
}

func TestARestartedWorkerIsPickedUp(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		first := newNode(t)
		address := first.hub.Address()
		first.serve(counting{end: 1, pause: time.Hour}, ServeOptions{})
		r := newNode(t).read(plain, first)
		testkit.Eventually(t, func() bool { return r.Stats().Workers[0].State == "reading" })
		first.vanish()
		newNodeWith(t, nodeOptions{listen: address}).serve(counting{end: 10}, ServeOptions{})
		got, err := r.readUpTo(-1)
		assert.Equal(t, testkit.Range(0, 10), got)
		assert.ErrorContains(t, err, "was lost")
	})
}

func TestAWorkerThatWasOnlyOutOfReachLosesNothing(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		f := w.serve(counting{end: 1000}, ServeOptions{})
		r := n.read(plain, w)
		got := r.some(300)
		testkit.Eventually(t, func() bool { return f.Stats().Taken == 300 })
		require.NoError(t, rpctest.Connect(t, n.hub, w.hub).Peer().Link().Unlink(t.Context(), false))
		testkit.Eventually(t, func() bool { return r.Losses() == 1 })
		assert.Equal(t, testkit.Range(0, 1000), sorted(got, r.rest()))
	})
}

func TestClosingTheNodeEndsABlockedRead(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		f := w.serve(counting{end: 1, pause: time.Hour}, ServeOptions{})
		r := n.read(plain, w)
		testkit.Eventually(t, func() bool { return f.Stats().Readers == 1 })
		time.AfterFunc(time.Second, n.Close)
		_, err := r.Next(soon(t))
		assert.Equal(t, status.Cancelled, status.CodeOf(err))
		testkit.Eventually(t, func() bool { return f.Stats().Readers == 0 })
	})
}

func TestMoreWorkersThanANodeHasLinksAreRefused(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		var addresses []string
		for port := range link.MaxLinks + 1 {
			addresses = append(addresses, fmt.Sprint("127.0.0.1:", 1000+port))
		}
		n := newNode(t)
		_, err := n.Read("f", addresses, plain)
		testkit.RequireCode(t, status.ResourceExhausted, err, "4097 addresses", "at most 4096 peers")
		_, err = n.newReader("f", addresses[1:], plain)
		assert.NoError(t, err)
	})
}
