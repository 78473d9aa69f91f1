package pod

import (
	"context"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func testNetwork(t *testing.T, address string) Network {
	return Network{Address: address, NewHub: func() (*rpc.Hub, error) {
		hub := rpctest.NewHub(t, "tcp", rpctest.Options{})
		return hub, hub.StopListening()
	}}
}

func newStandalone(t *testing.T) *Standalone { return NewStandalone(testNetwork(t, "")) }

func newManager(t *testing.T) *ResourceMgr {
	m := NewResourceMgr("")
	t.Cleanup(m.Close)
	return m
}

func construct(t *testing.T, a *Standalone, m *ResourceMgr, cache *Cache) (address string) {
	t.Helper()
	return testkit.Must(ParseHostConfig(testkit.Must(a.ConstructTpuPodState(m, []int32{8, 4}, cache)))).ServerAddress
}

func isBound(address string) bool {
	listener, err := net.Listen("tcp", address)
	if err == nil {
		listener.Close()
	}
	return err != nil
}

func fetchFrom(t *testing.T, a *Standalone, address, protoKey string) string {
	client := testkit.Must(a.NewClient(address, 0, time.Minute))
	defer client.Close()
	return codeOf(client.Lookup(t.Context(), Query{ProtoKey: protoKey, Target: Main}))
}

func TestAManagerCountsReferences(t *testing.T) {
	m, name := NewResourceMgr("home"), ResourceName{Type: "T", Name: "n"}
	var ended []string
	resource := func(label string) Resource { return NewResource(func() { ended = append(ended, label) }) }

	first := resource("first")
	require.NoError(t, m.Create(name, first))
	testkit.RequireCode(t, status.AlreadyExists, m.Create(ResourceName{"home", "T", "n"}, resource("duplicate")))
	require.NoError(t, m.Create(ResourceName{"away", "T", "n"}, resource("elsewhere")))
	testkit.RequireCode(t, status.NotFound, testkit.ErrOf(m.Lookup(ResourceName{Type: "other", Name: "n"})))

	found := testkit.Must(m.Lookup(name))
	assert.Same(t, first, found)
	require.NoError(t, m.Delete(name))
	testkit.RequireCode(t, status.NotFound, m.Delete(name))
	assert.Equal(t, []string{"duplicate"}, ended)
	found.Unref()
	assert.False(t, found.Ref())

	m.Close()
	testkit.RequireCode(t, status.FailedPrecondition, m.Create(name, resource("late")))
	assert.Equal(t, []string{"duplicate", "first", "elsewhere", "late"}, ended)
}

func TestAResourceMayUseItsManagerAsItEnds(t *testing.T) {
	m, name := newManager(t), ResourceName{Name: "n"}
	var seen error
	require.NoError(t, m.Create(name, NewResource(func() { seen = testkit.ErrOf(m.Lookup(name)) })))
	require.NoError(t, m.Delete(name))
	testkit.RequireCode(t, status.NotFound, seen)
}

func TestCleanupDropsOneContainerAndClearAll(t *testing.T) {
	m := newManager(t)
	var ended []string
	for _, name := range []ResourceName{{"", "T", "a"}, {DefaultContainer, "U", "b"}, {"away", "T", "c"}} {
		require.NoError(t, m.Create(name, NewResource(func() { ended = append(ended, name.Name) })))
	}
	m.Cleanup("absent")
	assert.Empty(t, ended)
	m.Cleanup("")
	assert.ElementsMatch(t, []string{"a", "b"}, ended)
	m.Clear()
	assert.ElementsMatch(t, []string{"a", "b", "c"}, ended)
	assert.NoError(t, m.Create(ResourceName{"away", "T", "c"}, NewResource(func() {})))
}

func TestLookupOrCreateHasOneCreatorAtATime(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		m, name := newManager(t), ResourceName{Name: "n"}
		var creators atomic.Int32
		outcomes := make(chan error)
		ask := func(ctx context.Context) func() (Resource, error) {
			defer synctest.Wait()
			return start(func() (Resource, error) {
				return m.LookupOrCreate(ctx, name, func() (Resource, error) {
					creators.Add(1)
					return NewResource(func() {}), <-outcomes
				})
			})
		}
		first, second, third := ask(t.Context()), ask(t.Context()), ask(t.Context())
		brief, stop := context.WithTimeout(t.Context(), time.Second)
		defer stop()
		testkit.RequireCode(t, status.DeadlineExceeded, testkit.ErrOf(ask(brief)()))

		outcomes <- status.Errorf(status.DataLoss, "scripted")
		testkit.RequireCode(t, status.DataLoss, testkit.ErrOf(first()))
		outcomes <- nil
		assert.Same(t, testkit.Must(second()), testkit.Must(third()))
		assert.EqualValues(t, 2, creators.Load())
	})
}

