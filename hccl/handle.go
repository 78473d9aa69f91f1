package hccl

import (
	"context"
	"errors"
	"net/netip"
	"unsafe"

	"podlink/engine/status"
)

const (
	// window is the most sends outstanding on a connection. It stays below the
	// vendor's 96, because each refusal costs a request record for good.
	window = 64
	// smallBytes is the size up to which a message is copied to the handle's own memory,
	// which the vendor may keep when a request's outcome is unknown.
	smallBytes = 128
)

// scratch is all the memory of ours that calls on one handle read or write.
type scratch struct {
	opened, message        uintptr
	receive                [1]uintptr
	found, count, finished int32
	address                rawAddress
	probed                 rawStatus

	sends    [window]uintptr
	indices  [window]int32
	statuses [window]rawStatus
	pieces   [MaxPieces]uintptr
	counts   [MaxPieces]int32

	outbox [window][smallBytes]byte
	inbox  [smallBytes]byte
}

func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

func startOf(data []byte) uintptr {
	if len(data) == 0 {
		return 0
	}
	return addressOf(&data[0])
}

// handle is an HcclConn. The vendor allows one call on it at a time.
type handle struct {
	caller
	fabric *Fabric
	raw    uintptr
	*scratch
	memory block
	claim  *claim
}

// newHandle returns a handle that has yet to be opened or accepted.
func (f *Fabric) newHandle() (*handle, error) {
	lib, err := f.library()
	if err != nil {
		return nil, err
	}
	b, err := f.allocate(lib, int(unsafe.Sizeof(scratch{})))
	if err != nil {
		return nil, err
	}
	clear(b.data)
	return &handle{caller: caller{library: lib}, fabric: f, memory: b, scratch: (*scratch)(unsafe.Pointer(&b.data[0]))}, nil
}

func (h *handle) allocate(size int) (block, error) { return h.fabric.allocate(h.library, size) }

func (h *handle) free(b block) { h.fabric.free(h.library, b) }

func (h *handle) open() error {
	h.opened = 0
	if r := h.call(fnOpen, addressOf(&h.opened)); r != success {
		return callError(fnOpen, r)
	}
	if h.raw = h.opened; h.raw == 0 {
		return status.Errorf(status.Internal, "%s gave a null handle", symbols[fnOpen])
	}
	return nil
}

func (h *handle) connect(ctx context.Context, local, remote netip.AddrPort) (err error) {
	if h.claim, err = h.library.claims.take(claim{address: local}, remote); err != nil {
		return err
	}
	if err := h.open(); err != nil {
		return err
	}
	if err := h.repeatOnAgain(ctx, fnBind, h.claim.address); err != nil {
		return err
	}
	switch err := h.repeatOnAgain(ctx, fnConnect, remote); {
	case errors.Is(err, unavailable):
		return status.Errorf(status.ResourceExhausted, "%w: a process can dial one connection to each IP, and hold 512 in all", err)
	case errors.Is(err, badParameter): // a listener may have accepted a peer meanwhile
		return h.library.claims.explain(h.claim.address, err)
	default:
		return err
	}
}

// callWithAddress makes one call of Bind or Connect.
func (h *handle) callWithAddress(fn function, address netip.AddrPort) error {
	h.address = toRawAddress(address)
	return callError(fn, h.call(fn, h.raw, addressOf(&h.address)))
}

// repeatOnAgain repeats Bind or Connect for as long as it says AGAIN. It makes one call
// even if ctx has ended.
func (h *handle) repeatOnAgain(ctx context.Context, fn function, address netip.AddrPort) error {
	start := clock()
	for {
		err := h.callWithAddress(fn, address)
		switch {
		case !errors.Is(err, again):
			return err
		case ctx.Err() == nil:
			rest(min(max((clock()-start)/4, activePause), restingPause))
		case fn == fnBind:
			return status.Annotate(status.FromContext(ctx), "the RDMA device at %s is not ready", address.Addr())
		default:
			return status.Annotate(status.FromContext(ctx), "no HCCL listener has answered")
		}
	}
}

// closeRaw closes the HcclConn, if there is one. It is gone even if that fails.
func (h *handle) closeRaw(fn function) error {
	if h.raw == 0 {
		return nil
	}
	raw := h.raw
	h.raw = 0
	return callError(fn, h.call(fn, raw))
}

// close frees the handle. Call it once.
func (h *handle) close(fn function) error {
	err := h.closeRaw(fn)
	h.library.claims.release(h.claim)
	h.free(h.memory)
	h.scratch = nil
	h.fabric.retire(&h.caller)
	return err
}
