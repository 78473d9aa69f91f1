package mover

import (
	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
)

// readMethod is the call of the streamed mover.
var readMethod = call.Method[readRequest, readReply]{Name: "kv.read", Request: codeReadRequest, Reply: codeReadReply, Repeatable: true}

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
		for w := range request.all() {
			pieces.List = Place{w.region, w.offset, w.stride}.appendRuns(pieces.List, regions, w.size, w.count)
		}
		readMethod.Answer(in, readReply{pieces, granted.Gate()})
		return nil
	})
}
