package kvcache

import "podlink/engine/status"

// Reason says why a hold ended.
type Reason uint8

// The reasons.
const (
	// Pulled says that every reader's last pull has read all that it asked for.
	Pulled Reason = iota + 1
	// Declined says that every reader is done, and that one or more declined.
	Declined
	Expired
	// PeerDied says that every peer that had claimed the hold, and was not done with it, is gone.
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

// endedHolds remembers why the latest holds ended, and which were declined before they began.
type endedHolds struct {
	byKey map[string]*endedHold
	byID  map[uint64]*endedHold
	order []*endedHold
}

type endedHold struct {
	key    string
	id     uint64
	reason Reason
	// early is set, and id is 0, if the hold is yet to come.
	early *earlyDeclines
}

type earlyDeclines struct {
	tally
	peer string // the latest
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
	if e.byKey[h.key], e.order = h, append(e.order, h); h.early == nil {
		e.byID[h.id] = h
	}
}

// declineEarly counts a decline of a key that has not been held, and reports whether that was its last reader's.
func (e *endedHolds) declineEarly(r refusal, peer string) bool {
	if e.byKey[r.key] == nil {
		e.add(&endedHold{key: r.key, reason: Declined, early: new(earlyDeclines)})
	}
	early := e.byKey[r.key].early
	early.count(r.readers, true)
	early.peer = peer
	return early.complete()
}

// takeEarly returns the declines that a new hold starts with, or nil.
func (e *endedHolds) takeEarly(key string) *earlyDeclines {
	h := e.byKey[key]
	if h == nil || h.early == nil {
		return nil
	}
	delete(e.byKey, key)
	return h.early
}
