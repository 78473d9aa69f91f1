package mover

import (
	"unsafe"

	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
)

// Export is what an owner tells a peer so that it can read some regions by itself.
// The zero value leaves it to ask for the bytes.
type Export struct {
	// These are addresses in the owner's process.
	table     uintptr
	addresses []uintptr
	// lent is the grant table, and then the memory around the regions if that is lent too.
	lent []memory.Buffer
	// ticket takes the place of the addresses if the regions are on a device.
	ticket *shareTicket
}

// NewExport describes regions to a peer. shared, unless it is empty, is memory that the
// peer may map, and starts with the first region. The export has references of its own.
func NewExport(to *rpc.Session, table *GrantTable, regions []memory.Region, shared memory.Buffer) Export {
	if !to.Info().Lends || regions[0].Device() != nil {
		return Export{}
	}
	e := Export{table: addressOf(table.memory.Bytes()), addresses: make([]uintptr, len(regions)), lent: []memory.Buffer{table.memory.Retain()}}
	for i, region := range regions {
		e.addresses[i] = addressOf(region.Bytes())
	}
	if shared.Len() > 0 {
		e.lent = append(e.lent, shared.Retain())
	}
	return e
}

// NewDeviceExport is NewExport for a device's regions. If it reports true, the peer may
// import them, and they must not be freed until it has closed its source.
func NewDeviceExport(to *rpc.Session, table *GrantTable, share *DeviceShare) (Export, bool) {
	if !to.Info().Lends || !to.Has(rpc.FeatureDeviceShare) {
		return Export{}, false
	}
	return Export{lent: []memory.Buffer{table.memory.Retain()}, ticket: &share.shareTicket}, true
}

// Release drops the export's references.
func (e Export) Release() { memory.ReleaseAll(e.lent) }

// CodeExport is the layout of the export of that many regions. It ends the record and
// takes all of the message's buffers, and its method must set Follow.
func CodeExport(c *call.Coder, e *Export, regions int) {
	nearby := e.addresses != nil
	call.Bool(c, &nearby)
	if nearby {
		call.U64(c, &e.table)
		if c.Reading() && c.Err() == nil {
			e.addresses = make([]uintptr, regions)
		}
		for i := range e.addresses {
			call.U64(c, &e.addresses[i])
		}
	}
	if call.Optional(c, e.ticket != nil) {
		if c.Reading() {
			e.ticket = new(shareTicket)
		}
		codeShareTicket(c, e.ticket)
	}
	c.Message().LendOnly = nearby || e.ticket != nil
	call.Buffers(c, &e.lent)
}

// grantTable returns the owner's table, or nil if it is not mapped here.
func (e Export) grantTable() []byte {
	if len(e.lent) == 0 || e.lent[0].Len() != tableBytes || addressOf(e.lent[0].Bytes())%slotBytes != 0 {
		return nil
	}
	return e.lent[0].Bytes()
}

// mappedRegions returns the owner's regions, each of size bytes, or nil if they are not mapped here.
func (e Export) mappedRegions(size int) []memory.Region {
	if len(e.lent) < 2 || e.lent[1].Len() < size {
		return nil
	}
	shared, regions := e.lent[1], make([]memory.Region, len(e.addresses))
	for i, address := range e.addresses {
		offset := address - e.addresses[0]
		if offset > uintptr(shared.Len()-size) {
			return nil
		}
		regions[i] = memory.HostRegion(shared.Slice(int(offset), size).Bytes())
	}
	return regions
}

func addressOf(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }
