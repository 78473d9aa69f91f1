package hccl

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

func TestStructuresHaveTheVendorsLayout(t *testing.T) {
	address := toRawAddress(netip.MustParseAddrPort("10.0.0.1:26000"))
	want := [32]byte{4: 10, 7: 1, 8: 0x90, 9: 0x65}
	assert.Equal(t, want[:], unsafe.Slice((*byte)(unsafe.Pointer(&address)), unsafe.Sizeof(address)))
	assert.Equal(t, []uintptr{20, 8}, []uintptr{unsafe.Sizeof(rawStatus{}), unsafe.Offsetof(rawStatus{}.failure)})
}

func compileLibrary(t *testing.T, source string) string {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "library.c"), []byte(source), 0o600))
	_, err := hccltest.Compile(dir, filepath.Join(dir, "library.c"))
	require.NoError(t, err)
	return filepath.Join(dir, "output.so")
}

func TestMissingFileOrSymbolIsNamed(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "absent.so")
	_, err := New(Config{Library: absent}).Listen("127.0.0.1:0")
	assert.Equal(t, status.FailedPrecondition, status.CodeOf(err))
	assert.ErrorContains(t, err, absent)

	var source strings.Builder
	for fn, symbol := range symbols {
		if function(fn) != fnImrecvScatter {
			fmt.Fprintf(&source, "int %s(void) { return 0; }\n", symbol)
		}
	}
	assert.ErrorContains(t, New(Config{Library: compileLibrary(t, source.String())}).Load(), "no symbol HcclRawImrecvScatter")
}

func TestEveryResultHasItsName(t *testing.T) {
	for r, name := range map[result]string{
		1: "HCCL_E_PARA", 22: "HCCL_E_SUSPENDING", 23: "HCCL_E_OPRETRY_FAIL", 24: "HCCL_E_OOM", 1041: "HCCL_E_IN_STATUS", 25: "HCCL result 25",
	} {
		assert.EqualError(t, r, name)
	}
}

func TestVariableThatTheHostSetsLateNamesTheLibrary(t *testing.T) {
	var (
		setenv   func(name, value string, overwrite int32) int32
		unsetenv func(name string) int32
	)
	purego.RegisterLibFunc(&setenv, purego.RTLD_DEFAULT, "setenv")
	purego.RegisterLibFunc(&unsetenv, purego.RTLD_DEFAULT, "unsetenv")
	require.Zero(t, setenv(LibraryVariable, hccltest.New(t, hccltest.Solo).Library, 1))
	defer unsetenv(LibraryVariable)
	assert.NoError(t, New(Config{}).Load())
}

func TestVendorsSignalHandlerIsMovedToTheSignalStack(t *testing.T) {
	before := signalActions()[unix.SIGUSR2]
	defer sigaction(int(unix.SIGUSR2), &before, nil)
	_ = New(Config{Library: compileLibrary(t, `
#define _GNU_SOURCE
#include <signal.h>
static void handler(int number) { (void)number; }
__attribute__((constructor)) static void install(void) { signal(SIGUSR2, handler); }
`)}).Load()
	after := signalActions()[unix.SIGUSR2]
	assert.NotEqual(t, before.handler, after.handler)
	assert.NotZero(t, after.flags&saOnStack)
}

