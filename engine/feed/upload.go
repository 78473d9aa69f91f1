package feed

import (
	"context"

	"podlink/engine/internal/mover"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// Upload is a copy of a batch to a device. Its methods may be called from any goroutine.
type Upload struct {
	gate   memory.Gate
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

// StartUpload starts to copy each tensor of a batch to the region with the same index, which must
// be as long. The regions lie on one device, except that an empty tensor's is ignored. Nothing is
// written until the work that is on the stream now has finished, and the call does not wait for that.
//
// The upload has references of its own to the tensors until it has ended. Close it.
func StartUpload(batch tensor.Batch, to []memory.Region, stream memory.DeviceStream) (*Upload, error) {
	to, from, err := pairRegions(batch, to)
	var mark *memory.Mark
	if err == nil && len(to) > 0 {
		mark, err = memory.MarkStream(to[0].Device(), stream)
	}
	if err != nil {
		return nil, status.Annotate(err, "upload a batch")
	}
	ctx, cancel := context.WithCancel(context.Background())
	u := &Upload{cancel: cancel, done: make(chan struct{})}
	held := make([]memory.Buffer, len(batch.Tensors))
	for i := range held {
		held[i] = batch.Tensors[i].Data.Retain()
	}
	go func() {
		defer close(u.done)
		defer status.Recover(func(bug error) { u.err = bug })
		defer memory.ReleaseAll(held)
		if u.err = mark.Wait(ctx); u.err == nil && len(to) > 0 {
			u.err = mover.Upload(ctx, to, from, &u.gate)
		}
		if u.err != nil && ctx.Err() != nil {
			u.err = status.Errorf(status.Cancelled, "the upload is closed")
		}
	}()
	return u, nil
}

// pairRegions checks the destinations, and returns both sides of the tensors that are not empty.
func pairRegions(batch tensor.Batch, regions []memory.Region) (to, from []memory.Region, _ error) {
	if len(regions) != len(batch.Tensors) {
		return nil, nil, status.Errorf(status.InvalidArgument, "it has %d tensors, but there are %d destinations", len(batch.Tensors), len(regions))
	}
	for i, region := range regions {
		data := batch.Tensors[i].Data.Bytes()
		switch {
		case len(data) == 0:
			continue
		case region.Device() == nil:
			return nil, nil, status.Errorf(status.InvalidArgument, "the destination of tensor %d is not on a device", i)
		case region.Len() != len(data):
			return nil, nil, status.Errorf(status.InvalidArgument, "tensor %d has %d bytes, but its destination has %d", i, len(data), region.Len())
		case len(to) > 0 && region.Device() != to[0].Device():
			return nil, nil, status.Errorf(status.InvalidArgument,
				"tensor %d goes to %s and an earlier one to %s; start an upload for each device", i, region.Device(), to[0].Device())
		}
		to, from = append(to, region), append(from, memory.HostRegion(data))
	}
	return to, from, nil
}

// Wait returns nil once every byte is on the device, where any stream may read it.
// If ctx ends first, the upload goes on.
func (u *Upload) Wait(ctx context.Context) error {
	select {
	case <-u.done: // even if ctx has ended
	default:
		select {
		case <-u.done:
		case <-ctx.Done():
			return status.Annotate(status.FromContext(ctx), "wait for a batch to reach its device")
		}
	}
	return status.Annotate(u.err, "upload a batch")
}

// Close ends the upload, and nothing writes to the regions once it has returned. It waits for the
// copies that the device has begun, but not for the stream. It may be repeated.
func (u *Upload) Close() {
	u.cancel()
	u.gate.Close()
}
