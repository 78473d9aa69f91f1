package kvcache

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

const (
	boardSlots = 1 << 17
	slotBytes  = 8
)

// errRevoked is the only NOT_FOUND that a call under a grant gives.
var errRevoked = status.Errorf(status.NotFound, "the owner took the blocks back")

func isRevoked(err error) bool { return errors.Is(err, errRevoked) }

// recognizeRevoked finds errRevoked in the outcome of a call under a grant.
func recognizeRevoked(err error) error {
	if status.CodeOf(err) == status.NotFound {
		return errRevoked
	}
	return err
}

// ticket names a grant. The grant stands for as long as its slot of the board
// holds its id, which is random.
type ticket struct {
	slot uint32
	id   uint64
}

func (t ticket) write(w *wire.Writer) {
	w.U32(t.slot)
	w.U64(t.id)
}

func readTicket(r *wire.Reader) ticket {
	t := ticket{r.U32(), r.U64()}
	if t.slot >= boardSlots || t.id == 0 {
		r.Failf("a ticket has slot %d and id %d", t.slot, t.id)
	}
	return t
}

func (t ticket) word(board []byte) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&board[t.slot*slotBytes]))
}

func (t ticket) standsOn(board []byte) bool { return t.word(board).Load() == t.id }

// board is the memory in which peers on this host see which grants stand.
type board struct {
	memory memory.Buffer // made on first use
	used   uint32
	free   []uint32
}

func (b *board) post() (t ticket, err error) {
	if b.memory.Len() == 0 {
		if b.memory, err = memory.AllocShared(boardSlots * slotBytes); err != nil {
			return t, err
		}
	}
	switch last := len(b.free) - 1; {
	case last >= 0:
		t.slot, b.free = b.free[last], b.free[:last]
	case b.used == boardSlots:
		return t, status.Errorf(status.ResourceExhausted, "this node has %d caches, holds and running pushes, which is the limit", boardSlots)
	default:
		t.slot = b.used
		b.used++
	}
	t.id = rand.Uint64() | 1
	t.word(b.memory.Bytes()).Store(t.id)
	return t, nil
}

func (b *board) erase(t ticket) {
	// A swap, unlike a store, is also ordered before the owner's later writes to the blocks.
	t.word(b.memory.Bytes()).Swap(0)
	b.free = append(b.free, t.slot)
}

func (b *board) close() {
	b.memory.Release()
	*b = board{}
}

// grant is leave to read a cache, or some of its blocks.
type grant struct {
	ticket
	entry *entry
	gate  memory.Gate
	// A grant of some blocks is only for some peers. The service's lock guards the list.
	part     side
	sessions []*rpc.Session

	sorting sync.Once
	sorted  []int32
}

func (g *grant) whole() bool { return g == g.entry.grant }

func (g *grant) writable() bool { return g.whole() && g.entry.access == ReadWrite }

// covers reports whether an extent that lies in the cache may be read.
func (g *grant) covers(tensor, offset, size int) bool {
	if g.entry.name != "" {
		return true // the peer could ask for it by name
	}
	g.sorting.Do(func() { g.sorted = slices.Compact(slices.Sorted(slices.Values(g.part.blocks))) })
	blockBytes := g.entry.cache.layout.BlockBytes()
	first, last := int32(offset/blockBytes), int32((offset+size-1)/blockBytes)
	at, found := slices.BinarySearch(g.sorted, first)
	at += int(last - first)
	return found && at < len(g.sorted) && g.sorted[at] == last && g.part.layers.contains(tensor)
}

// issue needs the lock.
func (s *Service) issue(g *grant) (err error) {
	if g.entry.transfers == nil {
		return errCacheClosed
	}
	if g.ticket, err = s.board.post(); err == nil {
		g.gate.Parent = &g.entry.cache.gate
		s.grants[g.id] = g
	}
	return err
}

// revoke needs the lock, and may be repeated. Bytes that are read from now on
// reach no transfer that succeeds.
func (s *Service) revoke(g *grant) {
	if s.grants[g.id] == g {
		delete(s.grants, g.id)
		s.board.erase(g.ticket)
		g.gate.Close()
	}
}

// granted needs the lock.
func (s *Service) granted(id uint64, to *rpc.Session) (*grant, error) {
	g := s.grants[id]
	if g != nil && (g.whole() && g.entry.name != "" || slices.Contains(g.sessions, to)) {
		return g, nil
	}
	return nil, errRevoked
}
