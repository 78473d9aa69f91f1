package cuda

import (
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// An export is this text, the handles of the allocations, and for each region the
// index of its allocation and its offset in there.
const exportKind = "cuda"

// Export is as in memory.SharingDevice.
func (d *Device) Export(regions []memory.Region) ([]byte, error) {
	var handles, places wire.Writer
	indexes := map[allocation]int{}
	err := d.inContext(func() error {
		for _, region := range regions {
			address := region.Span(0, region.Len(), 1, 0).Address
			a, err := allocationAt(address)
			if capable, _ := attribute(address, pointerIPCCapable); err != nil || capable == 0 || a.bytesFrom(address) < region.Len() {
				return status.Errorf(status.FailedPrecondition,
					"CUDA IPC shares only memory from cudaMalloc; in PyTorch, turn off expandable_segments and the cudaMallocAsync back end")
			}
			if _, known := indexes[a]; !known {
				var handle ipcHandle
				if err := call(cuIpcGetMemHandle, uintptr(unsafe.Pointer(&handle)), uintptr(a.base)); err != nil {
					return err
				}
				handles.Raw(handle.bytes[:])
				indexes[a] = len(indexes)
			}
			places.Count(indexes[a])
			places.U64(uint64(address - a.base))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	var w wire.Writer
	w.Text(exportKind)
	w.Count(len(indexes))
	w.Raw(handles)
	w.Raw(places)
	return w, nil
}

// Import is as in memory.SharingDevice. The memory may be another GPU's, if this one can reach that.
func (d *Device) Import(exported []byte, count, size int) (regions []memory.Region, release func(), _ error) {
	r := wire.NewReader(exported)
	if kind := r.Text(); kind != exportKind {
		return nil, nil, status.Errorf(status.FailedPrecondition, "the memory is on a device of kind %.20q, which %s cannot read", kind, d)
	}
	var opened []allocation
	closeAll := func() error {
		for _, a := range opened {
			_ = try(cuIpcCloseMemHandle, uintptr(a.base))
		}
		return nil
	}
	release = func() { _ = d.blocking(closeAll) } // it fails only once CUDA is ruined
	err := d.blocking(func() (err error) {
		opened, err = openAll(r)
		return err
	})
	if err == nil {
		regions, err = d.readRegions(r, opened, count, size)
	}
	if err != nil {
		release()
		return nil, nil, err
	}
	return regions, release, nil
}

// openAll needs the context. Even if it fails, it returns what must be closed. The driver
// counts how often a handle is open, so caches may share an allocation.
func openAll(r *wire.Reader) (opened []allocation, _ error) {
	for range r.Count(ipcHandleBytes) {
		var base uint64
		handle := ipcHandle{[ipcHandleBytes]byte(r.Raw(ipcHandleBytes))}
		if err := result(driver.ipcOpen(&base, handle, ipcLazyEnablePeerAccess)).of(cuIpcOpenMemHandle); err != nil {
			return opened, status.Errorf(status.Unavailable, "%w; both processes must see the owner's GPU, and the reader's GPU must have peer access to it", err)
		}
		a, err := allocationAt(memory.DeviceAddress(base))
		opened = append(opened, allocation{memory.DeviceAddress(base), a.bytesFrom(memory.DeviceAddress(base))})
		if err != nil {
			return opened, err
		}
	}
	return opened, r.Err()
}

func (d *Device) readRegions(r *wire.Reader, opened []allocation, count, size int) ([]memory.Region, error) {
	regions := make([]memory.Region, count)
	for i := range regions {
		index, offset := int(r.U32()), r.U64()
		if index >= len(opened) || opened[index].size < size || offset > uint64(opened[index].size-size) {
			r.Failf("tensor %d lies outside the memory that the peer has shared", i)
			break
		}
		regions[i] = memory.DeviceRegion(d, opened[index].base+memory.DeviceAddress(offset), size)
	}
	return regions, r.Finish()
}