func TestLookupOrCreateDropsWhatItCannotKeep(t *testing.T) {
	m, name, dropped := newManager(t), ResourceName{Name: "n"}, 0
	after := func(meanwhile func()) (Resource, error) {
		return m.LookupOrCreate(t.Context(), name, func() (Resource, error) {
			meanwhile()
			return NewResource(func() { dropped++ }), nil
		})
	}
	rival := NewResource(func() {})
	assert.Same(t, rival, testkit.Must(after(func() { require.NoError(t, m.Create(name, rival)) })))
	m.Clear()
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(after(m.Close)))
	assert.Equal(t, 2, dropped)
}

func TestThereIsNoPodStateInANilOrEmptyManager(t *testing.T) {
	testkit.RequireCode(t, status.Internal, testkit.ErrOf(GetTPUPodState(nil)))
	assert.False(t, HasTPUPodState(nil))
	m := newManager(t)
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(GetTPUPodState(m)))
	assert.False(t, HasTPUPodState(m))
	require.NoError(t, m.Create(StateName, NewResource(func() {})))
	assert.False(t, HasTPUPodState(m), "something else under its name")
}

func TestConstructionServesOnTheBoundLoopbackPortUntilTheLastReference(t *testing.T) {
	a, m, cache := newStandalone(t), newManager(t), testkit.Must(NewCache(100, nil))
	put(t, cache, "k", "program")
	address, port, err := a.GetServerAddressAndPort()
	require.NoError(t, err)
	assert.Equal(t, "127.0.0.1:"+strconv.Itoa(port), address)
	assert.True(t, isBound(address), "it is bound before it is reported")
	again, _, _ := a.GetServerAddressAndPort()
	assert.Equal(t, address, again)

	config := testkit.Must(ParseHostConfig(testkit.Must(a.ConstructTpuPodState(m, []int32{8, 4}, cache))))
	cache.Unref() // the service has a reference of its own
	assert.Equal(t, HostConfig{address, []int32{8, 4}}, config)
	assert.True(t, HasTPUPodState(m))
	state := testkit.Must(GetTPUPodState(m))
	assert.NotEmpty(t, state.DebugString())

	require.NoError(t, m.Delete(ResourceName{DefaultContainer, "TpuPodState", "tpu_pod_state"}))
	assert.Equal(t, "program", fetchFrom(t, a, address, "k:0"))
	state.Unref()
	assert.False(t, isBound(address))
	assert.Empty(t, present(cache, "k"))
}

func TestReferencesToAReplacedStateKeepItsServerRunning(t *testing.T) {
	a, m, earlier, later := newStandalone(t), newManager(t), newCache(t, 100), newCache(t, 100)
	put(t, earlier, "k", "earlier")
	put(t, later, "k", "later")
	first := construct(t, a, m, earlier)
	retained := testkit.Must(GetTPUPodState(m))
	second := construct(t, a, m, later)
	assert.Equal(t, "earlier", fetchFrom(t, a, first, "k:0"))
	assert.Equal(t, "later", fetchFrom(t, a, second, "k:0"))
	retained.Unref()
	assert.False(t, isBound(first))
	assert.True(t, isBound(second))
}

func TestAReaderAlwaysFindsAStateThatIsBeingReplaced(t *testing.T) {
	a, m, cache := newStandalone(t), newManager(t), newCache(t, 0)
	construct(t, a, m, cache)
	var done atomic.Bool
	misses := start(func() (n int, _ error) {
		for !done.Load() {
			if !HasTPUPodState(m) {
				n++
			}
		}
		return n, nil
	})
	for range 30 {
		construct(t, a, m, cache)
	}
	done.Store(true)
	assert.Zero(t, testkit.Must(misses()))
}

func TestAFailureToListenIsReportedAndKeepsTheEarlierState(t *testing.T) {
	a, m, cache := newStandalone(t), newManager(t), newCache(t, 0)
	taken := construct(t, a, m, cache)
	earlier := testkit.Must(GetTPUPodState(m))
	defer earlier.Unref()

	require.NoError(t, a.Configure(testNetwork(t, taken)))
	config, err := a.ConstructTpuPodState(m, []int32{1}, cache)
	assert.ErrorContains(t, err, taken)
	assert.Nil(t, config)
	current := testkit.Must(GetTPUPodState(m))
	defer current.Unref()
	assert.Same(t, earlier, current)
}

