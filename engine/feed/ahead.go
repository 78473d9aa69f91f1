package feed

import (
	"context"
	"slices"
	"time"

	"podlink/engine/internal/delivery"
	"podlink/engine/tensor"
)

// MaxAhead bounds how many batches PeekAhead shows. It shows more than two only within 256 MiB.
const MaxAhead = delivery.MaxAhead

// BatchID names a batch for as long as it is in line at a reader. It is never 0. A batch that
// is given back and comes again has a new one.
type BatchID = delivery.BatchID

func (s slot) id() BatchID { return s.arrival.firstID + BatchID(s.index) }

// PeekAhead is for a user who prepares batches ahead of need, as by StartUpload. It waits like Next,
// and returns the ids of up to count batches that are next in line. It takes none, and does not keep
// them from going to another reader: a known id that is missing now is gone for good.
//
// fresh has those of the batches whose ids are not known, in order. The caller must release them,
// and must call TakeID before it passes one on.
func (r *Reader) PeekAhead(ctx context.Context, count int, known []BatchID) (ids []BatchID, fresh []tensor.Batch, _ error) {
	if err := delivery.CheckAhead(count); err != nil {
		return nil, nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.peeked = 0
	if err := r.await(ctx, 1); err != nil {
		return nil, nil, err
	}
	line := slices.Clone(r.ready[:min(len(r.ready), count)])
	if r.lockstep != nil {
		line = r.lockstep.preview(line, count)
	}
	total := 0
	for _, s := range line {
		if total += s.batch().PayloadBytes(); len(ids) >= 2 && total > delivery.MaxAheadBytes {
			break
		}
		if ids = append(ids, s.id()); !slices.Contains(known, s.id()) {
			fresh = append(fresh, s.batch().Retain())
		}
	}
	r.peeked, r.peekedAt = 1, time.Now()
	return ids, fresh, nil
}

// TakeID takes a batch if it is the first in line. If it returns false, the batch must not be
// used: peek again. It never waits.
func (r *Reader) TakeID(id BatchID) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.noteDecoded()
	if len(r.ready) == 0 || r.ready[0].id() != id || r.final != nil {
		return false
	}
	r.peeked = 0
	r.takeFirst()
	return true
}
