package kvcache

import (
	"context"

	"podlink/engine/status"
)

// filling is the state of a hold whose blocks a device has yet to write. A peer learns the
// hold's grant from its claim, so keeping the answer back keeps it from reading them.
// All here needs the service's lock.
type filling struct {
	claims []claimant
	stop   context.CancelFunc
}

func (s *Service) awaitFilled(h *hold, filled marks) {
	ctx, stop := context.WithCancel(context.Background())
	h.filling = &filling{stop: stop}
	s.tasks.Go(func() {
		defer status.Recover(s.logFailure("wait for a hold's blocks"))
		err := filled.wait(ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		if err != nil && ctx.Err() == nil {
			s.hub.Log().Error("a hold is withdrawn, because the work that was to fill it has failed", "key", h.key, "error", err)
			s.release(h, Withdrawn, "", nil)
		}
		s.endFilling(h, nil)
	})
}

// endFilling answers the claims that have waited, with err unless that is nil. It may be repeated.
func (s *Service) endFilling(h *hold, err error) {
	f := h.filling
	if f == nil {
		return
	}
	h.filling = nil
	f.stop()
	for _, in := range f.claims {
		if err != nil {
			s.mu.Later(func() { in.Fail(err) })
		} else {
			s.answerClaim(h, in)
		}
	}
}

func (s *Service) answerClaim(h *hold, in claimant) {
	if h.filling != nil {
		h.filling.claims = append(h.filling.claims, in)
		return
	}
	claims := make([]claim, len(h.grants))
	for i, g := range h.grants {
		claims[i] = claim{g.entry.grant.ID, g.Grant, g.part, g.entry.name}
	}
	s.mu.Later(func() {
		if in.single {
			claimMethod.Answer(in.Incoming, claims[0])
		} else {
			claimAllMethod.Answer(in.Incoming, claims)
		}
	})
}