func TestAConfiguredAddressIsUsed(t *testing.T) {
	a := NewStandalone(testNetwork(t, "127.0.0.2:0"))
	assert.Contains(t, construct(t, a, newManager(t), newCache(t, 0)), "127.0.0.2:")
}

func TestEveryInterfaceIsReportedAsTheHostsName(t *testing.T) {
	address, port := dialable("0.0.0.0:7000")
	assert.Equal(t, testkit.Must(os.Hostname())+":7000", address)
	assert.Equal(t, 7000, port)
}

func TestThePortIsAlwaysGivenBack(t *testing.T) {
	cache := newCache(t, 0)
	for name, end := range map[string]func(a *Standalone, port int){
		"with no service": func(a *Standalone, port int) { a.NewState(port, nil).Unref() },
		"with a service that never started": func(a *Standalone, port int) {
			a.NewState(port, testkit.Must(a.NewCacheService(cache))).Unref()
		},
		"after bad device counts": func(a *Standalone, _ int) {
			testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(a.ConstructTpuPodState(newManager(t), []int32{-1}, cache)))
		},
		"after no device counts": func(a *Standalone, _ int) {
			testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(a.ConstructTpuPodState(newManager(t), nil, cache)))
		},
		"with no manager": func(a *Standalone, _ int) {
			testkit.RequireCode(t, status.Internal, testkit.ErrOf(a.ConstructTpuPodState(nil, []int32{1}, cache)))
		},
	} {
		a := newStandalone(t)
		address, port, err := a.GetServerAddressAndPort()
		require.NoError(t, err)
		a.NewState(-1, nil).Unref()
		assert.True(t, isBound(address), "a negative port gives nothing back")
		end(a, port)
		assert.False(t, isBound(address), name)
	}
}

func TestShutdownIsFalseForAServiceThatNeverStarted(t *testing.T) {
	service := testkit.Must(newStandalone(t).NewCacheService(newCache(t, 0)))
	assert.False(t, service.Shutdown(t.Context()))
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(service.Start()))
}

// halfRead starts a service, and a fetch from it that has read nothing yet.
func halfRead(t *testing.T, code []byte) (*CacheService, remoteLease) {
	cache := newCache(t, 0)
	put(t, cache, "k", string(code))
	service := testkit.Must(newStandalone(t).NewCacheService(cache))
	peer := testkit.Must(rpctest.NewHub(t, "tcp", rpctest.Options{}).Dial(t.Context(), testkit.Must(service.Start())))
	return service, openFetch(t, testkit.Must(peer.Session(t.Context())), "k:0")
}

func openFetch(t *testing.T, s *rpc.Session, protoKey string) remoteLease {
	d := testkit.Must(getMethod.Call(t.Context(), s, Query{ProtoKey: protoKey, Target: Main}))
	d.release()
	return remoteLease{s, d.lease}
}

func TestShutdownLetsAFetchFinish(t *testing.T) {
	code := testkit.RandomBytes(2 * pieceBytes)
	service, lease := halfRead(t, code)
	drained := start(func() (bool, error) { return service.Shutdown(t.Context()), nil })
	<-service.server.open.Done()

	got := make([]byte, len(code))
	require.NoError(t, lease.read(t.Context(), got))
	assert.Equal(t, code, got)
	lease.release()
	assert.True(t, testkit.Must(drained()))
}

func TestAShutdownThatTimesOutClosesConnectionsAndThePort(t *testing.T) {
	service, lease := halfRead(t, testkit.RandomBytes(2*pieceBytes))
	address := testkit.Must(service.Start())
	grace, stop := context.WithTimeout(t.Context(), time.Millisecond)
	defer stop()
	assert.False(t, service.Shutdown(grace))
	assert.False(t, isBound(address))
	<-lease.session.Context().Done()
}

func TestAStateGivesItsServiceTwentySeconds(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		a := NewStandalone(Network{})
		service := testkit.Must(a.NewCacheService(newCache(t, 0)))
		require.True(t, service.server.leases.enter(nil), "a call that never ends")
		start := time.Now()
		a.NewState(-1, service).Unref()
		assert.Equal(t, 20*time.Second, time.Since(start))
	})
}

func TestAStandaloneServerCannotBeJoined(t *testing.T) {
	address := construct(t, newStandalone(t), newManager(t), newCache(t, 0))
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(newNode(t, "tcp").Join(t.Context(), address, 0, time.Minute)))
}
