package kvcache

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

var errCacheClosed = status.Errorf(status.FailedPrecondition, "the cache is closed")

// Cache is the memory of a paged cache. It needs no node; Service.Add lets it
// take part in transfers. Its methods may be called from any goroutine.
type Cache struct {
	layout Layout
	// Each tensor has a reference of its own.
	tensors []memory.Buffer
	// whole spans the tensors of an allocated cache, and shares their references.
	whole   memory.Buffer
	gate    memory.Gate
	closing sync.Once
	entry   atomic.Pointer[entry]
}

// Allocate makes a cache of zeros, which peers on this host can map. Its tensors
// start at multiples of TensorAlignment.
func Allocate(layout Layout) (*Cache, error) {
	if err := layout.check(); err != nil {
		return nil, err
	}
	layout.Shape = slices.Clone(layout.Shape)
	whole, err := memory.AllocCache(layout.Tensors * layout.stride())
	if err != nil {
		return nil, err
	}
	defer whole.Release()
	return &Cache{layout: layout, tensors: memory.RetainAll(layout.cut(whole)), whole: whole}, nil
}

// Wrap makes a cache of the caller's tensors, and takes references of its own.
func Wrap(tensors []tensor.Tensor) (*Cache, error) {
	layout := Layout{Tensors: len(tensors), DType: tensor.Uint8}
	if len(tensors) > 0 {
		layout.DType, layout.Shape = tensors[0].DType, tensors[0].Shape
	}
	if err := layout.check(); err != nil {
		return nil, err
	}
	buffers := make([]memory.Buffer, len(tensors))
	for i, t := range tensors {
		switch {
		case t.DType != layout.DType:
			return nil, status.Errorf(status.InvalidArgument, "tensor %d has dtype %v, but tensor 0 has %v", i, t.DType, layout.DType)
		case !slices.Equal(t.Shape, layout.Shape):
			return nil, status.Errorf(status.InvalidArgument, "tensor %d has shape %v, but tensor 0 has %v", i, t.Shape, layout.Shape)
		case t.Data.Len() != layout.TensorBytes():
			return nil, status.Errorf(status.InvalidArgument, "tensor %d has %d bytes, but its shape needs %d", i, t.Data.Len(), layout.TensorBytes())
		}
		buffers[i] = t.Data
	}
	if err := checkApart(buffers); err != nil {
		return nil, err
	}
	return &Cache{layout: layout, tensors: memory.RetainAll(buffers)}, nil
}

func checkApart(buffers []memory.Buffer) error {
	order := make([]int, len(buffers))
	for i := range order {
		order[i] = i
	}
	start := func(i int) uintptr { return addressOf(buffers[i].Bytes()) }
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(start(a), start(b)) })
	for i, next := range order[1:] {
		if start(next)-start(order[i]) < uintptr(buffers[next].Len()) {
			return status.Errorf(status.InvalidArgument, "tensors %d and %d share memory", order[i], next)
		}
	}
	return nil
}

func addressOf(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

// Layout describes the cache.
func (c *Cache) Layout() Layout { return c.layout }

// ReadOnly reports whether a tensor must not be written to, so that the cache has to be Immutable.
func (c *Cache) ReadOnly() bool { return slices.ContainsFunc(c.tensors, memory.Buffer.ReadOnly) }

// Gate closes with the cache.
func (c *Cache) Gate() *memory.Gate { return &c.gate }

// Bytes returns the memory of a tensor, to be touched only from inside the gate.
func (c *Cache) Bytes(tensor int) []byte { return c.tensors[tensor].Bytes() }

// Tensors returns a new reference to each tensor. Those of an allocated cache
// outlive Close.
func (c *Cache) Tensors() ([]tensor.Tensor, error) {
	if !c.gate.Enter() {
		return nil, errCacheClosed
	}
	defer c.gate.Leave()
	tensors := make([]tensor.Tensor, len(c.tensors))
	for i, data := range c.tensors {
		tensors[i] = tensor.Tensor{DType: c.layout.DType, Shape: c.layout.Shape, Data: data.Retain()}
	}
	return tensors, nil
}

// Close ends the cache's transfers and holds, and drops its references. Once it
// has returned nothing writes to the memory, and no transfer succeeds with bytes
// that were read afterwards. It may be repeated, but not from inside the gate.
func (c *Cache) Close() {
	c.closing.Do(func() {
		c.gate.Close()
		if e := c.entry.Load(); e != nil {
			e.service.remove(e)
		}
		memory.ReleaseAll(c.tensors)
	})
}
