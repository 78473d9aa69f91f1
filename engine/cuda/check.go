package cuda

import (
	"bytes"
	"cmp"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// Check sends scattered bytes to the GPU, across it and back, and describes the GPU if they arrive.
func (d *Device) Check() (description string, _ error) {
	const runBytes, runs = 4096, 64
	const size = runBytes * runs
	var room memory.DeviceAddress
	if err := d.inContext(func() error { return call(cuMemAlloc, uintptr(unsafe.Pointer(&room)), 3*size) }); err != nil {
		return "", err
	}
	defer func() { _ = d.blocking(func() error { return call(cuMemFree, uintptr(room)) }) }()
	staging, err := d.AllocStaging(2 * size)
	if err != nil {
		return "", err
	}
	defer staging.Release()

	sent, received := staging.Bytes()[:size], staging.Bytes()[size:]
	for i := range sent {
		sent[i], received[i] = byte(i%251), 0xFF
	}
	scattered := []memory.DeviceSpan{{Address: room, Size: runBytes, Count: runs, Stride: 2 * runBytes}}
	dense := []memory.DeviceSpan{{Address: room + 2*size, Size: runBytes, Count: runs, Stride: runBytes}}
	if err := cmp.Or(d.stage(scattered, sent, true), d.Copy(dense, scattered), d.stage(dense, received, false)); err != nil {
		return "", err
	}
	if !bytes.Equal(sent, received) {
		return "", status.Errorf(status.DataLoss, "the bytes that came back from %s are not those that were sent", d)
	}
	return d.describe()
}

func (d *Device) describe() (string, error) {
	name := make([]byte, 256)
	var version int32
	err := cmp.Or(
		call(cuDeviceGetName, uintptr(unsafe.Pointer(&name[0])), uintptr(len(name)), uintptr(d.handle)),
		call(cuDriverGetVersion, uintptr(unsafe.Pointer(&version))))
	return fmt.Sprintf("%s, CUDA %d.%d", unix.ByteSliceToString(name), version/1000, version%1000/10), err
}
