package respcache

import "podlink/engine/tensor"

// TensorResponse is the Response that a TensorFlow worker caches.
type TensorResponse struct {
	Tensor tensor.Tensor
	// IsDead says that the value lies on a branch of the graph that was not taken.
	IsDead bool

	_ [15]byte // copies stall the core unless the size is a multiple of 16
}

// Retain implements Response.
func (r TensorResponse) Retain() { r.Tensor.Data.Retain() }

// Release implements Response.
func (r TensorResponse) Release() { r.Tensor.Data.Release() }

// Bytes implements Response.
func (r TensorResponse) Bytes() int { return r.Tensor.Data.Len() }
