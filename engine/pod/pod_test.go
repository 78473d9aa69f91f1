package pod

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

type testPod struct {
	*Pod
	t          *testing.T
	fabricName string
}

func hostPod(t *testing.T, fabricName string, budget int64) testPod {
	return testPod{testkit.Must(newNode(t, fabricName).Host([]int32{8, 8}, budget)), t, fabricName}
}

func (p testPod) address() string { return p.service.hub.Address() }

func (p testPod) join() testPod {
	p.Pod = testkit.Must(newNode(p.t, p.fabricName).Join(p.t.Context(), p.address(), 1<<30, time.Minute))
	return p
}

// ask compiles code if it comes to that, and returns what the pod has.
func (p testPod) ask(key string, code []byte) (string, error) {
	program, err := p.CompileIfAbsent(p.t.Context(), key, func() ([]byte, error) { return code, nil })
	defer program.Release()
	return string(program.Bytes()), err
}

func (p testPod) turn(key string) *Turn {
	_, turn, err := p.Begin(p.t.Context(), key)
	require.NoError(p.t, err)
	require.NotNil(p.t, turn)
	return turn
}

// queue has asker wait for a key behind those who already do.
func (p testPod) queue(asker testPod, key, code string) func() (string, error) {
	before := p.Stats().Cache.Waiting
	wait := start(func() (string, error) { return asker.ask(key, []byte(code)) })
	testkit.Eventually(p.t, func() bool { return p.Stats().Cache.Waiting > before })
	return wait
}

func (p testPod) awaitIdle() {
	testkit.Eventually(p.t, func() bool {
		stats := p.Stats()
		return stats.Leases+stats.Cache.Compiling+stats.Cache.MarkedEntries == 0
	})
}

func (p testPod) session() *rpc.Session { return p.role.(*member).client.current() }

// loseSession is what a freeze of a member comes to.
func (p testPod) loseSession() {
	s := p.session()
	require.NoError(p.t, s.Peer().Link().Unlink(p.t.Context(), false))
	<-s.Context().Done()
}

func TestEightCallersCauseOneCompilationWhereverItRuns(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		host := hostPod(t, fabricName, 1<<30)
		pods := []testPod{host, host.join(), host.join(), host.join()}
		assert.Equal(t, HostConfig{host.address(), []int32{8, 8}}, pods[1].Stats().HostConfig)
		for i, size := range []int{shareableBytes + 1, shareableBytes + pieceBytes/2, 0, 100} {
			key, code := fmt.Sprint(i), testkit.RandomBytes(size)
			turn := pods[i].turn(key)
			var waiters []func() (string, error)
			for j := range 7 {
				waiters = append(waiters, host.queue(pods[j%4], key, "a second compilation"))
			}
			assert.True(t, testkit.Must(turn.Complete(t.Context(), code)).Accepted)
			want := string(code)
			clear(code) // the pod has its own copy
			for _, wait := range waiters {
				assert.True(t, want == testkit.Must(wait()), "%d bytes", size)
			}
		}
		assert.EqualValues(t, 4, host.Stats().Cache.Compilations)
		assert.EqualValues(t, 4, pods[1].service.counter("pod_fetches_total"), "threads share a fetch")
		host.awaitIdle()
	})
}

func TestACompileErrorReachesEveryWaiterAndIsNotCached(t *testing.T) {
	host := hostPod(t, "tcp", 100)
	pods := []testPod{host, host.join(), host.join()}
	// The code of a lost link, which must not be mistaken for one.
	failure := &status.Error{Code: status.Unavailable, Message: "no licence server", Type: "OSError"}
	for _, compiling := range pods[:2] {
		turn := compiling.turn("k")
		waiters := []func() (string, error){host.queue(host, "k", "x"), host.queue(pods[2], "k", "x")}
		require.NoError(t, turn.Fail(t.Context(), failure))
		for _, wait := range waiters {
			got := status.From(testkit.ErrOf(wait()))
			assert.Equal(t, []any{failure.Code, failure.Message, failure.Type}, []any{got.Code, got.Message, got.Type})
		}
		testkit.RequireCode(t, status.Aborted, testkit.ErrOf(turn.Complete(t.Context(), nil)))
	}
	assert.Equal(t, "fixed", testkit.Must(pods[2].ask("k", []byte("fixed"))))
}

