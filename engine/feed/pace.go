package feed

import (
	"time"

	"podlink/engine/internal/timers"
)

// period is how long one delivery should keep the user busy. It grows with the node's open readers,
// because a user who takes from many in turn looks slow to each, and would pay a call for every batch.
func (s *Service) period() time.Duration {
	return timers.FeedDelivery * time.Duration(max(1, s.activeReaders.Load()))
}
