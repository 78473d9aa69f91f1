package mover

import (
	"encoding/binary"
	"iter"
	"slices"

	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// readMethod is the call of the streamed mover.
var readMethod = call.Method[readRequest, readReply]{Name: "kv.read", Request: codeReadRequest, Reply: codeReadReply, Repeatable: true}

// readRequest asks for runs of bytes under a grant. They stay packed, as there are thousands.
type readRequest struct {
	grantID uint64
	runs    wire.Writer
}

// run is an unbroken range of a region. On the wire it takes runBytes.
type run struct{ region, offset, size int }

const runBytes = 4 + 8 + 4

func (r *readRequest) add(region, offset, size int) {
	r.runs.U32(uint32(region))
	r.runs.U64(uint64(offset))
	r.runs.U32(uint32(size))
}

func (r readRequest) all() iter.Seq[run] {
	return func(yield func(run) bool) {
		le := binary.LittleEndian
		for packed := range slices.Chunk(r.runs, runBytes) {
			if !yield(run{int(le.Uint32(packed)), int(le.Uint64(packed[4:])), int(le.Uint32(packed[12:]))}) {
				return
			}
		}
	}
}

func codeReadRequest(c *call.Coder, r *readRequest) {
	count := len(r.runs) / runBytes
	call.U64(c, &r.grantID)
	call.Bounded(c, &count, "the number of runs in a read", 0, maxChunkRuns)
	call.Rest(c, &r.runs)
	if len(r.runs) != count*runBytes {
		c.Failf("a read of %d runs has %d bytes for them", count, len(r.runs))
	}
}

// readReply has no body. Its bytes are sent from inside the gate.
type readReply struct {
	pieces *fabric.Pieces
	gate   *memory.Gate
}

func codeReadReply(c *call.Coder, r *readReply) {
	if !c.Reading() {
		c.Message().Scatter, c.Message().Pieces = fabric.Scatter{Pieces: r.pieces.List, Gate: r.gate}, r.pieces
	}
}

// Granted is the memory that a grant lets a peer read.
type Granted interface {
	// Regions are all in the host, or all on one device.
	Regions() []memory.Region
	// Covers reports whether a range that lies inside a region may be read.
	Covers(region, offset, size int) bool
	// Gate closes once the grant is revoked.
	Gate() *memory.Gate
}

// ServeReads has a hub answer the streamed movers of its peers. find returns ErrRevoked
// unless the session has a valid grant of that id. It must not block.
func ServeReads(hub *rpc.Hub, find func(from *rpc.Session, grantID uint64) (*Peer, Granted, error)) {
	readMethod.Serve(hub, func(in *rpc.Incoming, request readRequest) error {
		peer, granted, err := find(in.Session, request.grantID)
		if err != nil {
			return err
		}
		size, err := request.check(granted)
		if err != nil {
			return err
		}
		if size > 0 && granted.Regions()[0].Device() != nil {
			go peer.serveStaged(in, request, granted, size)
			return nil
		}
		regions, pieces := granted.Regions(), fabric.NewPieces()
		for r := range request.all() {
			pieces.List = append(pieces.List, regions[r.region].Bytes()[r.offset:r.offset+r.size])
		}
		readMethod.Answer(in, readReply{pieces, granted.Gate()})
		return nil
	})
}

// check returns the size of a request that asks only for what is granted.
func (r readRequest) check(granted Granted) (total int, _ error) {
	regions := granted.Regions()
	for r := range r.all() {
		total += r.size
		switch {
		case total > maxChunkBytes:
			return 0, status.Errorf(status.ResourceExhausted, "a read asks for more than the limit of %d bytes", maxChunkBytes)
		case r.region >= len(regions) || r.size == 0 || r.offset < 0 || r.offset > regions[r.region].Len()-r.size:
			return 0, status.Errorf(status.OutOfRange, "%d bytes at offset %d of tensor %d lie outside the cache", r.size, r.offset, r.region)
		case !granted.Covers(r.region, r.offset, r.size):
			return 0, status.Errorf(status.PermissionDenied, "%d bytes at offset %d of tensor %d were not offered", r.size, r.offset, r.region)
		}
	}
	return total, nil
}
