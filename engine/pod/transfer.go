package pod

import (
	"context"

	"podlink/engine/fabric"
	"podlink/engine/internal/mover"
	"podlink/engine/memory"
	"podlink/engine/rpc"
)

// A large program moves as one call for each piece. Other calls can then go in
// between, and a broken connection costs only the pieces that were on the wire.
const (
	pieceBytes     = 1 << 20
	piecesInFlight = 8
)

func pieceCount(size int) int { return (size + pieceBytes - 1) / pieceBytes }

// piece returns part of data, behind a gate. index must be below the piece count.
func piece(data []byte, index int, gate *memory.Gate) fabric.Scatter {
	start := index * pieceBytes
	return fabric.Scatter{Pieces: [][]byte{data[start:min(start+pieceBytes, len(data))]}, Gate: gate}
}

// remoteLease is a lease as the client sees it. The zero value is no lease.
type remoteLease struct {
	session *rpc.Session
	id      uint64
}

func (l remoteLease) record(number int) leaseRecord {
	return leaseRecord{lease: l.id, number: uint64(number)}
}

// release does not wait. If the call is lost, so is the session, which ends the lease too.
func (l remoteLease) release() {
	if l.id != 0 {
		releaseMethod.Post(l.session, l.record(0))
	}
}

// read copies the leased program into data.
func (l remoteLease) read(ctx context.Context, data []byte) error {
	return l.movePieces(ctx, data, func(index int, piece fabric.Scatter) (rpc.Request, error) {
		request, err := readMethod.Prepare(l.session, l.record(index))
		request.Into = piece
		return request, err
	})
}

// write copies data into the leased room.
func (l remoteLease) write(ctx context.Context, data []byte) error {
	return l.movePieces(ctx, data, func(index int, piece fabric.Scatter) (rpc.Request, error) {
		return writeMethod.Prepare(l.session, writeRequest{l.record(index), piece})
	})
}

// movePieces makes one call for each piece of data. Once it has returned, data is not touched again.
func (l remoteLease) movePieces(ctx context.Context, data []byte, prepare func(int, fabric.Scatter) (rpc.Request, error)) error {
	gate := new(memory.Gate)
	defer gate.Close()
	return mover.InWindow(ctx, piecesInFlight, pieceCount(len(data)), func(ctx context.Context, index int) error {
		request, err := prepare(index, piece(data, index, gate))
		if err != nil {
			return err
		}
		reply, err := l.session.Call(ctx, request)
		reply.Release()
		return err
	})
}