func TestBuildsForArm64(t *testing.T) {
	build := exec.CommandContext(t.Context(), "go", "build", ".")
	build.Env = append(os.Environ(), "GOARCH=arm64", "CGO_ENABLED=0")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func TestAddressesThatCannotWorkAreRefused(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	for address, want := range map[string]string{
		"0.0.0.0:1": "the very IP", "[::1]:1": "only IPv4", "nonsense": "host:port", "192.0.2.1:1": "no authentication",
	} {
		_, err := s.Listen(address)
		assert.ErrorContains(t, err, want)
	}
	_, err := s.Dial(t.Context(), fabric.Route{Remote: "192.0.2.1:1"})
	assert.ErrorContains(t, err, "address of the local device")
	_, err = newSide(t, hccltest.Solo, Config{Native: true}).Listen("192.0.2.1:1")
	assert.ErrorContains(t, err, "needs a secret")
}

func TestDialBindsTheIPThatTheFabricListensOn(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	_, err := s.Listen(" tcp://127.0.0.9:7000")
	require.NoError(t, err)
	conn, err := s.Dial(t.Context(), fabric.Route{Remote: "localhost:7001"})
	require.NoError(t, err)
	assert.Equal(t, "127.0.0.9:0 127.0.0.1:7001", fmt.Sprint(conn.Info().Local, conn.Info().Remote))
	_, err = s.Dial(t.Context(), fabric.Route{Remote: "127.0.0.1:7002"})
	assert.ErrorContains(t, err, "one connection to each IP")
}

func TestProcessHolds512Connections(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	for i := range 513 {
		_, err := s.Dial(t.Context(), fabric.Route{Remote: fmt.Sprintf("127.0.%d.%d:1", 1+i/256, i%256)})
		if i < 512 {
			require.NoError(t, err)
		} else {
			assert.Equal(t, status.ResourceExhausted, status.CodeOf(err))
		}
	}
}

func TestOpenThatGivesNoHandleIsAFailureWithNothingToClose(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	for _, rule := range []string{"open * 0 null", "open * 0 20"} {
		s.device.Script(rule)
		_, err := s.Dial(t.Context(), fabric.Route{Remote: "127.0.0.1:1"})
		assert.ErrorContains(t, err, "HcclRawOpen")
		assert.Empty(t, s.device.Events())
	}
}

func TestDialWaitsForAListenerThatStartsLate(t *testing.T) {
	network := hccltest.NewNetwork()
	client, server := newSide(t, network, Config{}), newSide(t, network, Config{})
	route := fabric.Route{Remote: "127.0.0.1:7000"}
	_, err := client.Dial(testkit.Within(t, 10*time.Millisecond), route)
	require.Equal(t, status.DeadlineExceeded, status.CodeOf(err))
	dialed := make(chan error)
	go func() {
		_, err := client.Dial(testkit.Within(t, testkit.Timeout), route)
		dialed <- err
	}()
	testkit.Eventually(t, func() bool { return len(client.device.State()["open"]) == 1 })
	_, err = server.Listen(route.Remote)
	require.NoError(t, err)
	assert.NoError(t, testkit.Receive(t, dialed))
}

func TestListenRetriesAgainAndClosesOnFailure(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	for _, rule := range []string{"bind * 0 20 12", "listen * 0 20"} {
		s.device.Script(rule)
		_, err := s.Listen("127.0.0.1:7000")
		require.Error(t, err)
		assert.Empty(t, s.device.State()["open"])
	}
	s.device.Script("bind * 0 20 20 0", "listen * 0 11 0")
	listener, err := s.Listen("127.0.0.1:0")
	require.NoError(t, err, "a port that is taken is drawn again")
	assert.Equal(t, []string{listener.Address()}, s.device.State()["listening"])
	require.NoError(t, listener.Close())
	require.NoError(t, listener.Close())
	_, err = listener.Accept()
	assert.ErrorIs(t, err, fabric.ErrClosed)
}

func TestListenerIsRebuiltAfterAnErrorAndConnectionsSurvive(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	listener, err := s.Listen("127.0.0.1:7000")
	require.NoError(t, err)
	s.device.Arrive("127.0.0.2")
	first, err := listener.Accept()
	require.NoError(t, err)

	s.device.Script("accept * 0 11 0", "open * 0 3 0", "bind * 0 20 12 0")
	s.device.Arrive("127.0.0.3")
	second, err := listener.Accept()
	require.NoError(t, err)
	assert.Equal(t, "127.0.0.3:0", second.Info().Remote.String())
	assert.Equal(t, []string{"listener true", "unconnected true"}, s.device.Events()["closed"])
	assert.NoError(t, testkit.Receive(t, send(first, fabric.Scatter{})))
}

func TestRegistrationIsUndoneOnceAndIsOptional(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	block, err := memory.Alloc(12345)
	require.NoError(t, err)
	defer block.Release()
	unregister, err := s.Register(block.Bytes())
	require.NoError(t, err)
	assert.Equal(t, []string{"12345"}, s.device.State()["registered"])
	require.NoError(t, unregister())
	require.NoError(t, unregister())

	s.device.Script("register * 0 3")
	conn, err := s.Dial(t.Context(), fabric.Route{Remote: "127.0.0.1:1"})
	require.NoError(t, err)
	assert.NoError(t, testkit.Receive(t, send(conn, whole([]byte{1}, nil))))

	destinations, outcomes := receiveInto(t, conn)
	data, room := testkit.RandomBytes(1000), s.zeros(t, 1000)
	destinations <- cut(room, 2)
	s.device.Inject(soloPeer, data)
	require.NoError(t, testkit.Receive(t, outcomes))
	assert.Equal(t, data, room)
	assert.Empty(t, s.device.State()["leftover"], "nothing is scattered into memory that is not registered")
}