func TestOneWaiterTakesOver(t *testing.T) {
	for name, giveUp := range map[string]func(testPod, *Turn){
		"when the turn is abandoned":     func(_ testPod, turn *Turn) { turn.Abandon() },
		"when the member closes its pod": func(p testPod, _ *Turn) { p.Close() },
		"when the member's node is gone": func(p testPod, _ *Turn) { p.service.hub.Close() },
		"when handing in is cancelled": func(_ testPod, turn *Turn) {
			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(turn.Complete(ctx, []byte("lost"))))
		},
	} {
		t.Run(name, func(t *testing.T) {
			host := hostPod(t, "tcp", 100)
			first := host.join()
			turn := first.turn("k")
			heir, other := host.queue(host.join(), "k", "heir's"), host.queue(host, "k", "other's")
			giveUp(first, turn)
			assert.Equal(t, "heir's", testkit.Must(heir()))
			assert.Equal(t, "heir's", testkit.Must(other()))
			assert.EqualValues(t, 1, host.service.counter("pod_takeovers_total"))
			host.awaitIdle()
		})
	}
}

func TestALateResultGivesWayToThePublishedOne(t *testing.T) {
	host := hostPod(t, "tcp", 100)
	slow := host.join()
	turn := slow.turn("k")
	heir := host.queue(host, "k", "heir's")
	slow.loseSession()
	assert.Equal(t, "heir's", testkit.Must(heir()))

	outcome := testkit.Must(turn.Complete(t.Context(), []byte("late")))
	defer outcome.Program.Release()
	assert.False(t, outcome.Accepted)
	assert.Equal(t, "heir's", string(outcome.Program.Bytes()))
	assert.Equal(t, "heir's", testkit.Must(host.join().ask("k", nil)))
	assert.EqualValues(t, 1, slow.service.counter("pod_late_results_total"))
}

func TestALateResultIsPublishedIfNoOtherWas(t *testing.T) {
	host := hostPod(t, "tcp", 100)
	slow := host.join()
	turn := slow.turn("k")
	slow.loseSession()
	heir := host.turn("k")
	late := start(func() (Outcome, error) { return turn.Complete(t.Context(), []byte("late")) })
	testkit.Eventually(t, func() bool { return host.Stats().Cache.Waiting == 1 })
	require.NoError(t, heir.Fail(t.Context(), status.Errorf(status.Unknown, "out of disk")))
	assert.True(t, testkit.Must(late()).Accepted)
	assert.Equal(t, "late", testkit.Must(host.ask("k", nil)))
}

func TestAWaiterThatGivesUpIsNeverLeftWithTheTurn(t *testing.T) {
	host := hostPod(t, "tcp", 100)
	member := host.join()
	for i := range 200 {
		ctx, stop := context.WithTimeout(t.Context(), time.Duration(i)*5*time.Microsecond)
		if _, turn, err := member.Begin(ctx, "k"); err == nil {
			turn.Abandon()
		} else {
			testkit.RequireCode(t, status.DeadlineExceeded, err)
		}
		stop()
	}
	assert.Equal(t, "x", testkit.Must(host.ask("k", []byte("x"))))
	host.awaitIdle()
}

func TestAnUnfinishedUploadIsNeverSeen(t *testing.T) {
	host := hostPod(t, "tcp", 1<<30)
	lease := host.join().turn("k").lease.(*memberLease).remote
	s := lease.session
	room := remoteLease{s, testkit.Must(reserveMethod.Call(t.Context(), s, lease.record(2*pieceBytes))).lease}
	write := func(index, size int) error {
		piece := fabric.Scatter{Pieces: [][]byte{make([]byte, size)}}
		return testkit.ErrOf(writeMethod.Call(t.Context(), s, writeRequest{room.record(index), piece}))
	}
	require.NoError(t, write(0, pieceBytes))
	testkit.RequireCode(t, status.InvalidArgument, write(1, 10))
	testkit.RequireCode(t, status.OutOfRange, write(2, pieceBytes))
	testkit.RequireCode(t, status.Unavailable, testkit.ErrOf(readMethod.Call(t.Context(), s, room.record(0))))
	assert.Empty(t, present(host.service.server.Load().cache, "k"))

	heir := host.queue(host, "k", "heir's")
	testkit.RequireCode(t, status.DataLoss, testkit.ErrOf(commitMethod.Call(t.Context(), s, room.record(0))))
	testkit.RequireCode(t, status.Unavailable, write(1, pieceBytes))
	assert.Equal(t, "heir's", testkit.Must(heir()))
}

