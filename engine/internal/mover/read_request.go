package mover

import (
	"encoding/binary"
	"iter"

	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// readRequest asks for runs of bytes under a grant. Its rows stay packed, as there are thousands.
type readRequest struct {
	grantID uint64
	count   int
	rows    wire.Writer
}

// row is count runs of a region, each stride bytes after the one before.
type row struct{ region, offset, size, count, stride int }

const (
	// A row takes runBytes on the wire. If its size has the bit isStrided, which needs
	// rpc.FeatureStrides, its count and stride follow.
	runBytes, strideBytes = 4 + 8 + 4, 4 + 8
	isStrided             = 1 << 31
)

func (r *readRequest) add(w row) {
	r.count++
	r.rows.U32(uint32(w.region))
	r.rows.U64(uint64(w.offset))
	if w.count == 1 || w.stride == w.size {
		r.rows.U32(uint32(w.size * w.count))
		return
	}
	r.rows.U32(uint32(w.size) | isStrided)
	r.rows.U32(uint32(w.count))
	r.rows.U64(uint64(w.stride))
}

// addRuns asks for the sources of some extents, run by run.
func (r *readRequest) addRuns(extents []Extent) {
	for i := range extents {
		e := &extents[i]
		for run := range e.Count {
			r.add(row{e.From.Region, e.From.offsetOf(run), e.Size, 1, 0})
		}
	}
}

// addRows is addRuns in few rows. It joins the runs that touch, or that are small and evenly spaced.
func (r *readRequest) addRows(extents []Extent) {
	var last row
	for i := range extents {
		e := &extents[i]
		next := row{e.From.Region, e.From.Offset, e.Size, e.Count, e.From.Stride}
		if next.stride == next.size {
			next.size, next.count = e.bytes(), 1
		}
		if last.extend(next) {
			continue
		}
		if i > 0 {
			r.add(last)
		}
		last = next
	}
	r.add(last)
}

// extend reports whether it has made a single run the row's last.
func (w *row) extend(next row) bool {
	if next.count > 1 || next.region != w.region || next.size != w.size {
		return false
	}
	if distance := next.offset - w.offset; w.count == 1 && w.size <= distance && distance <= nearBytes {
		w.stride = distance
	} else if w.count == 1 || distance != w.count*w.stride {
		return false
	}
	w.count++
	return true
}

// nearBytes is the span within which runs probably belong to one block.
const nearBytes = 64 << 10

// cutRow returns the first of some packed rows and the rest, unless it is cut short.
func cutRow(packed []byte) (w row, rest []byte, whole bool) {
	le := binary.LittleEndian
	if len(packed) < runBytes {
		return w, nil, false
	}
	w, packed = row{int(le.Uint32(packed)), int(le.Uint64(packed[4:])), int(le.Uint32(packed[12:])), 1, 0}, packed[runBytes:]
	if w.size&isStrided == 0 {
		return w, packed, true
	}
	if len(packed) < strideBytes {
		return w, nil, false
	}
	w.size, w.count, w.stride = w.size&^isStrided, int(le.Uint32(packed)), int(le.Uint64(packed[4:]))
	return w, packed[strideBytes:], true
}

func (r readRequest) all() iter.Seq[row] {
	return func(yield func(row) bool) {
		for w, rest, whole := cutRow(r.rows); whole && yield(w); {
			w, rest, whole = cutRow(rest)
		}
	}
}

func codeReadRequest(c *call.Coder, r *readRequest) {
	call.U64(c, &r.grantID)
	call.Bounded(c, &r.count, "the number of runs in a read", 0, maxStridedRuns)
	if call.Rest(c, &r.rows); !c.Reading() {
		return
	}
	rest, whole := []byte(r.rows), true
	for i := 0; i < r.count && whole; i++ {
		_, rest, whole = cutRow(rest)
	}
	if !whole || len(rest) > 0 {
		c.Failf("a read of %d runs has %d bytes for them", r.count, len(r.rows))
	}
}

// check returns the size of a request that asks only for what is granted.
func (r readRequest) check(granted Granted) (total int, _ error) {
	regions, runs := granted.Regions(), 0
	for w := range r.all() {
		if runs += w.count; runs > maxStridedRuns {
			return 0, status.Errorf(status.ResourceExhausted, "a read asks for more than the limit of %d runs", maxStridedRuns)
		}
		if total += w.size * w.count; total > maxChunkBytes {
			return 0, status.Errorf(status.ResourceExhausted, "a read asks for more than the limit of %d bytes", maxChunkBytes)
		}
		if !w.inside(regions) {
			return 0, status.Errorf(status.OutOfRange, "%d bytes at offset %d of tensor %d lie outside the cache", w.size, w.offset, w.region)
		}
		if low, span := w.bounds(); w.count > 1 && span <= nearBytes && granted.Covers(w.region, low, span) {
			continue
		}
		for run := range w.count {
			if offset := w.offset + run*w.stride; !granted.Covers(w.region, offset, w.size) {
				return 0, status.Errorf(status.PermissionDenied, "%d bytes at offset %d of tensor %d were not offered", w.size, offset, w.region)
			}
		}
	}
	return total, nil
}

// bounds returns the range that has all the runs.
func (w row) bounds() (offset, size int) {
	reach := (w.count - 1) * w.stride
	return w.offset + min(reach, 0), max(reach, -reach) + w.size
}

// inside needs a count that is bounded.
func (w row) inside(regions []memory.Region) bool {
	if w.region >= len(regions) || w.size == 0 || w.count == 0 {
		return false
	}
	size := regions[w.region].Len()
	low, span := w.bounds()
	return -size <= w.stride && w.stride <= size && 0 <= w.offset && 0 <= low && low <= size-span
}
