package pod

import (
	"context"
	"sync"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// A large program moves as one call for each piece. So other calls get their
// turn, and a broken connection costs only the pieces that were on the wire.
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

// remoteLease is a lease as its holder sees it.
type remoteLease struct {
	session *rpc.Session
	id      uint64
}

func (l remoteLease) request(method string, number int, err error) rpc.Request {
	return rpc.Request{Method: method, Message: rpc.Message{Body: leaseRecord{l.id, uint64(number), err}.encode()}}
}

// release does not wait. If the call is lost, so is the session, which ends the lease too.
func (l remoteLease) release() {
	if l.id != 0 {
		l.session.Start(l.request(methodRelease, 0, nil), func(reply rpc.Message, _ error) { reply.Release() })
	}
}

// call returns the body of a reply that has no payload.
func call(ctx context.Context, s *rpc.Session, request rpc.Request) ([]byte, error) {
	reply, err := s.Call(ctx, request)
	reply.Release()
	return reply.Body, err
}

// releaseLate gives up the lease in a reply that came after its caller had left.
func releaseLate(s *rpc.Session, leaseIn func(body []byte) uint64) func(rpc.Message) {
	return func(reply rpc.Message) {
		reply.Release()
		remoteLease{s, leaseIn(reply.Body)}.release()
	}
}

// movePieces reads the leased program into data, or writes data to the leased
// room. Once it has returned, data is not touched again.
func (l remoteLease) movePieces(ctx context.Context, method string, data []byte) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	gate := new(memory.Gate)
	defer gate.Close()

	var failure atomic.Pointer[error]
	fail := func(err error) {
		failure.CompareAndSwap(nil, &err)
		stop()
	}
	var next atomic.Int64
	var movers sync.WaitGroup
	count := pieceCount(len(data))
	for range min(count, piecesInFlight) {
		movers.Go(func() {
			defer status.Recover(fail)
			for index := int(next.Add(1) - 1); index < count; index = int(next.Add(1) - 1) {
				request := l.request(method, index, nil)
				if method == methodRead {
					request.Into = piece(data, index, gate)
				} else {
					request.Scatter = piece(data, index, gate)
				}
				if _, err := call(ctx, l.session, request); err != nil {
					fail(err)
					return
				}
			}
		})
	}
	movers.Wait()
	if err := failure.Load(); err != nil {
		return *err
	}
	return nil
}

// until returns a context that also ends with other, for the same cause.
func until(ctx, other context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	if other.Err() != nil {
		cancel(context.Cause(other))
	}
	unhook := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		unhook()
		cancel(nil)
	}
}
