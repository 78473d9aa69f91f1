// Package hccltest builds and controls the stand-in for the vendor's HCCL library.
// The code under test loads it through purego, as it would the real one.
package hccltest

import (
	"cmp"
	"context"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Solo is the network without peers, on which the test plays the clients.
const Solo = "solo"

//go:embed standin
var sources embed.FS

var compiled = sync.OnceValues(func() ([]byte, error) {
	dir, err := os.MkdirTemp("", "standin")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := os.CopyFS(dir, sources); err != nil {
		return nil, err
	}
	files, _ := filepath.Glob(filepath.Join(dir, "standin", "*.c"))
	return Compile(dir, append(files, "-fvisibility=hidden", "-pthread")...)
})

// Compile builds a shared library in dir, and returns its contents.
func Compile(dir string, arguments ...string) ([]byte, error) {
	output := filepath.Join(dir, "output.so")
	command := append(strings.Fields(cmp.Or(os.Getenv("CC"), "cc")), "-std=c11", "-O1", "-shared", "-fPIC", "-o", output)
	if text, err := exec.CommandContext(context.Background(), command[0], append(command[1:], arguments...)...).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compile: %w\n%s", err, text)
	}
	return os.ReadFile(output)
}

var networks atomic.Int64

// NewNetwork returns the name of a network that no other test is on.
func NewNetwork() string { return fmt.Sprintf("go-%d-%d", os.Getpid(), networks.Add(1)) }

// Device is one loaded copy of the stand-in. It has its own connections, limits and
// script, as another process would.
type Device struct {
	// Library is the file to load.
	Library string

	t      testing.TB
	join   func(string)
	script func(string) int32
	events func([]byte, uintptr) uintptr
	state  func([]byte, uintptr) uintptr
	arrive func(string) int32
	inject func(string, []byte, uintptr) int32
}

// New loads a device on a network. The test fails if, at its end, the device has
// misuse to report, anything open, or a registration that could have been undone.
func New(t testing.TB, network string) *Device {
	t.Helper()
	contents, err := compiled()
	require.NoError(t, err)
	d := &Device{Library: filepath.Join(t.TempDir(), "libhccd.so"), t: t}
	require.NoError(t, os.WriteFile(d.Library, contents, 0o700))
	file, err := purego.Dlopen(d.Library, purego.RTLD_NOW|purego.RTLD_LOCAL)
	require.NoError(t, err)
	for name, function := range map[string]any{
		"StandinJoin": &d.join, "StandinScript": &d.script, "StandinEvents": &d.events,
		"StandinState": &d.state, "StandinArrive": &d.arrive, "StandinInject": &d.inject,
	} {
		purego.RegisterLibFunc(function, file, name)
	}
	d.Join(network)
	t.Cleanup(func() {
		assert.Empty(t, d.Events()["misuse"], "misuse of HCCL")
		state := d.State()
		delete(state, "used")
		delete(state, "leftover")
		assert.Empty(t, state, "left behind in HCCL")
	})
	return d
}

// Join moves the device to another network. Its connections and listeners stay.
func (d *Device) Join(network string) { d.join(network) }

// Script replaces the scripted results, and starts the recording of events. Each
// rule is "CALL PEER PORT VALUE...", as standin.h describes.
func (d *Device) Script(rules ...string) {
	d.t.Helper()
	require.Zero(d.t, d.script(strings.Join(rules, "\n")), "the number of a bad rule in %q", rules)
}

// Report maps the first word of each line to the rest of those lines, in order.
type Report map[string][]string

func readReport(read func([]byte, uintptr) uintptr) Report {
	text := make([]byte, 1<<20)
	report := Report{}
	for line := range strings.Lines(string(text[:read(text, uintptr(len(text)))])) {
		kind, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		report[kind] = append(report[kind], rest)
	}
	return report
}

// Events returns what has happened since its last call: "bound", "dialed", "sent",
// "received", "closed" and "misuse".
func (d *Device) Events() Report { return readReport(d.events) }

// State returns what is "open", "listening", "unread", "registered", "used" and "leftover".
func (d *Device) State() Report { return readReport(d.state) }

// Arrive makes a client connect, on the Solo network.
func (d *Device) Arrive(peerIP string) {
	d.t.Helper()
	require.Zero(d.t, d.arrive(peerIP), "connect from %s", peerIP)
}

// Inject makes a peer send a message, on the Solo network.
func (d *Device) Inject(peerIP string, data []byte) {
	d.t.Helper()
	require.Zero(d.t, d.inject(peerIP, data, uintptr(len(data))), "send from %s", peerIP)
}
