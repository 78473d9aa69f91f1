package tensor

import (
	"podlink/engine/memory"
	"podlink/engine/wire"
)

// WriteSpec appends a type and shape to a record.
func WriteSpec(w *wire.Writer, dtype DType, shape []int64) {
	w.U8(uint8(dtype.Kind))
	w.U8(dtype.Bits)
	w.U8(uint8(len(shape)))
	for _, n := range shape {
		w.I64(n)
	}
}

// ReadSpec reads and checks what WriteSpec wrote, and adds the size in bytes. So it refuses strings.
func ReadSpec(r *wire.Reader) (dtype DType, shape []int64, size int) {
	dtype, shape = readSpec(r)
	return dtype, shape, fixedSize(r, dtype, shape)
}

// WriteDescription appends t's type and shape to a record, and its size if those do not give it.
func (t *Tensor) WriteDescription(w *wire.Writer) {
	if WriteSpec(w, t.DType, t.Shape); t.DType == String {
		w.U64(uint64(t.Data.Len()))
	}
}

// ReadDescription reads what WriteDescription wrote, and returns the size that t's data must have.
// Once t has that data, it must pass Check.
func (t *Tensor) ReadDescription(r *wire.Reader) (size int) {
	if t.DType, t.Shape = readSpec(r); t.DType != String {
		return fixedSize(r, t.DType, t.Shape)
	}
	given := r.U64()
	if given > memory.MaxBytes {
		r.Failf("%v", tooLarge(t.DType, t.Shape))
		return 0
	}
	return int(given)
}

func readSpec(r *wire.Reader) (dtype DType, shape []int64) {
	dtype = DType{Kind: Kind(r.U8()), Bits: r.U8()}
	shape = make([]int64, r.U8())
	for i := range shape {
		shape[i] = r.I64()
	}
	return dtype, shape
}

func fixedSize(r *wire.Reader, dtype DType, shape []int64) int {
	size, err := ByteSize(dtype, shape)
	if err != nil {
		r.Failf("%v", err)
	}
	return size
}
