package kvcache

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"podlink/engine/internal/mover"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// MaxParts is the most parts in a transfer, and the most caches in a hold.
const MaxParts = 4096

// partsInFlight is the most parts of one transfer that move at a time.
const partsInFlight = 32

// Part is what a transfer copies between one local cache and one of the peer. The fields that
// Request has too are as there. Its lists are copied before the call returns.
type Part struct {
	Local *Cache
	// Remote is nil for a pull of a hold.
	Remote                    *Remote
	LocalBlocks, RemoteBlocks []int64
	Layers, RemoteLayers      Layers
	Ranges                    []Range
	// The slices apply to the axes after the first, and must give both sides the same shape.
	LocalSlice, RemoteSlice []Slice

	// HeldCache says which of a hold's caches is read, counting from 1. With 0 it is the hold's
	// only one. If it has several, the parts go by the names of their local caches, or failing
	// that, by their order.
	HeldCache int
	// Select, unless it is nil, has the position in the hold's list for each local block.
	Select []int64
}

// part is a Part in flight.
type part struct {
	entry  *entry
	remote *Remote // nil unless the peer's cache is named
	// source is the peer's cache, once that is open. A pull reads it under grant.
	source *source
	grant  mover.Grant
	plan   plan
	job    mover.Job
	gate   memory.Gate
	lists  *[]int32 // from longLists, or nil
	few    [16]int32
	// heldCache is as in Part. If selects is set, the plan's source blocks start as positions.
	heldCache int
	selects   bool
}

// take checks all that can be checked without the peer.
func (p *part) take(s *Service, d direction, given *Part) (err error) {
	if p.entry, err = s.entryOf(given.Local); err != nil {
		return err
	}
	p.remote, p.gate.Parent = given.Remote, &p.entry.cache.gate
	p.heldCache, p.selects = given.HeldCache, given.Select != nil
	remoteBlocks, remoteLayers := given.RemoteBlocks, given.RemoteLayers
	if p.plan.anyDepth = !remoteLayers.all(); !p.plan.anyDepth {
		remoteLayers = given.Layers
	}
	local, localRole, remote, remoteRole := &p.plan.to, "destination", &p.plan.from, "source"
	if d == pushing {
		local, localRole, remote, remoteRole = remote, remoteRole, local, localRole
	} else if p.entry.access == Immutable {
		return status.Errorf(status.FailedPrecondition, "the memory of the local cache cannot be written to")
	}
	if p.selects {
		remoteBlocks, remoteRole = given.Select, "selected"
	}
	if err := cmp.Or(checkListLength(given.LocalBlocks), checkListLength(remoteBlocks)); err != nil {
		return err
	}
	lists, split := p.roomForLists(len(given.LocalBlocks)+len(remoteBlocks)), len(given.LocalBlocks)
	if *local, err = newSide(localRole, given.LocalBlocks, given.Layers, lists[:split]); err != nil {
		return err
	}
	if *remote, err = newSide(remoteRole, remoteBlocks, remoteLayers, lists[split:]); err != nil {
		return err
	}
	layout := p.entry.cache.layout
	if err := cmp.Or(local.checkFits(localRole, layout), p.plan.to.checkNoRepeats()); err != nil {
		return err
	}
	if local.slice, remote.slice = slices.Clone(given.LocalSlice), slices.Clone(given.RemoteSlice); len(local.slice) > 0 {
		if _, err := newView(localRole, layout, local.slice); err != nil {
			return err
		}
	}
	return p.takeRanges(d, given)
}

func (p *part) takeRanges(d direction, given *Part) (err error) {
	if given.Ranges == nil {
		return nil
	}
	if len(given.LocalBlocks)+len(given.RemoteBlocks) > 0 {
		return status.Errorf(status.InvalidArgument, "the request has both blocks and byte ranges")
	}
	if p.plan.sliced() {
		return status.Errorf(status.InvalidArgument, "the request has both slices and byte ranges")
	}
	if p.plan.ranges, err = newRangeList(given.Ranges); err != nil {
		return err
	}
	if d == pushing {
		return checkRangesFit("source", p.plan.ranges.sourceBytes, p.entry.cache.layout)
	}
	return checkRangesFit("destination", p.plan.ranges.destinationBytes, p.entry.cache.layout)
}

// longLists reuses the memory of long block lists. The page faults of fresh memory
// would be most of the time that it takes to start their transfer.
var longLists = sync.Pool{New: func() any { return new([]int32) }}

const longListBlocks = 4096

func (p *part) roomForLists(blocks int) []int32 {
	if blocks <= len(p.few) {
		return p.few[:blocks]
	}
	if blocks < longListBlocks {
		return make([]int32, blocks)
	}
	p.lists = longLists.Get().(*[]int32)
	*p.lists = slices.Grow((*p.lists)[:0], blocks)[:blocks]
	return *p.lists
}

// dropLists frees the block lists, once nothing reads the plans any more.
func (t *Transfer) dropLists() {
	for _, p := range t.parts {
		p.plan.from.blocks, p.plan.to.blocks, p.plan.ranges = nil, nil, nil
		if p.lists != nil {
			longLists.Put(p.lists)
			p.lists = nil
		}
	}
}

// fit checks the parts against their sources, and against each other.
func (t *Transfer) fit() error {
	total := 0
	for i, p := range t.parts {
		from, to := p.source.Layout, p.entry.cache.layout
		if t.direction == pushing {
			if p.source.ReadOnly {
				return t.blame(i, errReadOnly)
			}
			from, to = to, from
		}
		if err := p.plan.fit(from, to); err != nil {
			return t.blame(i, err)
		}
		total += p.plan.Bytes()
	}
	t.bytes.Store(int64(total))
	err := t.checkPartsApart()
	t.fitted = err == nil
	return err
}

// partError is the failure of one part among several.
type partError struct {
	index int
	cause error
}

func (e *partError) Error() string { return fmt.Sprintf("part %d: %v", e.index, e.cause) }
func (e *partError) Unwrap() error { return e.cause }

func (t *Transfer) blame(index int, err error) error {
	if err == nil || len(t.parts) == 1 {
		return err
	}
	return &partError{index, err}
}
