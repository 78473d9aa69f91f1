package kvcache

import (
	"cmp"
	"slices"
	"sort"

	"podlink/engine/internal/mover"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// MaxRanges is the most byte ranges in one transfer. They fit the header of a push.
const MaxRanges = 1 << 19

// Range is a run of bytes to copy in each tensor. Its offsets count from the tensor's start.
type Range struct{ Source, Destination, Bytes int64 }

// rangeList takes the place of a plan's block lists.
type rangeList struct {
	// ranges has none that is empty, and none that continues the one before it.
	ranges []Range
	// ends has the bytes of the ranges up to and including each.
	ends []int
	// A tensor needs this many bytes on each side.
	sourceBytes, destinationBytes int64
}

// newRangeList checks all that does not depend on the caches, and copies the list.
func newRangeList(given []Range) (*rangeList, error) {
	if len(given) > MaxRanges {
		return nil, status.Errorf(status.ResourceExhausted, "a list has %d ranges, but the limit is %d", len(given), MaxRanges)
	}
	l := &rangeList{ranges: make([]Range, 0, len(given))}
	for at, r := range given {
		if min(r.Source, r.Destination, r.Bytes) < 0 || max(r.Source, r.Destination) > memory.MaxBytes-r.Bytes {
			return nil, status.Errorf(status.OutOfRange, "range %d, of %d bytes from offset %d to offset %d, lies in no cache", at, r.Bytes, r.Source, r.Destination)
		}
		l.add(r)
	}
	if err := l.checkNoOverlap(); err != nil {
		return nil, err
	}
	l.ends = make([]int, len(l.ranges))
	total := 0
	for i, r := range l.ranges {
		total += int(r.Bytes)
		l.ends[i] = total
	}
	return l, nil
}

func (l *rangeList) add(r Range) {
	if r.Bytes == 0 {
		return
	}
	l.sourceBytes, l.destinationBytes = max(l.sourceBytes, r.Source+r.Bytes), max(l.destinationBytes, r.Destination+r.Bytes)
	if n := len(l.ranges); n > 0 {
		if last := &l.ranges[n-1]; last.Source+last.Bytes == r.Source && last.Destination+last.Bytes == r.Destination {
			last.Bytes += r.Bytes
			return
		}
	}
	l.ranges = append(l.ranges, r)
}

func (l *rangeList) checkNoOverlap() error {
	sorted := slices.Clone(l.ranges)
	slices.SortFunc(sorted, func(a, b Range) int { return cmp.Compare(a.Destination, b.Destination) })
	for i := 1; i < len(sorted); i++ {
		if before := sorted[i-1]; sorted[i].Destination < before.Destination+before.Bytes {
			return status.Errorf(status.InvalidArgument, "two ranges write to byte %d of the destination", sorted[i].Destination)
		}
	}
	return nil
}

func checkRangesFit(role string, end int64, layout Layout) error {
	if layout.Strides != nil {
		return status.Errorf(status.InvalidArgument, "the %s has strides, but byte ranges need dense tensors; register its memory as a region", role)
	}
	if end > int64(layout.TensorBytes()) {
		return status.Errorf(status.OutOfRange, "a range ends at byte %d of the %s, whose tensors have %d", end, role, layout.TensorBytes())
	}
	return nil
}

// bytes returns what is copied in one tensor.
func (l *rangeList) bytes() int {
	if len(l.ends) == 0 {
		return 0
	}
	return l.ends[len(l.ends)-1]
}

// nextRanges is Next for a plan of ranges.
func (p *plan) nextRanges(list []mover.Extent, start, maxBytes, maxRuns int) (_ []mover.Extent, end int) {
	l := p.ranges
	layer, within := start/l.bytes(), start%l.bytes()
	at := sort.SearchInts(l.ends, within+1)
	skip := within - (l.ends[at] - int(l.ranges[at].Bytes))
	limit := start + min(maxBytes, p.Bytes()-start)
	for end = start; end < limit && maxRuns > 0; skip, maxRuns = 0, maxRuns-1 {
		r := l.ranges[at]
		size := min(int(r.Bytes)-skip, limit-end)
		list = append(list, mover.Extent{
			From: mover.Place{Region: p.from.layers.First + layer, Offset: int(r.Source) + skip},
			To:   mover.Place{Region: p.to.layers.First + layer, Offset: int(r.Destination) + skip},
			Size: size, Count: 1,
		})
		end += size
		if at++; at == len(l.ranges) {
			layer, at = layer+1, 0
		}
	}
	return list, end
}

// span is the bytes of a tensor from start up to, but not including, end.
type span struct{ start, end int }

// spans is sorted, and no two of them touch.
type spans []span

// sourceSpans returns what the ranges read.
func (l *rangeList) sourceSpans() (merged spans) {
	sorted := slices.Clone(l.ranges)
	slices.SortFunc(sorted, func(a, b Range) int { return cmp.Compare(a.Source, b.Source) })
	for _, r := range sorted {
		next := span{int(r.Source), int(r.Source + r.Bytes)}
		if n := len(merged); n > 0 && next.start <= merged[n-1].end {
			merged[n-1].end = max(merged[n-1].end, next.end)
		} else {
			merged = append(merged, next)
		}
	}
	return merged
}

func (s spans) cover(offset, size int) bool {
	at := sort.Search(len(s), func(i int) bool { return s[i].end > offset })
	return at < len(s) && s[at].start <= offset && offset+size <= s[at].end
}
