package mover

import (
	"sync"

	"podlink/engine/internal/call"
	"podlink/engine/internal/random"
	"podlink/engine/memory"
)

// DeviceShare is regions of a device that peers on this host may read in place.
type DeviceShare struct {
	shareTicket
	regions []memory.Region
	gate    *memory.Gate
}

// shareTicket is what a peer gets of a DeviceShare.
type shareTicket struct {
	// id finds the share for a peer in the same process, which could not import it.
	id uint64
	// exported is for other processes. If it is empty, refusal says why.
	exported []byte
	refusal  string
}

// sharesHere has this process's shares, by id.
var sharesHere sync.Map

// ShareDevice returns nil unless the regions' device can share. The gate guards them.
// It calls the driver, which may block.
func ShareDevice(regions []memory.Region, gate *memory.Gate) *DeviceShare {
	device, ok := regions[0].Device().(memory.SharingDevice)
	if !ok {
		return nil
	}
	s := &DeviceShare{shareTicket{id: random.Uint64()}, regions, gate}
	var err error
	if s.exported, err = device.Export(regions); err != nil {
		s.refusal = err.Error()
	}
	sharesHere.Store(s.id, s)
	return s
}

// Close forgets the share, which may be nil.
func (s *DeviceShare) Close() {
	if s != nil {
		sharesHere.Delete(s.id)
	}
}

func codeShareTicket(c *call.Coder, t *shareTicket) {
	call.U64(c, &t.id)
	exported := string(t.exported) // a copy, since the ticket outlives its message
	call.Text(c, &exported)
	call.Text(c, &t.refusal)
	if c.Reading() {
		t.exported = []byte(exported)
	}
}
