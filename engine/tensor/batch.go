package tensor

import "slices"

// The limits of a batch.
const (
	MaxBatchTensors   = 1 << 16
	MaxStructureBytes = 8 << 20
	// MaxDepth is how deep the containers of a structure may nest.
	MaxDepth = 32
	// MaxNameBytes bounds the names of a batch's tensors together. Each repeats the
	// keys above it, so they can be far longer than the structure.
	MaxNameBytes = 64 << 20
)

// Batch is an ordered list of tensors, its components.
type Batch struct {
	Tensors []Tensor
	// Structure says how the components nest, and so names them. It is empty for a
	// plain list. The function Structure makes one, and docs/batches.md specifies it.
	Structure string
}

// Names returns the name of each component; see the function Names.
func (b Batch) Names() ([]string, error) { return Names(b.Structure, len(b.Tensors)) }

// Find returns the component with a name, and adds no reference; see Index.
func (b Batch) Find(name string) (Tensor, error) {
	i, err := Index(b.Structure, len(b.Tensors), name)
	if err != nil {
		return Tensor{}, err
	}
	return b.Tensors[i], nil
}

// SameLayout reports whether two batches differ in nothing but the contents of their tensors.
func SameLayout(a, b *Batch) bool {
	if a.Structure != b.Structure || len(a.Tensors) != len(b.Tensors) {
		return false
	}
	for i := range a.Tensors {
		x, y := &a.Tensors[i], &b.Tensors[i]
		if x.DType != y.DType || x.Data.Len() != y.Data.Len() || !slices.Equal(x.Shape, y.Shape) {
			return false
		}
	}
	return true
}

// Retain adds a reference to every component and returns b.
func (b Batch) Retain() Batch {
	for i := range b.Tensors {
		b.Tensors[i].Data.Retain()
	}
	return b
}

// Release drops a reference to every component.
func (b Batch) Release() {
	for i := range b.Tensors {
		b.Tensors[i].Data.Release()
	}
}

// PayloadBytes returns the size of all components together.
func (b Batch) PayloadBytes() int {
	total := 0
	for i := range b.Tensors {
		total += b.Tensors[i].Data.Len()
	}
	return total
}
