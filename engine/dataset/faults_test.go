package dataset

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/inproc"
	"podlink/engine/fabric/tcp"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestWhatACrashedWorkerOwedComesFromAnother(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabric string) {
		onBothKinds(t, 400, func(t *testing.T, from source) {
			a, b := newNode(t, fabric).serve(from), newNode(t, fabric).serve(from)
			// The session would outlast the test, so the break itself must be acted on.
			d := newNodeAt(t, fabric, rpctest.Options{PeerTimeout: time.Hour}).open(Options{Prefetch: 4}, a, b)
			p := d.Begin()
			got := take(t, p, 50)
			a.crash()
			assert.Equal(t, from.all(0), append(got, rest(t, p)...))
			testkit.Eventually(t, func() bool { return p.Losses() == 1 })
			assert.Contains(t, d.Stats().LastLosses[0], a.address)
		})
	})
}

func TestABrokenConnectionIsNoLoss(t *testing.T) {
	onBothKinds(t, 400, func(t *testing.T, from source) {
		from.size = 1 << 20
		w := newNode(t, tcp.Name).serve(from)
		d := newNode(t, tcp.Name).open(Options{}, w)
		var got []label
		for p := d.Begin(); len(got) < 400; got = append(got, take(t, p, 40)...) {
			for _, l := range w.hub.Links().Links() {
				l.Reconnect()
			}
		}
		assert.Equal(t, from.all(0), got)
		assert.ElementsMatch(t, got, w.madeIn(0), "with no other worker, the orders survive the break")
	})
}

func TestWhatAStuckOrSlowWorkerOwesComesFromAnother(t *testing.T) {
	for name, before := range map[string]func(context.Context, label) error{"stuck": hang, "slow": pausing(150 * time.Millisecond)} {
		t.Run(name, func(t *testing.T) {
			onBothKinds(t, 20_000, func(t *testing.T, from source) {
				good := serve(t, from)
				from.before = before
				bad := serve(t, from)
				d := open(t, Options{}, bad, good)
				assert.Equal(t, from.all(0), rest(t, d.Begin()))
				assert.NotEmpty(t, bad.madeIn(0))
				assert.Zero(t, d.Stats().Losses)
			})
		})
	}
}

func TestAWorkerThatJoinsIsUsedInMidEpoch(t *testing.T) {
	onBothKinds(t, 4000, func(t *testing.T, from source) {
		from.before = pausing(50 * time.Microsecond)
		first, second := serve(t, from), serve(t, from)
		d := open(t, Options{Prefetch: 2}, first)
		p := d.Begin()
		got := take(t, p, 20)
		require.NoError(t, d.SetAddresses([]string{first.address, second.address}))
		awaitWorkers(t, d, 2)
		for d.Stats().Workers[1].Batches < 10 {
			got = append(got, take(t, p, 1)...)
		}
		require.NoError(t, d.SetAddresses([]string{second.address}))
		assert.Equal(t, from.all(0), append(got, rest(t, p)...))
		assert.Zero(t, d.Stats().Losses)
		testkit.Eventually(t, func() bool { return first.open.Load() == 0 })
	})
}

func TestWithNoWorkerLeftTheReaderWaitsForARestart(t *testing.T) {
	onBothKinds(t, 200, func(t *testing.T, from source) {
		w := newNode(t, tcp.Name).serve(from)
		d := newNode(t, tcp.Name).open(Options{Prefetch: 2, ConnectTimeout: time.Nanosecond}, w)
		p := d.Begin()
		got := take(t, p, 20)
		w.crash()
		awaitWorkers(t, d, 0)
		for {
			batch, err := p.Next(testkit.Within(t, 10*time.Millisecond))
			if err != nil {
				testkit.RequireCode(t, status.DeadlineExceeded, err, "there is no worker", w.address)
				break
			}
			got = append(got, labelOf(t, batch))
			batch.Release()
		}
		newNodeAt(t, tcp.Name, rpctest.Options{Listen: w.address}).serve(from)
		assert.Equal(t, from.all(0), append(got, rest(t, p)...))
	})
}

func TestDrainingDeliversWhatWasAcceptedAndLosesNoWorker(t *testing.T) {
	onBothKinds(t, 200, func(t *testing.T, from source) {
		other, release := serve(t, from), make(chan struct{})
		from.before = func(context.Context, label) error { <-release; return nil }
		w := serve(t, from)
		d := open(t, Options{Prefetch: 2}, w)
		p := d.Begin()
		testkit.Eventually(t, func() bool { return w.Served.Stats().Queued >= 2 })
		testkit.RequireCode(t, status.DeadlineExceeded, w.Drain(testkit.Within(t, time.Millisecond)), "orders left")
		close(release)
		require.NoError(t, w.Drain(patient(t)))
		got := take(t, p, 1)
		require.NoError(t, d.SetAddresses([]string{w.address, other.address}))
		assert.Equal(t, from.all(0), append(got, rest(t, p)...))
		assert.Zero(t, d.Stats().Losses)
		testkit.Eventually(t, func() bool { return w.open.Load() == 0 })
	})
}

