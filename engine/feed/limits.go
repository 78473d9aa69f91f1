package feed

import "podlink/engine/status"

const (
	// MaxNameBytes bounds the name of a feed and the id of a trainer.
	MaxNameBytes = 1024
	// MaxConsumers bounds the consumers of a coordinated feed.
	MaxConsumers = 1 << 16
	// MaxTrainers bounds the trainer ids that a cross-trainer feed remembers.
	MaxTrainers = 1 << 16

	// maxSkip is the most turns that one delivery gives up.
	maxSkip = 1024
)

func checkName(what, name string) error {
	if name == "" || len(name) > MaxNameBytes {
		return status.Errorf(status.InvalidArgument, "%s has %d bytes, but must have 1 to %d", what, len(name), MaxNameBytes)
	}
	return nil
}
