package main

// #include "podlink/master.h"
import "C"

import (
	"bytes"
	"runtime"
	"strings"
	"unsafe"

	"podlink/engine/master"
	"podlink/engine/memory"
)

// These functions read the host's structs of master.h. The view functions do not copy.

func viewSpan(in C.PodlinkSpan, name string) []byte { return hostBytes(in.data, in.size, name) }

// viewText is text without the copy, for the calls that keep none of their names.
func viewText(p *C.char, name string) string {
	start, n := unsafe.Pointer(required(p, name)), 0
	for *(*byte)(unsafe.Add(start, n)) != 0 {
		n++
	}
	return unsafe.String((*byte)(start), n)
}

func viewNames(in C.PodlinkNames, name string) []string {
	if in.count == 0 {
		return nil
	}
	if in.count > master.MaxNames {
		refuse("%s has %d names, but the limit is %d", name, in.count, master.MaxNames)
	}
	names := make([]string, in.count)
	for i, p := range array(in.names, in.count, name) {
		if p == nil {
			refuse("name %d of %s is NULL", i, name)
		}
		names[i] = viewText(p, name)
	}
	return names
}

func importNames(in C.PodlinkNames, name string) []string {
	names := viewNames(in, name)
	for i := range names {
		names[i] = strings.Clone(names[i])
	}
	return names
}

func viewSignature(in *C.PodlinkSignature) master.Signature {
	return master.Signature{Feeds: viewNames(in.feeds, "feeds"), Fetches: viewNames(in.fetches, "fetches"), Targets: viewNames(in.targets, "targets")}
}

func importPrepareRequest(in *C.PodlinkPrepareRequest) master.PrepareRequest {
	sizedInput(&in, "request")
	return master.PrepareRequest{
		Session: text(in.session_handle, "session_handle"), Signature: viewSignature(&in.signature),
		Options: viewSpan(in.options, "options"), RequestID: int64(in.request_id),
	}
}

func importStepResult(in *C.PodlinkStepResult, pool *memory.Pool) master.Result {
	values := importBatchList(&in.values, pool)
	var metadata []byte
	if err := attempt(func() error {
		metadata = bytes.Clone(viewSpan(in.metadata, "metadata"))
		return nil
	}); err != nil {
		master.ReleaseAll(values)
		panic(refusal{err})
	}
	return master.Result{Values: values, Metadata: metadata}
}

func importDevices(in *C.PodlinkDevice, count C.size_t, name string) (devices []master.Device) {
	if count > master.MaxNames {
		refuse("%s has %d devices, but the limit is %d", name, count, master.MaxNames)
	}
	for _, d := range array(in, count, name) {
		devices = append(devices, master.Device{Name: text(d.name, "a device's name"), Type: C.GoString(d._type), MemoryBytes: int64(d.memory_bytes)})
	}
	return devices
}

// recordRoom holds what the records for the host point to. A request's is
// released after its callback, and a response's is given away.
type recordRoom struct {
	buffers []memory.Buffer
	free    []byte
	values  C.PodlinkHandle
	pinner  *runtime.Pinner
	// function is kept for the next use of the room.
	function *C.PodlinkFunctionRequest
}

func roomFor[T any](r *recordRoom, n int) []T {
	var item T
	size := (n*int(unsafe.Sizeof(item)) + 7) &^ 7
	if size > len(r.free) {
		b, err := memory.Alloc(max(size, 512))
		check(err)
		r.buffers, r.free = append(r.buffers, b), b.Bytes()
	}
	taken := r.free[:size]
	r.free = r.free[size:]
	clear(taken)
	return unsafe.Slice((*T)(address(taken)), n)
}

func (r *recordRoom) release() {
	memory.ReleaseAll(r.buffers)
	releaseLent(r.values)
	if r.pinner != nil {
		r.pinner.Unpin()
	}
	r.buffers, r.free, r.values = nil, nil, 0
}

// giveAway returns one owner for the values and the rest.
func (r *recordRoom) giveAway() C.PodlinkHandle {
	switch {
	case len(r.buffers) == 0:
		return r.values
	case r.values == 0:
		return own(r.buffers...)
	}
	o := lockEntry(owners, r.values)
	defer o.Unlock()
	o.Value.buffers = append(o.Value.buffers, r.buffers...)
	return r.values
}

func (r *recordRoom) text(s string) *C.char {
	room := roomFor[byte](r, len(s)+1)
	copy(room, s)
	return (*C.char)(address(room))
}

func (r *recordRoom) copyOf(data []byte) C.PodlinkSpan {
	room := roomFor[byte](r, len(data))
	return C.PodlinkSpan{data: address(room), size: C.size_t(memory.Copy(room, data))}
}

// view pins data until the room is released, so it cannot serve a room that is given away.
func (r *recordRoom) view(data []byte) C.PodlinkSpan {
	if len(data) > 0 {
		if r.pinner == nil {
			r.pinner = new(runtime.Pinner)
		}
		r.pinner.Pin(&data[0])
	}
	return C.PodlinkSpan{data: address(data), size: C.size_t(len(data))}
}

func (r *recordRoom) names(names []string) C.PodlinkNames {
	list := roomFor[*C.char](r, len(names))
	for i, name := range names {
		list[i] = r.text(name)
	}
	return C.PodlinkNames{names: unsafe.SliceData(list), count: C.size_t(len(list))}
}

func (r *recordRoom) signature(s master.Signature) C.PodlinkSignature {
	return C.PodlinkSignature{feeds: r.names(s.Feeds), fetches: r.names(s.Fetches), targets: r.names(s.Targets)}
}

// take takes over the values' references. It may be called once for a room.
func (r *recordRoom) take(values []master.Value) C.PodlinkBatchList {
	if len(values) == 0 {
		return C.PodlinkBatchList{}
	}
	list := exportBatchList(values)
	r.values = list.owner
	return list
}

func (r *recordRoom) share(values []master.Value) C.PodlinkBatchList {
	for i := range values {
		values[i].Retain()
	}
	return r.take(values)
}

func (r *recordRoom) devices(devices []master.Device) (*C.PodlinkDevice, C.size_t) {
	list := roomFor[C.PodlinkDevice](r, len(devices))
	for i, d := range devices {
		list[i] = C.PodlinkDevice{name: r.text(d.Name), _type: r.text(d.Type), memory_bytes: C.int64_t(d.MemoryBytes)}
	}
	return unsafe.SliceData(list), C.size_t(len(list))
}

func (r *recordRoom) createRequest(q master.CreateSessionRequest) unsafe.Pointer {
	return unsafe.Pointer(&C.PodlinkCreateSessionRequest{
		struct_size: C.sizeof_PodlinkCreateSessionRequest,
		graph_def:   r.view(q.GraphDef), config: r.view(q.Config), cluster: r.view(q.Cluster),
		device_filters: r.names(q.DeviceFilters), target: r.text(q.Target),
	})
}

func (r *recordRoom) prepareRequest(q master.PrepareRequest) unsafe.Pointer {
	return unsafe.Pointer(&C.PodlinkPrepareRequest{
		struct_size:    C.sizeof_PodlinkPrepareRequest,
		session_handle: r.text(q.Session), signature: r.signature(q.Signature), options: r.view(q.Options), request_id: C.int64_t(q.RequestID),
	})
}

func (r *recordRoom) resetRequest(q master.ResetRequest) unsafe.Pointer {
	return unsafe.Pointer(&C.PodlinkResetRequest{
		struct_size: C.sizeof_PodlinkResetRequest, containers: r.names(q.Containers), device_filters: r.names(q.DeviceFilters),
	})
}
