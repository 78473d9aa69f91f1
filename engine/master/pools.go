package master

import (
	"context"
	"sync"

	"podlink/engine/memory"
	"podlink/engine/rpc"
)

// pools maps a *rpc.Session to its *memory.Pool. Each peer has its own pool, or it
// could read the values that were meant for another.
var pools sync.Map

// PoolFor returns the memory from which values reach a peer without a copy, or nil.
func PoolFor(peer *rpc.Peer) *memory.Pool { return poolOf(peer.Current()) }

// ReplyPool is PoolFor for the peer whose request ctx serves, if there is one.
func ReplyPool(ctx context.Context) *memory.Pool {
	session, _ := ctx.Value(callerKey{}).(*rpc.Session)
	return poolOf(session)
}

// ForPeer reports whether ctx serves a peer's request. The values of its reply
// may then be sent again later, so they must not change.
func ForPeer(ctx context.Context) bool { return ctx.Value(callerKey{}) != nil }

func poolOf(session *rpc.Session) *memory.Pool {
	if session == nil || !session.Info().Lends {
		return nil
	}
	pool, known := pools.Load(session)
	if !known {
		if pool, known = pools.LoadOrStore(session, memory.NewSharedPool()); !known {
			context.AfterFunc(session.Context(), func() {
				pools.Delete(session)
				pool.(*memory.Pool).Close()
			})
		}
	}
	return pool.(*memory.Pool)
}
