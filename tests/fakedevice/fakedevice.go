// Package fakedevice is a strict memory.Device for tests.
//
// Its addresses lie in PROT_NONE mappings, so code that treats one as a pointer crashes.
// Its copies run late, one after another, so a missing wait corrupts data.
package fakedevice

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"podlink/engine/memory"
	"podlink/tests/testkit"
)

const (
	// delay is how long a copy waits before it starts.
	delay = 300 * time.Microsecond
	// poison fills staging memory that has been given back.
	poison = 0xDD
)

// Device is the fake. Its methods may be called from any goroutine.
type Device struct {
	// stream is locked by the copy that runs, and by Stall.
	stream           sync.Mutex
	pending, staging atomic.Int64
	failure          atomic.Pointer[error]

	mu          sync.Mutex
	allocations map[memory.DeviceAddress][]byte
}

// New returns a device. At the end of the test, it must have all its staging memory back.
func New(t testing.TB) *Device {
	d := &Device{allocations: map[memory.DeviceAddress][]byte{}}
	t.Cleanup(func() {
		testkit.Eventually(t, func() bool { return d.Pending() == 0 && d.StagingBytes() == 0 }, "staging memory has leaked")
	})
	return d
}

// T is the part of a test that Alloc needs.
type T interface {
	require.TestingT
	Cleanup(func())
}

// Alloc returns zeros on the device, until the end of the test. contents is where the
// fake really keeps them, for the test alone to look at.
func (d *Device) Alloc(t T, size int) (address memory.DeviceAddress, contents []byte) {
	forbidden, err := unix.Mmap(-1, 0, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	backing, err := memory.Alloc(size)
	require.NoError(t, err)
	clear(backing.Bytes())
	address = memory.DeviceAddress(uintptr(unsafe.Pointer(&forbidden[0])))
	d.mu.Lock()
	defer d.mu.Unlock()
	d.allocations[address] = backing.Bytes()
	t.Cleanup(func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.allocations, address)
		backing.Release()
		require.NoError(t, unix.Munmap(forbidden))
	})
	return address, backing.Bytes()
}

// Stall keeps copies from running until resume is called, which may be repeated.
func (d *Device) Stall() (resume func()) {
	d.stream.Lock()
	return sync.OnceFunc(d.stream.Unlock)
}

// FailWith makes copies fail from now on, or with nil, succeed again.
func (d *Device) FailWith(err error) { d.failure.Store(&err) }

// Pending returns the number of copies that have been started and have not finished.
func (d *Device) Pending() int { return int(d.pending.Load()) }

// StagingBytes returns the staging memory that is in use.
func (d *Device) StagingBytes() int { return int(d.staging.Load()) }

// String is as in memory.Device.
func (d *Device) String() string { return "fake:0" }

// AllocStaging is as in memory.Device.
func (d *Device) AllocStaging(size int) (memory.Buffer, error) {
	buffer, err := memory.Alloc(size)
	if err != nil {
		return buffer, err
	}
	d.staging.Add(int64(size))
	return memory.Wrap(buffer.Bytes(), func() {
		data := buffer.Bytes()
		data[0] = poison
		for n := 1; n < size; n *= 2 {
			memory.Copy(data[n:], data[:n])
		}
		buffer.Release()
		d.staging.Add(-int64(size))
	}), nil
}

// Upload is as in memory.Device.
func (d *Device) Upload(to []memory.DeviceSpan, from []byte, done func(error)) {
	d.start(to, from, func(device, host []byte) { memory.Copy(device, host) }, done)
}

// Download is as in memory.Device.
func (d *Device) Download(to []byte, from []memory.DeviceSpan, done func(error)) {
	d.start(from, to, func(device, host []byte) { memory.Copy(host, device) }, done)
}

func (d *Device) start(spans []memory.DeviceSpan, host []byte, move func(device, host []byte), done func(error)) {
	d.pending.Add(1)
	time.AfterFunc(delay, func() {
		err := d.run(spans, host, move)
		d.pending.Add(-1)
		done(err)
	})
}

// run panics at a stray address or a wrong size, as they would ruin a real device.
func (d *Device) run(spans []memory.DeviceSpan, host []byte, move func(device, host []byte)) error {
	d.stream.Lock()
	defer d.stream.Unlock()
	if err := d.failure.Load(); err != nil && *err != nil {
		return *err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var base memory.DeviceAddress
	var contents []byte
	for _, span := range spans {
		if span.Address-base >= memory.DeviceAddress(len(contents)) {
			base, contents = d.allocationAt(span.Address)
		}
		for run := range span.Count {
			offset := int(span.Address-base) + run*span.Stride
			move(contents[offset:offset+span.Size], host[:span.Size:len(host)])
			host = host[span.Size:]
		}
	}
	if len(host) > 0 {
		panic(fmt.Sprintf("fakedevice: the host's side of a copy is %d bytes too long", len(host)))
	}
	return nil
}

func (d *Device) allocationAt(address memory.DeviceAddress) (base memory.DeviceAddress, contents []byte) {
	for base, contents := range d.allocations {
		if address-base < memory.DeviceAddress(len(contents)) {
			return base, contents
		}
	}
	panic(fmt.Sprintf("fakedevice: address %#x is not allocated", address))
}
