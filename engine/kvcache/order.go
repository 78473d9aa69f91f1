package kvcache

import (
	"context"
	"maps"
	"slices"
	"sync"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// heldPulls is the pulls of peers' holds that are in flight. Calls overtake one
// another, so whatever ends a hold first waits for those that were started before it.
type heldPulls struct {
	mu     sync.Mutex
	byHold map[holdName]map[*Transfer]struct{}
}

type holdName struct {
	peer *rpc.Peer
	key  string
}

// add counts a pull until it ends.
func (h *heldPulls) add(name holdName, t *Transfer) {
	h.mu.Lock()
	if h.byHold[name] == nil {
		h.byHold[name] = map[*Transfer]struct{}{}
	}
	h.byHold[name][t] = struct{}{}
	h.mu.Unlock()
	t.OnDone(func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if delete(h.byHold[name], t); len(h.byHold[name]) == 0 {
			delete(h.byHold, name)
		}
	})
}

func (h *heldPulls) inFlight(name holdName) []*Transfer {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(h.byHold[name])), (*Transfer).IsDone)
}

func awaitPulls(ctx context.Context, pulls []*Transfer) error {
	for _, t := range pulls {
		select {
		case <-t.done:
		case <-ctx.Done():
			return status.Annotate(status.FromContext(ctx), "wait for earlier pulls of the hold")
		}
	}
	return nil
}

// checkNoneLost refuses to end a hold of that many caches, if one of the earlier pulls,
// which have ended, has failed to bring something that this one does not.
func (t *Transfer) checkNoneLost(earlier []*Transfer, caches int) error {
	lacks := func(lost *part) bool {
		return !slices.ContainsFunc(t.parts, func(own *part) bool {
			sameCache := caches == 1 || own.entry == lost.entry && own.heldCache == lost.heldCache
			return sameCache && !own.selects && len(own.plan.from.slice) == 0 && own.plan.from.layers.includes(lost.plan.from.layers)
		})
	}
	for _, other := range earlier {
		if other.err != nil && slices.ContainsFunc(other.parts, lacks) {
			return status.Errorf(status.Aborted, "an earlier pull of other layers or blocks failed, so the hold is kept; repeat both, or decline it: %v", other.err)
		}
	}
	return nil
}
