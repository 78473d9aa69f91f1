package respcache

import "podlink/engine/tensor"

// TensorResponse is the Response that a TensorFlow worker caches.
type TensorResponse struct {
	Tensor tensor.Tensor
	// IsDead says that the value lies on a branch of the graph that was not taken.
	IsDead bool
}

// Retain implements Response.
func (r TensorResponse) Retain() { r.Tensor.Retain() }

// Release implements Response.
func (r TensorResponse) Release() { r.Tensor.Release() }

// Bytes implements Response.
func (r TensorResponse) Bytes() int { return r.Tensor.Data.Len() }