func TestCutConnectionsDoNotRestartATransfer(t *testing.T) {
	const size = 96 * pieceBytes
	host := hostPod(t, "tcp", 1<<30)
	code := testkit.RandomBytes(size)
	for _, member := range []testPod{host.join(), host.join()} { // one sends, and then one fetches
		s := member.session()
		moved := func() int64 { return s.Stats().SentBytes + s.Stats().ReceivedBytes }
		// The cut comes from inside the transfer, so it cannot miss it.
		var calls atomic.Int64
		cutHalfWay := func(work func()) {
			onOwnGoroutine(func() {
				if calls.Add(1) == size/pieceBytes/2 {
					s.Peer().Link().Reconnect()
					for member.service.counter("rpc_calls_resent_total") == 0 {
						time.Sleep(time.Millisecond)
					}
				}
				work()
			})
		}
		node := host.service
		readMethod.Serve(node.hub, route(node, &readMethod, (*server).read, cutHalfWay))
		writeMethod.ServePlaced(node.hub, node.place, route(node, &writeMethod, (*server).write, cutHalfWay))

		assert.True(t, string(code) == testkit.Must(member.ask("k", code)))
		assert.Positive(t, member.service.counter("rpc_calls_resent_total"))
		assert.Less(t, moved(), int64(size+(piecesInFlight+1)*pieceBytes))
	}
	assert.EqualValues(t, 1, host.Stats().Cache.Compilations)
}

func TestAMembersCopyNeverDiffersFromTheHostsProgram(t *testing.T) {
	host := hostPod(t, "tcp", 0)
	member := host.join()
	testkit.Must(host.ask("k", []byte("first")))
	assert.Equal(t, "first", testkit.Must(member.ask("k", nil)))
	assert.Equal(t, "first", testkit.Must(member.ask("k", nil)))
	assert.EqualValues(t, 1, member.service.counter("pod_fetches_total"))

	testkit.Must(host.ask("evicts it", []byte("x")))
	host.awaitIdle()
	testkit.Must(host.ask("k", []byte("second")))
	assert.Equal(t, "second", testkit.Must(member.ask("k", nil)))
}

func TestMembersCarryOnWithARestartedHost(t *testing.T) {
	host := hostPod(t, "tcp", 100)
	address, compiling, waiting := host.address(), host.join(), host.join()
	testkit.Must(host.ask("old", []byte("first incarnation")))
	testkit.Must(waiting.ask("old", nil))
	turn := compiling.turn("k")
	wait := host.queue(waiting, "k", "waiter's")
	host.service.Close()
	host.service.hub.Close()

	reborn := testPod{testkit.Must(newNodeWith(t, "tcp", rpctest.Options{Listen: address}).Host([]int32{4}, 100)), t, "tcp"}
	assert.Equal(t, "waiter's", testkit.Must(wait()))
	outcome := testkit.Must(turn.Complete(t.Context(), []byte("from the first incarnation")))
	defer outcome.Program.Release()
	assert.Equal(t, "waiter's", string(outcome.Program.Bytes()))
	testkit.Must(reborn.ask("old", []byte("second incarnation")))
	assert.Equal(t, "second incarnation", testkit.Must(waiting.ask("old", nil)))
	assert.Equal(t, []int32{4}, waiting.Stats().DevicesPerHost)
	assert.EqualValues(t, 1, waiting.service.counter("pod_host_restarts_total"))
}

