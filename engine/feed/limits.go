package feed

import "podlink/engine/status"

const (
	// MaxNameBytes bounds the name of a feed and the id of a trainer.
	MaxNameBytes = 1024
	// MaxConsumers bounds the consumers of a coordinated feed.
	MaxConsumers = 1 << 16
	// MaxTrainers bounds the trainer ids that a cross-trainer feed remembers.
	MaxTrainers = 1 << 16

	// A delivery is one batch of any size, or several within both of these.
	maxDeliveryBatches = 1024
	maxDeliveryWeight  = 1 << 20
	// A reader has up to windowDeliveries unsettled deliveries. It has more than two only while
	// they weigh less than the feed's window, which is at most maxWindowWeight.
	windowDeliveries = 4
	maxWindowWeight  = 16 << 20
	// On one host there is no network to keep full, and fewer batches stay in the CPU's cache.
	nearbyWindowWeight = 8 << 20
	// maxSkip is the most turns that one delivery gives up.
	maxSkip = 1024
)

func checkName(what, name string) error {
	if name == "" || len(name) > MaxNameBytes {
		return status.Errorf(status.InvalidArgument, "%s has %d bytes, but must have 1 to %d", what, len(name), MaxNameBytes)
	}
	return nil
}
