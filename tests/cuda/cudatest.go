// Package cudatest loads and controls the stand-in for NVIDIA's driver, which standin/standin.h
// describes. The code under test then finds it as "libcuda.so.1".
//
// A process has one driver, so tests that use its controls must not run in parallel.
package cudatest

import (
	"os"
	"runtime"
	"sync"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
)

type functions struct {
	init       func(flags uint32) int32
	retain     func(context *uintptr, device int32) int32
	push       func(context uintptr) int32
	pop        func(context *uintptr) int32
	ordinal    func(device *int32, attribute int32, address memory.DeviceAddress) int32
	alloc      func(address *memory.DeviceAddress, size int) int32
	allocAsync func(address *memory.DeviceAddress, size int, stream uintptr) int32
	free       func(address memory.DeviceAddress) int32
	upload     func(to memory.DeviceAddress, from []byte, size int) int32
	download   func(to []byte, from memory.DeviceAddress, size int) int32
	newStream  func(stream *memory.DeviceStream, flags uint32) int32
	endStream  func(stream memory.DeviceStream) int32
	fill       func(to memory.DeviceAddress, value byte, size int, stream memory.DeviceStream) int32

	calls                                       func(name string) int
	fail                                        func(name string, code int32, count int) int
	stall, resume                               func(device int32)
	reset                                       func()
	events, pinnedBytes, imports, spinningWaits func() int
}

var load = sync.OnceValues(func() (*functions, error) {
	file, err := purego.Dlopen(os.Getenv("CUDA_STANDIN"), purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, err
	}
	f := &functions{}
	for name, function := range map[string]any{
		"cuInit": &f.init, "cuDevicePrimaryCtxRetain": &f.retain, "cuPointerGetAttribute": &f.ordinal,
		"cuCtxPushCurrent_v2": &f.push, "cuCtxPopCurrent_v2": &f.pop,
		"cuMemAlloc_v2": &f.alloc, "cuMemAllocAsync": &f.allocAsync, "cuMemFree_v2": &f.free,
		"cuMemcpyHtoD_v2": &f.upload, "cuMemcpyDtoH_v2": &f.download, "cuMemsetD8Async": &f.fill,
		"cuStreamCreate": &f.newStream, "cuStreamDestroy_v2": &f.endStream,
		"standin_calls": &f.calls, "standin_fail": &f.fail, "standin_reset": &f.reset,
		"standin_stall": &f.stall, "standin_resume": &f.resume,
		"standin_events": &f.events, "standin_pinned_bytes": &f.pinnedBytes,
		"standin_imports": &f.imports, "standin_spinning_waits": &f.spinningWaits,
	} {
		purego.RegisterLibFunc(function, file, name)
	}
	return f, nil
})

// Driver is a test's view of the stand-in. Its own calls are counted, and can be made to fail, too.
type Driver struct {
	t testing.TB
	f *functions
}

// Load loads the file that CUDA_STANDIN names, or skips the test. Stalls and failures end with
// the test, and its memory and streams are freed.
func Load(t testing.TB) *Driver {
	t.Helper()
	if os.Getenv("CUDA_STANDIN") == "" {
		t.Skip("needs the stand-in for the CUDA driver: run `make test-devices`")
	}
	f, err := load()
	require.NoError(t, err)
	t.Cleanup(f.reset)
	return &Driver{t, f}
}

// on makes a call in a device's context, and leaves the thread as it was.
func (d *Driver) on(device int, what string, call func() int32) {
	d.t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var context uintptr
	require.Zero(d.t, d.f.init(0), "cuInit")
	require.Zero(d.t, d.f.retain(&context, int32(device)), "retain the context of device %d", device)
	require.Zero(d.t, d.f.push(context), "push the context of device %d", device)
	defer d.f.pop(&context)
	require.Zero(d.t, call(), "%s on device %d", what, device)
}

// atEnd gives something back. It ends stalls first, since freeing waits for the device.
func (d *Driver) atEnd(device int, what string, call func() int32) {
	d.t.Cleanup(func() {
		d.f.reset()
		d.on(device, what, call)
	})
}

func (d *Driver) deviceOf(address memory.DeviceAddress) int {
	d.t.Helper()
	const deviceOrdinal = 9
	var device int32
	require.Zero(d.t, d.f.ordinal(&device, deviceOrdinal, address), "find the device of %#x", address)
	return int(device)
}

// Alloc returns device memory that is full of garbage.
func (d *Driver) Alloc(device, size int) (address memory.DeviceAddress) {
	d.t.Helper()
	d.on(device, "allocate", func() int32 { return d.f.alloc(&address, size) })
	d.atEnd(device, "free", func() int32 { return d.f.free(address) })
	return address
}

// AllocUnshareable is Alloc for memory that IPC cannot export.
func (d *Driver) AllocUnshareable(device, size int) (address memory.DeviceAddress) {
	d.t.Helper()
	d.on(device, "allocate", func() int32 { return d.f.allocAsync(&address, size, 0) })
	d.atEnd(device, "free", func() int32 { return d.f.free(address) })
	return address
}

// Read returns device memory as it is now. It waits only for the default stream.
func (d *Driver) Read(from memory.DeviceAddress, size int) []byte {
	d.t.Helper()
	data := make([]byte, size)
	d.on(d.deviceOf(from), "read", func() int32 { return d.f.download(data, from, size) })
	return data
}

// Write is the opposite of Read.
func (d *Driver) Write(to memory.DeviceAddress, data []byte) {
	d.t.Helper()
	d.on(d.deviceOf(to), "write", func() int32 { return d.f.upload(to, data, len(data)) })
}

// Stream returns a new stream, such as the host would have.
func (d *Driver) Stream(device int) (stream memory.DeviceStream) {
	d.t.Helper()
	const nonBlocking = 1
	d.on(device, "create a stream", func() int32 { return d.f.newStream(&stream, nonBlocking) })
	d.atEnd(device, "destroy a stream", func() int32 { return d.f.endStream(stream) })
	return stream
}

// Fill queues the setting of size bytes, and does not wait.
func (d *Driver) Fill(stream memory.DeviceStream, to memory.DeviceAddress, size int, value byte) {
	d.t.Helper()
	d.on(d.deviceOf(to), "fill", func() int32 { return d.f.fill(to, value, size, stream) })
}

// Calls tells how often this process has called a symbol, such as "cuMemAlloc_v2".
func (d *Driver) Calls(symbol string) int {
	d.t.Helper()
	calls := d.f.calls(symbol)
	require.GreaterOrEqual(d.t, calls, 0, "the stand-in has no %s", symbol)
	return calls
}

// Fail makes a symbol's next count calls return code.
func (d *Driver) Fail(symbol string, code, count int) {
	d.t.Helper()
	require.Zero(d.t, d.f.fail(symbol, int32(code), count), "the stand-in has no %s", symbol)
}

// Stall holds back all of a device's streams but its default one.
func (d *Driver) Stall(device int) (resume func()) {
	d.f.stall(int32(device))
	return func() { d.f.resume(int32(device)) }
}

// Events counts the events that have not been destroyed.
func (d *Driver) Events() int { return d.f.events() }

// PinnedBytes counts the pinned memory that has not been freed.
func (d *Driver) PinnedBytes() int { return d.f.pinnedBytes() }

// Imports counts the openings of IPC handles that have not been closed.
func (d *Driver) Imports() int { return d.f.imports() }

// SpinningWaits counts the waits on events that lack blocking sync.
func (d *Driver) SpinningWaits() int { return d.f.spinningWaits() }