func TestAMemberWaitsForAPodOnlyAsLongAsItsTimeout(t *testing.T) {
	node, other := newNode(t, "tcp"), newNode(t, "tcp")
	err := testkit.ErrOf(other.Join(t.Context(), node.hub.Address(), 0, 50*time.Millisecond))
	testkit.RequireCode(t, status.Unavailable, err)
	assert.ErrorContains(t, err, node.hub.Address())

	joining := start(func() (*Pod, error) { return other.Join(t.Context(), node.hub.Address(), 0, -1) })
	refusals := other.counter("rpc_calls_failed_total")
	testkit.Eventually(t, func() bool { return other.counter("rpc_calls_failed_total") > refusals })
	testkit.Must(node.Host([]int32{1}, 0))
	assert.Equal(t, "member", testkit.Must(joining()).Stats().Role)
}

func TestANodeHostsOnePodAtATime(t *testing.T) {
	host := hostPod(t, "tcp", 100)
	member := host.join()
	testkit.RequireCode(t, status.AlreadyExists, testkit.ErrOf(host.service.Host([]int32{1}, 0)))
	turn := member.turn("k")
	local := host.queue(host, "k", "x")
	own := host.turn("other")
	host.Close()
	testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(local()))
	testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(own.Complete(t.Context(), nil)))
	assert.Empty(t, host.service.Stats().Pods)

	host.Pod = testkit.Must(host.service.Host([]int32{2}, 100))
	assert.True(t, testkit.Must(turn.Complete(t.Context(), []byte("kept"))).Accepted)
	assert.Equal(t, "kept", testkit.Must(host.ask("k", nil)))
	assert.Equal(t, []int32{2}, member.Stats().DevicesPerHost)

	host.service.Close()
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(host.service.Host([]int32{1}, 0)))
}

func TestWaitersStillGetAProgramWhoseHostClosesAtOnce(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		host, code := hostPod(t, fabricName, 0), testkit.RandomBytes(3*pieceBytes)
		turn := host.turn("k")
		first, second := host.queue(host.join(), "k", "x"), host.queue(host.join(), "k", "x")
		testkit.Must(turn.Complete(t.Context(), code))
		host.Close()
		host.service.hub.Close()
		assert.True(t, string(code) == testkit.Must(first()) && string(code) == testkit.Must(second()))
	})
}

func TestAProgramThatIsTooLargeFailsForEveryone(t *testing.T) {
	host := hostPod(t, "tcp", 0)
	turn := host.join().turn("k")
	wait := host.queue(host, "k", "x")
	untouched := testkit.Must(memory.Alloc(MaxProgramBytes + 1))
	defer untouched.Release()
	testkit.RequireCode(t, status.ResourceExhausted, testkit.ErrOf(turn.Complete(t.Context(), untouched.Bytes())))
	testkit.RequireCode(t, status.ResourceExhausted, testkit.ErrOf(wait()))
}

// Every compilation gives other bytes, so two results for one key would show.
func TestAllAgreeUnderCutsLostSessionsAndInterruptions(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		host := hostPod(t, fabricName, 1<<30)
		var agreed sync.Map
		var askers sync.WaitGroup
		for _, p := range []testPod{host, host.join(), host.join(), host.join()} {
			askers.Go(func() {
				for key := 0; key < 25; {
					program, turn, err := p.Begin(t.Context(), fmt.Sprint(key))
					if turn != nil {
						switch fault := rand.N(5); {
						case fault == 0:
							turn.Abandon()
							continue
						case fault == 1 && p != host:
							p.loseSession()
						case fault == 2 && p != host:
							p.session().Peer().Link().Reconnect()
						}
						code := testkit.RandomBytes(rand.N(2 * pieceBytes))
						var outcome Outcome
						outcome, err = turn.Complete(t.Context(), code)
						if program = outcome.Program; outcome.Accepted {
							program = memory.Wrap(code, nil)
						}
					}
					if !assert.NoError(t, err) {
						return
					}
					first, _ := agreed.LoadOrStore(key, bytes.Clone(program.Bytes()))
					assert.True(t, bytes.Equal(first.([]byte), program.Bytes()), "key %d", key)
					program.Release()
					key++
				}
			})
		}
		askers.Wait()
		host.awaitIdle()
	})
}
