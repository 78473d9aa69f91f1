package feed

import (
	"context"

	"podlink/engine/internal/call"
	"podlink/engine/rpc"
)

// evictDeadConsumers checks that the consumers which a newcomer would meet are alive, and removes those
// that are not. Ranks that restart come back long before their old sessions have timed out.
func (f *Feed) evictDeadConsumers(ctx context.Context, from *rpc.Session, m *opening) {
	for {
		other := f.predecessor(m)
		if other == nil || other.session == from {
			return
		}
		// Any answer will do, such as an older release's that it has no such method.
		_, _ = methodPing.Call(ctx, other.session, call.None{})
		if other.session.Err() == nil {
			return
		}
		other.update(func() { other.leave(other.session.Err()) })
	}
}

func servePing(*rpc.Session, call.None) (call.None, error) { return call.None{}, nil }

// predecessor returns the consumer that has a newcomer's index, or else the one that joined first.
func (f *Feed) predecessor(m *opening) *subscription {
	f.mu.Lock()
	defer f.mu.Unlock()
	r, isCoordinated := f.policies[""].(*rounds)
	switch {
	case !isCoordinated || f.closed || m.mode != coordinated || m.consumer >= len(r.consumers):
		return nil
	case r.consumers[m.consumer] != nil:
		return r.consumers[m.consumer]
	}
	return r.first
}
