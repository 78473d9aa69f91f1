package delivery

import (
	"slices"

	"podlink/engine/memory"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/engine/wire"
)

// Batches travel as runs: a layout, and the number of batches in a row that have it. Their
// small tensors are copied into the first buffer, the pack, each at an aligned offset. Every
// large tensor is a buffer of its own, and is not copied.

const (
	// maxTensors lets any batch follow others that do not yet fill a delivery.
	maxTensors = tensor.MaxBatchTensors + MaxWeight/TensorWeight
	// The description of a tensor, and that of a run, take at least these many bytes.
	leastSpecBytes = 3
	leastRunBytes  = 12
)

// Weight is about what a batch costs to keep and to send, in bytes.
func Weight(b tensor.Batch) int {
	return b.PayloadBytes() + len(b.Structure) + TensorWeight*len(b.Tensors)
}

// Fitting returns how many of every stride-th element go into one delivery.
func Fitting(elements []taskrunner.Element, stride, credit int) int {
	n, total := 0, 0
	for ; n < credit && n*stride < len(elements); n++ {
		if total += Weight(elements[n*stride].Batch); n > 0 && total > MaxWeight {
			break
		}
	}
	return n
}

func isSmall(size int) bool { return size < memory.ShareThreshold }

func aligned(size int) int { return (size + memory.Alignment - 1) &^ (memory.Alignment - 1) }

// Pack describes the elements in w, and returns buffers with references of their own.
func Pack(w *wire.Writer, elements []taskrunner.Element, pool *memory.Pool) ([]memory.Buffer, error) {
	smallBytes := 0
	for i := range elements {
		for j := range elements[i].Tensors {
			if size := elements[i].Tensors[j].Data.Len(); isSmall(size) {
				smallBytes += aligned(size)
			}
		}
	}
	small, err := pool.Alloc(smallBytes)
	if err != nil {
		return nil, err
	}
	buffers, room := []memory.Buffer{small}, small.Bytes()
	for i := range elements {
		for j := range elements[i].Tensors {
			if data := elements[i].Tensors[j].Data; isSmall(data.Len()) {
				room = room[aligned(copy(room, data.Bytes())):]
			} else {
				buffers = append(buffers, data.Retain())
			}
		}
	}
	writeRuns(w, elements)
	return buffers, nil
}

func writeRuns(w *wire.Writer, elements []taskrunner.Element) {
	for len(elements) > 0 {
		first, n := &elements[0].Batch, 1
		for n < len(elements) && tensor.SameLayout(first, &elements[n].Batch) {
			n++
		}
		w.Count(n)
		w.Text(first.Structure)
		w.Count(len(first.Tensors))
		for i := range first.Tensors {
			first.Tensors[i].WriteDescription(w)
		}
		elements = elements[n:]
	}
}

// Unpack reads the rest of r. The batches share the buffers' references, of which it
// may replace the first.
func Unpack(r *wire.Reader, buffers []memory.Buffer) ([]tensor.Batch, error) {
	if len(buffers) == 0 {
		r.Failf("a delivery has no buffers")
		return nil, r.Err()
	}
	received, err := receivePack(&buffers[0])
	if err != nil {
		return nil, err
	}
	u := unpacker{r: r, small: received.data, large: buffers[1:]}
	for r.Len() >= leastRunBytes {
		u.readRun()
	}
	if u.small.Len() > 0 || len(u.large) > 0 {
		r.Failf("a delivery has %d bytes and %d buffers that belong to no tensor", u.small.Len(), len(u.large))
	}
	if err = r.Finish(); err == nil && keptPackBytes.Load() > maxKeptPackBytes {
		err = received.spread(u.batches)
	}
	return u.batches, err
}

type unpacker struct {
	r       *wire.Reader
	small   memory.Buffer
	large   []memory.Buffer
	batches []tensor.Batch
	tensors int
}

func (u *unpacker) readRun() {
	n := int(u.r.U32())
	if room := MaxBatches - len(u.batches); n < 1 || n > room {
		u.r.Failf("the length of a run of batches is %d, but must be from 1 to %d", n, room)
		return
	}
	structure, width := u.r.Text(), u.r.Count(leastSpecBytes)
	if u.tensors += n * width; u.tensors > maxTensors {
		u.r.Failf("a delivery has more than %d tensors", maxTensors)
	}
	if u.r.Err() != nil {
		return
	}
	tensors := make([]tensor.Tensor, n*width)
	for i := 0; i < len(tensors) && u.r.Err() == nil; i++ {
		var size int
		if i < width {
			size = tensors[i].ReadDescription(u.r)
		} else {
			tensors[i], size = tensors[i-width], tensors[i-width].Data.Len()
		}
		t := &tensors[i]
		if t.Data = u.nextData(size); t.DType == tensor.String { // other types need only the right size
			if err := tensor.Check(t.DType, t.Shape, t.Data.Bytes()); err != nil {
				u.r.Failf("%v", err)
			}
		}
	}
	u.batches = slices.Grow(u.batches, n)
	for i := range n {
		u.batches = append(u.batches, tensor.Batch{Tensors: tensors[i*width : (i+1)*width : (i+1)*width], Structure: structure})
	}
}

func (u *unpacker) nextData(size int) (data memory.Buffer) {
	switch step := aligned(size); {
	case size == 0:
	case isSmall(size) && step <= u.small.Len():
		data, u.small = u.small.Slice(0, size), u.small.Slice(step, u.small.Len()-step)
	case !isSmall(size) && len(u.large) > 0 && u.large[0].Len() == size:
		data, u.large = u.large[0], u.large[1:]
	default:
		u.r.Failf("a delivery lacks the %d bytes of a tensor", size)
	}
	return data
}
