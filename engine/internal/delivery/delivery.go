// Package delivery is the path of batches from a worker to a reader, which feeds and data sets
// share: how several travel in one message, how many should, and who may write to them.
package delivery

import (
	"podlink/engine/fabric/inproc"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

const (
	// MaxBatches and MaxWeight bound a delivery of several batches. One batch may have any size.
	MaxBatches = 1024
	MaxWeight  = 1 << 20
	// TensorWeight is what a tensor weighs beside its bytes.
	TensorWeight = memory.Alignment

	// Window is how many deliveries one worker may have out at a reader. It has more than two only
	// while they weigh less than WindowWeight.
	Window       = 4
	WindowWeight = 16 << 20
	// NearbyWindowWeight is for one host, where there is no network to keep full, and fewer
	// batches stay in the CPU's cache.
	NearbyWindowWeight = 8 << 20

	// MaxAhead bounds how many batches a reader shows to a user who prepares them ahead of need.
	MaxAhead = 16
	// MaxAheadBytes bounds them too, once there are two.
	MaxAheadBytes = 256 << 20
)

// BatchID names a batch for as long as it is in line at a reader. It is never 0.
type BatchID uint64

// CheckAhead refuses a number of batches to look ahead that is out of range.
func CheckAhead(count int) error {
	if count < 1 || count > MaxAhead {
		return status.Errorf(status.InvalidArgument, "look %d batches ahead: the range is 1 to %d", count, MaxAhead)
	}
	return nil
}

// Own makes a delivery's buffers such that the user may write to them. Within one process they are the
// worker's own, except the first, which was packed for this reader. Private memory is copied
// only if other readers are meant to see it too. The references stay in the list, even on failure.
func Own(from *rpc.Session, buffers []memory.Buffer, othersSee bool) error {
	if from.Info().Fabric != inproc.Name {
		return nil
	}
	for i := 1; i < len(buffers); i++ {
		if segment, _ := buffers[i].Segment(); segment == nil && !othersSee {
			continue
		}
		isolated, err := buffers[i].Isolate()
		if err != nil {
			return err
		}
		buffers[i].Release()
		buffers[i] = isolated
	}
	return nil
}

// Permanent changes the code of a source's failure, if the user could mistake it for their own
// time-out or cancellation. After those, reading may simply go on.
func Permanent(failure error) error {
	if described := status.From(failure); described.Code == status.DeadlineExceeded || described.Code == status.Cancelled {
		return &status.Error{Code: status.Aborted, Message: described.Message, Type: described.Type}
	}
	return failure
}

// IsTransient reports whether a worker may simply not be ready yet, so that a reader tries again.
func IsTransient(err error) bool {
	code := status.CodeOf(err)
	return code == status.NotFound || code == status.Unavailable || code == status.DeadlineExceeded
}
