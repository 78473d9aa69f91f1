package respcache

import (
	"sync"
	"sync/atomic"

	"podlink/engine/internal/random"
	"podlink/engine/status"
)

// MaxShards is the most shards that RecentRequestIDs may have.
const MaxShards = 1 << 16

// RecentRequestIDs remembers the last ids that it accepted, so that a duplicate
// which arrives after its response was erased fails and is not computed again.
// It is safe for concurrent use.
type RecentRequestIDs struct {
	perShard int
	shards   []recentShard
}

type recentShard struct {
	mu     sync.Mutex
	known  map[int64]struct{}
	order  []int64 // a ring once it is full
	oldest int
}

// NewRecentRequestIDs divides a capacity of tracked ids equally among shards,
// each of which takes the ids equal to its number modulo their count.
func NewRecentRequestIDs(tracked, shards int) (*RecentRequestIDs, error) {
	if shards < 1 || shards > MaxShards || tracked < shards {
		return nil, status.Errorf(status.InvalidArgument,
			"track %d request ids in %d shards: there must be 1 to %d shards and at least one id for each", tracked, shards, MaxShards)
	}
	r := &RecentRequestIDs{perShard: tracked / shards, shards: make([]recentShard, shards)}
	for i := range r.shards {
		r.shards[i].known = map[int64]struct{}{}
	}
	return r, nil
}

// TrackUnique remembers an id, or returns ABORTED if it does already. Id 0
// always passes. The method only labels the error.
func (r *RecentRequestIDs) TrackUnique(requestID int64, method string) error {
	if requestID == 0 {
		return nil
	}
	count := int64(len(r.shards))
	s := &r.shards[(requestID%count+count)%count]
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, seen := s.known[requestID]; seen {
		return status.Errorf(status.Aborted, "%q: request %d has been received before", method, requestID)
	}
	if len(s.order) < r.perShard {
		s.order = append(s.order, requestID)
	} else {
		delete(s.known, s.order[s.oldest])
		s.order[s.oldest], s.oldest = requestID, (s.oldest+1)%r.perShard
	}
	s.known[requestID] = struct{}{}
	return nil
}

var (
	firstID   = random.Int64()
	issuedIDs atomic.Int64
)

// UniqueRequestID returns an id that is not 0 and that this process has not
// returned before. Each process starts at a random place.
func UniqueRequestID() int64 {
	for {
		if id := firstID + issuedIDs.Add(1); id != 0 {
			return id
		}
	}
}
