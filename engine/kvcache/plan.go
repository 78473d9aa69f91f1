package kvcache

import (
	"cmp"

	"podlink/engine/internal/mover"
	"podlink/engine/status"
)

// plan is what a transfer copies, as a mover.Plan. Its bytes are counted tensor by
// tensor, and in each tensor in the order of the lists.
type plan struct {
	from, to side
	// ranges, unless it is nil, is copied in place of blocks.
	ranges *rangeList
	// anyDepth lets the caches differ in their number of tensors.
	anyDepth bool

	// fit sets the rest.
	pattern
	tensors int
	// written is what the plan writes of a block, or nil for all of it.
	written []pick
}

func (p *plan) sliced() bool { return len(p.from.slice)+len(p.to.slice) > 0 }

func (p *plan) checkLengths() error {
	if len(p.from.blocks) != len(p.to.blocks) {
		return status.Errorf(status.InvalidArgument, "the source list has %d blocks, but the destination list has %d", len(p.from.blocks), len(p.to.blocks))
	}
	return nil
}

// fit checks the plan against both caches.
func (p *plan) fit(source, destination Layout) error {
	if err := p.checkContents(source, destination); err != nil {
		return err
	}
	if !p.anyDepth && source.Tensors != destination.Tensors {
		return status.Errorf(status.InvalidArgument, "the tensor count is %d in the source, but %d in the destination", source.Tensors, destination.Tensors)
	}
	if err := p.checkLengths(); err != nil {
		return err
	}
	if err := p.from.checkFits("source", source); err != nil {
		return err
	}
	if err := p.to.checkFits("destination", destination); err != nil {
		return err
	}
	p.tensors = p.from.layers.count(source)
	if to := p.to.layers.count(destination); to != p.tensors {
		return status.Errorf(status.InvalidArgument, "the layer count is %d in the source, but %d in the destination", p.tensors, to)
	}
	return nil
}

// checkContents takes the tensors as plain bytes if the plan has ranges.
func (p *plan) checkContents(source, destination Layout) error {
	if p.ranges == nil {
		return p.fitPattern(source, destination)
	}
	return cmp.Or(checkRangesFit("source", p.ranges.sourceBytes, source), checkRangesFit("destination", p.ranges.destinationBytes, destination))
}

// Bytes cannot overflow, since no byte of the destination is written twice.
func (p *plan) Bytes() int {
	if p.ranges != nil {
		return p.tensors * p.ranges.bytes()
	}
	return p.tensors * len(p.to.blocks) * p.blockBytes
}

// Next merges the blocks that are adjacent in both caches.
func (p *plan) Next(list []mover.Extent, start, maxBytes, maxRuns int) (_ []mover.Extent, end int) {
	if p.ranges != nil {
		return p.nextRanges(list, start, maxBytes, maxRuns)
	}
	if p.runBytes < p.blockBytes {
		return p.nextRows(list, start, maxBytes, maxRuns)
	}
	index, skip := start/p.blockBytes, start%p.blockBytes
	layer, at := index/len(p.to.blocks), index%len(p.to.blocks)
	limit := start + min(maxBytes, p.Bytes()-start)
	var last *mover.Extent // of this layer
	for end = start; end < limit; skip = 0 {
		size := min(p.blockBytes-skip, limit-end)
		from, to := p.fromAt.of(p.from.blocks[at])+skip, p.toAt.of(p.to.blocks[at])+skip
		switch {
		case last != nil && last.From.Offset+last.Size == from && last.To.Offset+last.Size == to:
			last.Size += size
		case maxRuns == 0:
			return list, end
		default:
			list = append(list, mover.Extent{
				From: mover.Place{Region: p.from.layers.First + layer, Offset: from},
				To:   mover.Place{Region: p.to.layers.First + layer, Offset: to},
				Size: size, Count: 1,
			})
			last, maxRuns = &list[len(list)-1], maxRuns-1
		}
		end += size
		if at++; at == len(p.to.blocks) {
			layer, at, last = layer+1, 0, nil
		}
	}
	return list, end
}