func TestAFailureComesInItsTurnAndIsThenTriedAgain(t *testing.T) {
	onBothKinds(t, 200, func(t *testing.T, from source) {
		var mended atomic.Bool
		bad := from.all(1)[77]
		from.before = func(_ context.Context, l label) error {
			if l == bad && !mended.Load() {
				return &status.Error{Code: status.DeadlineExceeded, Message: "the disk timed out", Type: "TimeoutError"}
			}
			return nil
		}
		w := serve(t, from)
		d := open(t, Options{}, w)
		assert.Equal(t, from.all(0), rest(t, d.Begin()))
		p := d.Begin()
		got, err := takeUntil(t, p, -1)
		name := fmt.Sprintf("batch %d of split %d", bad.at, bad.index)
		if from.lengths == nil {
			name = "batch 77"
		}
		testkit.RequireCode(t, status.Aborted, err, "epoch 1", name+" failed", w.address, "the disk timed out")
		assert.Equal(t, "TimeoutError", status.From(err).Type)
		assert.Len(t, got, 77)
		testkit.RequireCode(t, status.Aborted, testkit.ErrOf(p.Next(patient(t))), name)
		mended.Store(true)
		assert.Equal(t, from.all(1), append(got, rest(t, p)...))
	})
}

func TestAPanicOfAGoFunctionIsAFailure(t *testing.T) {
	onBothKinds(t, 8, func(t *testing.T, from source) {
		from.before = func(context.Context, label) error { panic("a bug") }
		testkit.RequireCode(t, status.Internal, testkit.ErrOf(open(t, Options{}, serve(t, from)).Begin().Next(patient(t))), "a bug")
	})
}

func TestASplitThatIsShorterOnReplayIsAnError(t *testing.T) {
	long, short := serve(t, source{lengths: []int64{50}}), serve(t, source{lengths: []int64{5}})
	d := open(t, Options{Prefetch: 1}, long)
	p := d.Begin()
	take(t, p, 10)
	require.NoError(t, d.SetAddresses([]string{short.address}))
	testkit.RequireCode(t, status.DataLoss, testkit.ErrOf(takeUntil(t, p, -1)), "split 0 ended after 5 batches", short.address)
}

func TestABatchThatKillsEveryWorkerIsReported(t *testing.T) {
	onBothKinds(t, 200, func(t *testing.T, from source) {
		poison := from.all(0)[41]
		workers := make([]*server, 12)
		var deaths atomic.Int64
		for i := range workers {
			from.before = func(ctx context.Context, l label) error {
				if l != poison {
					return nil
				}
				deaths.Add(1)
				workers[i].crash()
				return hang(ctx, l)
			}
			workers[i] = newNode(t, tcp.Name).serve(from)
		}
		p := newNode(t, tcp.Name).open(Options{}, workers...).Begin()
		got, err := takeUntil(t, p, -1)
		name := fmt.Sprintf("batch %d of split %d", poison.at, poison.index)
		if from.lengths == nil {
			name = "batch 41"
		}
		testkit.RequireCode(t, status.Aborted, err, "epoch 0", name+" kills the workers")
		assert.Equal(t, from.all(0)[:41], got)
		testkit.RequireCode(t, status.Aborted, testkit.ErrOf(p.Next(patient(t))), name)
		assert.Less(t, deaths.Load(), int64(len(workers)))
	})
}

func TestWorkersThatAllVanishAtOnceAreNotBlamedOnABatch(t *testing.T) {
	from := source{length: 1, before: hang}
	var workers []*server
	for range fatalDeaths {
		workers = append(workers, newNode(t, tcp.Name).serve(from))
	}
	d := newNode(t, tcp.Name).open(Options{}, workers...)
	p := d.Begin()
	d.update(func() { // as if it had been late again and again
		for _, w := range d.usable {
			p.tracks[0].addAttempt(w).order(1, false, time.Now())
		}
	})
	for _, w := range workers {
		w.crash()
	}
	testkit.Eventually(t, func() bool { return p.Losses() == len(workers) })
	require.NoError(t, d.SetAddresses([]string{newNode(t, tcp.Name).serve(source{length: 1}).address}))
	assert.Equal(t, span(0, 0, 1), rest(t, p))
}

