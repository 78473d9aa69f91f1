package kvcache

import (
	"cmp"
	"slices"

	"podlink/engine/status"
)

// write is the blocks, or the bytes, that one part writes in a row.
type write struct {
	span
	part int
}

// checkPartsApart refuses a transfer, whose parts have been fitted, if two of them write to the
// same byte of one cache.
func (t *Transfer) checkPartsApart() error {
	if len(t.parts) < 2 {
		return nil
	}
	byCache := map[uint64][]int{}
	for i, p := range t.parts {
		destination := p.entry.grant.ID
		if t.direction == pushing {
			destination = p.source.grant.ID
		}
		byCache[destination] = append(byCache[destination], i)
	}
	for _, sharing := range byCache {
		if len(sharing) > 1 {
			if err := t.checkWritesApart(sharing); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *Transfer) checkWritesApart(sharing []int) error {
	var writes []write
	inRanges := t.parts[sharing[0]].plan.ranges != nil
	for _, i := range sharing {
		p := &t.parts[i].plan
		if (p.ranges != nil) != inRanges {
			return status.Errorf(status.InvalidArgument, "parts %d and %d write to one cache, one by blocks and one by byte ranges; use one of the two", sharing[0], i)
		}
		for _, block := range p.to.blocks {
			writes = append(writes, write{span{int(block), int(block) + 1}, i})
		}
		if inRanges {
			for _, r := range p.ranges.ranges {
				writes = append(writes, write{span{int(r.Destination), int(r.Destination + r.Bytes)}, i})
			}
		}
	}
	slices.SortFunc(writes, func(a, b write) int { return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.part, b.part)) })
	var open []write
	for _, w := range writes {
		open = slices.DeleteFunc(open, func(earlier write) bool { return earlier.end <= w.start })
		for _, earlier := range open {
			if t.parts[w.part].plan.writesWith(&t.parts[earlier.part].plan) {
				unit := "the same items of block"
				if inRanges {
					unit = "byte"
				}
				return status.Errorf(status.InvalidArgument, "parts %d and %d both write to %s %d of the destination", earlier.part, w.part, unit, w.start)
			}
		}
		open = append(open, w)
	}
	return nil
}

// writesWith reports whether two plans would write to the same byte, given the same block or range.
func (p *plan) writesWith(other *plan) bool {
	if p.to.layers.First >= other.to.layers.First+other.tensors || other.to.layers.First >= p.to.layers.First+p.tensors {
		return false
	}
	return p.written == nil || other.written == nil || slices.EqualFunc(p.written, other.written, pick.meets)
}
