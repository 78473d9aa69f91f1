package kvcache

import "podlink/engine/status"

// Reason says why a hold ended.
type Reason uint8

// The reasons.
const (
	Pulled Reason = iota + 1
	Declined
	Expired
	// PeerDied says that every peer that had claimed the hold is gone.
	PeerDied
	// Withdrawn says that the owner ended the hold, or closed its cache.
	Withdrawn
)

var reasonNames = [...]string{"", "pulled", "declined", "expired", "peer_died", "withdrawn"}

// String returns a name such as "expired".
func (r Reason) String() string { return reasonNames[r] }

// err is what a peer hears that comes for a hold which has ended.
func (r Reason) err() error {
	return status.Errorf(status.Aborted, "the hold %s", [...]string{
		Pulled: "was pulled already", Declined: "was declined", Expired: "expired",
		PeerDied: "ended when the peer that had claimed it was lost", Withdrawn: "was withdrawn by its owner",
	}[r])
}

// endedHolds remembers why the latest holds ended.
type endedHolds struct {
	byKey map[string]*endedHold
	byID  map[uint64]*endedHold
	order []*endedHold
}

type endedHold struct {
	key    string
	id     uint64
	reason Reason
}

const rememberedHolds = 4096

func (e *endedHolds) add(h *endedHold) {
	if e.byKey == nil {
		e.byKey, e.byID = map[string]*endedHold{}, map[uint64]*endedHold{}
	}
	if len(e.order) == rememberedHolds {
		oldest := e.order[0]
		e.order = e.order[1:]
		delete(e.byID, oldest.id)
		if e.byKey[oldest.key] == oldest {
			delete(e.byKey, oldest.key)
		}
	}
	e.byKey[h.key], e.byID[h.id], e.order = h, h, append(e.order, h)
}
