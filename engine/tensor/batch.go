package tensor

// Batch is an ordered list of tensors, its components.
type Batch struct {
	Tensors []Tensor
	// Structure tells a binding how the components nest in the host's language.
	// The engine reads it only to expand columns. It is empty for a plain list.
	Structure string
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
