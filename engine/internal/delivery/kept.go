package delivery

import (
	"slices"
	"sync/atomic"

	"podlink/engine/memory"
	"podlink/engine/tensor"
)

// A small tensor that the user keeps, such as a label, keeps the whole pack that it came
// in. Once that adds up, small tensors are copied out of their packs as they arrive. A
// user who keeps nothing pays for no copy.
const (
	maxKeptPackBytes = 8 << 20
	// pieceBytes bounds a buffer into which several tensors of one size are copied.
	pieceBytes = 4 << 10
)

// keptPackBytes is the size of the packs in this process that have outlived their delivery.
var keptPackBytes atomic.Int64

// receivedPack is the buffer of a delivery's small tensors.
type receivedPack struct {
	data   memory.Buffer
	pieces []memory.Buffer
}

// receivePack takes the delivery's reference to its pack over, and puts a wrapper in its place.
// When the wrapper is released, the pack counts as kept for as long as a tensor still refers to it.
func receivePack(delivered *memory.Buffer) (*receivedPack, error) {
	data, size := *delivered, int64(delivered.Len())
	if size == 0 {
		return &receivedPack{data: data}, nil
	}
	if data.InSharedPool() { // from a worker in this process
		isolated, err := data.Isolate()
		if err != nil {
			return nil, err
		}
		data.Release()
		data = isolated
	}
	p := &receivedPack{data: data.Alias(func() { keptPackBytes.Add(-size) })}
	*delivered = memory.Wrap(data.Bytes(), func() {
		keptPackBytes.Add(size)
		p.data.Release()
		memory.ReleaseAll(p.pieces)
	})
	return p, nil
}

// spread moves the small tensors of the batches out of the pack.
func (p *receivedPack) spread(batches []tensor.Batch) error {
	bySize := map[int][]*memory.Buffer{}
	for _, b := range batches {
		for i := range b.Tensors {
			data := &b.Tensors[i].Data
			if step := aligned(data.Len()); isSmall(data.Len()) && step > 0 {
				bySize[step] = append(bySize[step], data)
			}
		}
	}
	for step, alike := range bySize {
		for together := range slices.Chunk(alike, max(1, pieceBytes/step)) {
			piece, err := memory.Alloc(len(together) * step)
			if err != nil {
				return err
			}
			p.pieces = append(p.pieces, piece)
			for i, data := range together {
				moved := piece.Slice(i*step, data.Len())
				copy(moved.Bytes(), data.Bytes())
				*data = moved
			}
		}
	}
	return nil
}
