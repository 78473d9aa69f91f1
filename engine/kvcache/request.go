package kvcache

import (
	"context"
	"slices"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// DefaultTimeout is the limit that NewRequest gives a transfer.
const DefaultTimeout = timers.KVTransfer

// Request describes a pull or a push. Its lists are copied before the call returns.
type Request struct {
	// Local must have been added to the service.
	Local *Cache
	// Block i of one list goes to block i of the other.
	LocalBlocks, RemoteBlocks []int64
	// Layers applies to both caches, which then have equally many tensors, unless
	// RemoteLayers gives the remote one a range of its own.
	Layers, RemoteLayers Layers
	// Tag, if not empty, reaches the peer as an Event once all bytes have arrived.
	Tag string
	// Timeout ends the transfer as Cancel would. With 0 or less there is none.
	Timeout time.Duration
	// Stream is for a local cache on a device. The transfer touches its blocks only after the
	// work that is on that stream now.
	Stream memory.DeviceStream
	// Ranges, unless it is nil, takes the place of the block lists. The caches may then differ
	// in dtype and shape. No two ranges may write to the same byte.
	Ranges []Range
}

// NewRequest returns a request with the defaults that it has in every language.
func NewRequest(local *Cache, localBlocks, remoteBlocks []int64) Request {
	return Request{Local: local, LocalBlocks: localBlocks, RemoteBlocks: remoteBlocks, Timeout: DefaultTimeout}
}

func (r *Request) part(remote *Remote) Part {
	return Part{
		Local: r.Local, Remote: remote, LocalBlocks: r.LocalBlocks, RemoteBlocks: r.RemoteBlocks,
		Layers: r.Layers, RemoteLayers: r.RemoteLayers, Ranges: r.Ranges,
	}
}

func (r *Request) options() Options { return Options{Tag: r.Tag, Timeout: r.Timeout, Stream: r.Stream} }

// Options apply to all the parts of a transfer. The first three are as in Request.
type Options struct {
	Tag     string
	Timeout time.Duration
	Stream  memory.DeviceStream

	// The rest is for a hold.

	// Keep leaves the hold as it is, and does not count as a reader.
	Keep bool
	// Readers is how many pulls and declines end the hold. 0 stands for 1.
	Readers int
	// Early says that the hold may be yet to come. A pull or a claim then waits for it.
	Early bool
}

// newTransfer checks all that can be checked without the peer.
func (s *Service) newTransfer(d direction, parts []Part, options Options, explain func(error) error) (*Transfer, error) {
	if len(parts) > MaxParts {
		return nil, status.Errorf(status.ResourceExhausted, "a transfer has %d parts, but the limit is %d", len(parts), MaxParts)
	}
	t := spareTransfers.Get().(*Transfer)
	t.init(s, d, len(parts), explain)
	for i, p := range t.parts {
		if err := p.take(s, d, &parts[i]); err != nil {
			return nil, t.blame(i, err)
		}
	}
	err := checkText("tag", options.Tag)
	if err == nil {
		t.ready, err = markStream(len(parts), func(i int) *Cache { return parts[i].Local }, options.Stream)
	}
	return t, err
}

// marks is reached when the host's own work on some caches has finished.
type marks []*memory.Mark

// markStream marks a stream on each device that has one of count caches.
func markStream(count int, cache func(int) *Cache, stream memory.DeviceStream) (all marks, _ error) {
	var devices []memory.Device
	for i := range count {
		if device := cache(i).Device(); device != nil && !slices.Contains(devices, device) {
			devices = append(devices, device)
		}
	}
	if devices == nil && count > 0 {
		_, err := memory.MarkStream(nil, stream)
		return nil, err
	}
	for _, device := range devices {
		if mark, err := memory.MarkStream(device, stream); err != nil {
			return nil, err
		} else if mark != nil {
			all = append(all, mark)
		}
	}
	return all, nil
}

func (m marks) wait(ctx context.Context) error {
	for _, mark := range m {
		if err := mark.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}