func TestWorkersThatDisagreeAreRefusedWithBothValues(t *testing.T) {
	for name, tt := range map[string]struct {
		other source
		parts []string
	}{
		"length":  {source{length: 12, version: "a"}, []string{"length 10", "length 12"}},
		"version": {source{length: 10, version: "b"}, []string{`version "a"`, `version "b"`}},
		"kind":    {source{lengths: make([]int64, 10), version: "a"}, []string{"length 10", "10 splits"}},
	} {
		t.Run(name, func(t *testing.T) {
			good, bad := serve(t, source{length: 10, version: "a"}), serve(t, tt.other)
			d := open(t, Options{}, good)
			p := d.Begin()
			got := take(t, p, 3)
			require.NoError(t, d.SetAddresses([]string{good.address, bad.address}))
			testkit.Eventually(t, func() bool { return d.Stats().Workers[1].State == "disagreeing" })
			testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(p.Next(patient(t))), append(tt.parts, good.address, bad.address)...)
			require.NoError(t, d.SetAddresses([]string{good.address}))
			assert.Equal(t, span(0, 0, 10), append(got, rest(t, p)...))
			assert.Empty(t, bad.madeIn(0))
		})
	}
}

func TestANameThatIsServedAnewIsCheckedAgain(t *testing.T) {
	w := serve(t, source{length: 100})
	p := open(t, Options{Prefetch: 1}, w).Begin()
	take(t, p, 3)
	w.Close()
	w.serve(source{length: 99})
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(takeUntil(t, p, -1)), "length 100", "length 99")
}

func TestAWrongNameIsReportedAfterTheConnectTimeout(t *testing.T) {
	w := serve(t, source{length: 1})
	d := testkit.Must(newNode(t, inproc.Name).Open("dta", []string{w.address}, Options{ConnectTimeout: time.Millisecond}))
	testkit.Eventually(t, func() bool { return d.Stats().Workers[0].Error != "" })
	testkit.RequireCode(t, status.NotFound, testkit.ErrOf(d.Len(patient(t))), `"dta"`, w.address, `include ["data"]`)
}

func TestAHostNameIsLookedUpAgain(t *testing.T) {
	from := source{length: 100}
	a, b := serve(t, from), serve(t, from)
	var current atomic.Pointer[server]
	current.Store(a)
	n := newNode(t, inproc.Name)
	n.resolve = func(context.Context, string) ([]netip.AddrPort, error) {
		if w := current.Load(); w != nil {
			return []netip.AddrPort{netip.MustParseAddrPort(w.address)}, nil
		}
		return nil, status.Errorf(status.Unavailable, "no such host")
	}
	d := testkit.Must(n.Open("data", []string{"workers.invalid:1"}, Options{Prefetch: 1}))
	p := d.Begin()
	got := take(t, p, 10)
	current.Store(nil)
	testkit.Eventually(t, func() bool { return d.Stats().Workers[0].Error != "" })
	got = append(got, take(t, p, 10)...)
	current.Store(b)
	testkit.Eventually(t, func() bool { return d.Stats().Workers[1].Address == b.address })
	assert.Equal(t, from.all(0), append(got, rest(t, p)...))
	assert.NotEmpty(t, b.madeIn(0))
}

func TestDelegatedPortsStandForTheNode(t *testing.T) {
	from := source{length: 100}
	a, b, front := serve(t, from), serve(t, from), newNode(t, inproc.Name)
	portOf := func(address string) uint16 { return netip.MustParseAddrPort(address).Port() }
	require.NoError(t, front.Delegate("data", []uint16{portOf(a.address), portOf(front.hub.Address())}))
	testkit.RequireCode(t, status.AlreadyExists, testkit.ErrOf(front.Serve("data", ServeOptions{})))
	d := testkit.Must(newNode(t, inproc.Name).Open("data", []string{front.hub.Address()}, Options{Prefetch: 1}))
	p := d.Begin()
	got := take(t, p, 10)
	require.NoError(t, front.Delegate("data", []uint16{portOf(b.address)}))
	testkit.Eventually(t, func() bool {
		return !slices.ContainsFunc(d.Stats().Workers, func(w WorkerStats) bool { return w.Address == a.address })
	})
	assert.Equal(t, from.all(0), append(got, rest(t, p)...))
	assert.NotEmpty(t, b.madeIn(0))
}

func TestClosingEndsAWait(t *testing.T) {
	w := serve(t, source{length: 5, before: hang})
	d := open(t, Options{}, w)
	p := d.Begin()
	waiting := testkit.Start(func() error { return testkit.ErrOf(p.Next(t.Context())) })
	testkit.Eventually(t, func() bool { return d.Stats().WaitSeconds > 0 })
	d.Close()
	testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, waiting), "closed")
	err := testkit.ErrOf(d.Begin().Next(t.Context()))
	testkit.RequireCode(t, status.Cancelled, err)
	assert.False(t, errors.Is(err, ErrEnd))
}
