package cuda

import (
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// DeviceOf returns the GPU in whose memory size bytes at an address lie. It checks all of
// them, because one stray access ruins CUDA for the whole process.
func DeviceOf(address memory.DeviceAddress, size int) (*Device, error) {
	if err := start(); err != nil {
		return nil, err
	}
	kind, err := attribute(address, pointerMemoryType)
	if err != nil || kind != memoryTypeDevice {
		return nil, status.Errorf(status.InvalidArgument, "address %#x is not in the memory of a GPU", address)
	}
	index, err := attribute(address, pointerDeviceOrdinal)
	if err != nil {
		return nil, err
	}
	d, err := Open(int(index))
	if err == nil {
		err = d.inContext(func() error { return d.checkMapped(address, size) })
	}
	if err != nil {
		return nil, err
	}
	return d, nil
}

// attribute reads an attribute of up to 64 bits.
func attribute(address memory.DeviceAddress, which uintptr) (value uint64, _ error) {
	err := call(cuPointerGetAttribute, uintptr(unsafe.Pointer(&value)), which, uintptr(address))
	return value, err
}

// checkMapped needs the context. Memory that grows on demand is mapped in many pieces.
func (d *Device) checkMapped(address memory.DeviceAddress, size int) error {
	// Memory from a pool, or mapped by hand, has no context.
	if owner, err := attribute(address, pointerContext); err == nil && owner != 0 && uintptr(owner) != d.context {
		return status.Errorf(status.InvalidArgument, "address %#x belongs to another context than the primary one of %s", address, d)
	}
	for mapped := 0; mapped < size; {
		next := address + memory.DeviceAddress(mapped)
		a, err := allocationAt(next)
		if index, _ := attribute(next, pointerDeviceOrdinal); err != nil || a.size == 0 || int(index) != d.index {
			return status.Errorf(status.InvalidArgument, "only %d of the %d bytes at address %#x are allocated on %s", mapped, size, address, d)
		}
		mapped += a.bytesFrom(next)
	}
	return nil
}

// allocation is a range that the driver gave out at once. A framework cuts many tensors from one.
type allocation struct {
	base memory.DeviceAddress
	size int
}

// allocationAt needs the context.
func allocationAt(address memory.DeviceAddress) (a allocation, _ error) {
	err := call(cuMemGetAddressRange, uintptr(unsafe.Pointer(&a.base)), uintptr(unsafe.Pointer(&a.size)), uintptr(address))
	return a, err
}

func (a allocation) bytesFrom(address memory.DeviceAddress) int { return a.size - int(address-a.base) }
