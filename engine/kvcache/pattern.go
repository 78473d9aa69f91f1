package kvcache

import (
	"cmp"
	"slices"

	"podlink/engine/internal/mover"
	"podlink/engine/status"
)

// pattern is the runs of bytes that copy one block of one tensor. They repeat along a row, which
// is an extent, and the rows repeat along the outer axes. That is in the order of the source's
// memory, so that a mover can join the runs which touch there.
type pattern struct {
	fromAt, toAt placement
	runBytes     int
	row          repeat
	outer        []repeat // the narrowest first
	// blockBytes is the size of all the runs.
	blockBytes int
}

// placement says where the first run of each block lies in its tensor's span.
type placement struct{ offset, blockStride int }

func (p placement) of(block int32) int { return p.offset + int(block)*p.blockStride }

// repeat is an axis, with its stride on each side.
type repeat struct{ count, from, to int }

// fitPattern pairs the items of two caches by their indexes in the slices.
func (p *plan) fitPattern(source, destination Layout) error {
	if source.DType != destination.DType {
		return status.Errorf(status.InvalidArgument, "the dtype is %v in the source, but %v in the destination", source.DType, destination.DType)
	}
	if !p.sliced() && source.Strides == nil && destination.Strides == nil {
		size := source.BlockBytes()
		whole := placement{blockStride: size}
		p.pattern = pattern{fromAt: whole, toAt: whole, runBytes: size, blockBytes: size}
		return checkSameShape("block", source.Shape[1:], destination.Shape[1:])
	}
	from, err := newView("source", source, p.from.slice)
	if err != nil {
		return err
	}
	to, err := newView("destination", destination, p.to.slice)
	if err != nil {
		return err
	}
	what := "block"
	if p.sliced() {
		what = "sliced block"
	}
	if err := checkSameShape(what, from.shape, to.shape); err != nil {
		return err
	}
	p.pattern, p.written = newPattern(from, to, source.DType.ItemBytes()), to.picks
	return nil
}

func checkSameShape(what string, source, destination []int64) error {
	if !slices.Equal(source, destination) {
		return status.Errorf(status.InvalidArgument, "the %s shape is %v in the source, but %v in the destination", what, source, destination)
	}
	return nil
}

func newPattern(from, to view, itemBytes int) pattern {
	p := pattern{fromAt: from.placement, toAt: to.placement, runBytes: itemBytes, blockBytes: itemBytes}
	var axes []repeat
	for i, n := range from.shape {
		r := repeat{int(n), from.strides[i], to.strides[i]}
		if r.from < 0 {
			p.fromAt.offset, p.toAt.offset = p.fromAt.offset+(r.count-1)*r.from, p.toAt.offset+(r.count-1)*r.to
			r.from, r.to = -r.from, -r.to
		}
		if p.blockBytes *= r.count; r.count > 1 {
			axes = append(axes, r)
		}
	}
	slices.SortFunc(axes, func(a, b repeat) int { return cmp.Compare(a.from, b.from) })
	var joined []repeat
	for _, r := range axes {
		last := len(joined) - 1
		switch {
		case last < 0 && r.from == p.runBytes && r.to == p.runBytes:
			p.runBytes *= r.count
		case last >= 0 && r.from == joined[last].count*joined[last].from && r.to == joined[last].count*joined[last].to:
			joined[last].count *= r.count
		default:
			joined = append(joined, r)
		}
	}
	if len(joined) > 0 {
		p.row, p.outer = joined[0], joined[1:]
	}
	return p
}

// nextRows is Next for a pattern of several runs.
func (p *plan) nextRows(list []mover.Extent, start, maxBytes, maxRuns int) (_ []mover.Extent, end int) {
	rowBytes := p.runBytes * p.row.count
	rows := p.blockBytes / rowBytes
	index, row, skip := start/p.blockBytes, start%p.blockBytes/rowBytes, start%rowBytes
	layer, at := index/len(p.to.blocks), index%len(p.to.blocks)
	limit := start + min(maxBytes, p.Bytes()-start)
	for end = start; end < limit && maxRuns > 0; {
		e := mover.Extent{
			From: mover.Place{Region: p.from.layers.First + layer, Offset: p.fromAt.of(p.from.blocks[at]), Stride: p.row.from},
			To:   mover.Place{Region: p.to.layers.First + layer, Offset: p.toAt.of(p.to.blocks[at]), Stride: p.row.to},
			Size: p.runBytes, Count: p.row.count,
		}
		rest := row
		for _, r := range p.outer {
			e.From.Offset, e.To.Offset, rest = e.From.Offset+rest%r.count*r.from, e.To.Offset+rest%r.count*r.to, rest/r.count
		}
		if skip > 0 || limit-end < rowBytes || maxRuns < e.Count {
			e = e.Cut(skip, limit-end, maxRuns)
		}
		list, end, maxRuns = append(list, e), end+e.Size*e.Count, maxRuns-e.Count
		if skip += e.Size * e.Count; skip < rowBytes {
			continue
		}
		if skip, row = 0, row+1; row == rows {
			if row, at = 0, at+1; at == len(p.to.blocks) {
				layer, at = layer+1, 0
			}
		}
	}
	return list, end
}
