package kvcache

import (
	"cmp"
	"slices"
	"sync"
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

// newTransfer checks all that can be checked without the peer.
func (s *Service) newTransfer(d direction, request Request, explain func(error) error) (*Transfer, error) {
	e, err := s.entryOf(request.Local)
	if err != nil {
		return nil, err
	}
	t := spareTransfers.Get().(*Transfer)
	t.entry, t.direction, t.explain, t.gate.Parent = e, d, explain, &e.cache.gate
	t.plan.anyDepth = !request.RemoteLayers.all()
	if !t.plan.anyDepth {
		request.RemoteLayers = request.Layers
	}
	local, localRole, remote, remoteRole := &t.plan.to, "destination", &t.plan.from, "source"
	if d == pushing {
		local, localRole, remote, remoteRole = remote, remoteRole, local, localRole
	} else if e.access == Immutable {
		return nil, status.Errorf(status.FailedPrecondition, "the memory of the local cache cannot be written to")
	}
	if err := cmp.Or(checkListLength(request.LocalBlocks), checkListLength(request.RemoteBlocks)); err != nil {
		return nil, err
	}
	lists, split := t.roomForLists(len(request.LocalBlocks)+len(request.RemoteBlocks)), len(request.LocalBlocks)
	if *local, err = newSide(localRole, request.LocalBlocks, request.Layers, lists[:split]); err != nil {
		return nil, err
	}
	if *remote, err = newSide(remoteRole, request.RemoteBlocks, request.RemoteLayers, lists[split:]); err != nil {
		return nil, err
	}
	if err := local.checkFits(localRole, e.cache.layout); err != nil {
		return nil, err
	}
	if err := t.plan.to.checkNoRepeats(); err != nil {
		return nil, err
	}
	if err := t.takeRanges(request); err != nil {
		return nil, err
	}
	if err := checkText("tag", request.Tag); err != nil {
		return nil, err
	}
	t.ready, err = memory.MarkStream(e.cache.Device(), request.Stream)
	return t, err
}

func (t *Transfer) takeRanges(request Request) (err error) {
	if request.Ranges == nil {
		return nil
	}
	if len(request.LocalBlocks)+len(request.RemoteBlocks) > 0 {
		return status.Errorf(status.InvalidArgument, "the request has both blocks and byte ranges")
	}
	if t.plan.ranges, err = newRangeList(request.Ranges); err != nil {
		return err
	}
	if t.direction == pushing {
		return checkRangesFit("source", t.plan.ranges.sourceBytes, t.entry.cache.layout)
	}
	return checkRangesFit("destination", t.plan.ranges.destinationBytes, t.entry.cache.layout)
}

// longLists reuses the memory of long block lists. The page faults of fresh memory
// would be most of the time that it takes to start their transfer.
var longLists = sync.Pool{New: func() any { return new([]int32) }}

const longListBlocks = 4096

func (t *Transfer) roomForLists(blocks int) []int32 {
	if blocks <= len(t.few) {
		return t.few[:blocks]
	}
	if blocks < longListBlocks {
		return make([]int32, blocks)
	}
	t.lists = longLists.Get().(*[]int32)
	*t.lists = slices.Grow((*t.lists)[:0], blocks)[:blocks]
	return *t.lists
}

// dropLists frees the block lists, once nothing reads the plan any more.
func (t *Transfer) dropLists() {
	t.plan.from.blocks, t.plan.to.blocks, t.plan.ranges = nil, nil, nil
	if t.lists != nil {
		longLists.Put(t.lists)
		t.lists = nil
	}
}

// fit checks the plan against the remote cache.
func (t *Transfer) fit(remote Layout) error {
	source, destination := remote, t.entry.cache.layout
	if t.direction == pushing {
		source, destination = destination, source
	}
	err := t.plan.fit(source, destination)
	if err == nil {
		t.bytes.Store(int64(t.plan.Bytes()))
	}
	return err
}
