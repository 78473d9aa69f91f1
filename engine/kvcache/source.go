package kvcache

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// path is how bytes get from a source into this process.
type path int32

const (
	// streamed bytes come in the replies to calls.
	streamed path = iota
	// mapped bytes are copied from the owner's memory, which is mapped here.
	mapped
	// crossProcess bytes are copied from the owner's memory by the kernel.
	crossProcess
)

var pathNames = [...]string{"streamed", "mapped", "cross_process"}

// Description is what a peer says about one of its caches.
type Description struct {
	Layout
	ReadOnly bool
}

// source is a peer's cache, opened for one session.
type source struct {
	Description
	partner *partner
	ticket  ticket
	name    string
	way     atomic.Int32 // a path

	// gate guards what is borrowed.
	gate     memory.Gate
	borrowed []memory.Buffer
	board    []byte
	tensors  []memory.Buffer // if mapped

	// These say where things are in the owner's process.
	pid          int
	boardAddress uintptr
	addresses    []uintptr
}

func (src *source) path() path { return path(src.way.Load()) }

func (src *source) close() {
	src.gate.Close()
	memory.ReleaseAll(src.borrowed)
}

// fallBack makes the source's bytes come through the link from now on.
func (src *source) fallBack(why error) {
	if path(src.way.Swap(int32(streamed))) != streamed {
		src.reportFallback(why)
	}
}

func (src *source) reportFallback(why error) {
	s := src.partner.service
	s.meters.fallbacks.Add(1)
	s.hub.Log().Warn("a peer's cache cannot be read in place, so its blocks go through a socket, which is slower",
		"cache", src.name, "peer", peerName(src.partner.session), "error", why)
}

func (s *Service) serveFind(_ *rpc.Session, body []byte) (rpc.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.names[string(body)]
	if e == nil {
		return rpc.Message{}, status.Errorf(status.NotFound, "the peer has no cache of that name; it serves %s", listNames(s.names))
	}
	var w wire.Writer
	w.U64(e.grant.id)
	return rpc.Message{Body: w}, nil
}

func listNames(names map[string]*entry) string {
	const shown = 8
	if len(names) == 0 {
		return "none"
	}
	list := slices.Sorted(maps.Keys(names))[:min(len(names), shown)]
	for i, name := range list {
		list[i] = strconv.Quote(name)
	}
	if len(names) > shown {
		list = append(list, "...")
	}
	return strings.Join(list, ", ")
}

// find returns the identity of the peer's cache of that name.
func (p *partner) find(ctx context.Context, name string) (uint64, error) {
	r, err := p.call(ctx, findMethod, wire.Writer(name))
	if err != nil {
		return 0, err
	}
	return r.U64(), r.Finish()
}

// serveOpen describes the cache of a grant. A peer on this host also gets the
// board, and the cache's memory or where to find it.
func (s *Service) serveOpen(from *rpc.Session, body []byte) (rpc.Message, error) {
	r := wire.NewReader(body)
	id := r.U64()
	if err := r.Finish(); err != nil {
		return rpc.Message{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	g, err := s.granted(id, from)
	if err != nil {
		return rpc.Message{}, err
	}
	p, err := s.partnerOf(from)
	if err != nil {
		return rpc.Message{}, err
	}
	e, nearby := g.entry, from.Info().Lends
	p.opened[e] = true

	var w wire.Writer
	e.grant.write(&w)
	w.Text(e.name)
	e.cache.layout.write(&w)
	w.Bool(e.access != ReadWrite)
	w.Bool(nearby)
	if !nearby {
		return rpc.Message{Body: w}, nil
	}
	w.U64(uint64(addressOf(s.board.memory.Bytes())))
	for _, data := range e.cache.tensors {
		w.U64(uint64(addressOf(data.Bytes())))
	}
	lent := []memory.Buffer{s.board.memory.Retain()}
	// A loan shows the whole cache, so one with no name is not lent.
	if e.name != "" && e.cache.whole.Len() > 0 {
		lent = append(lent, e.cache.whole.Retain())
	}
	return rpc.Message{Body: w, Buffers: lent, LendOnly: true}, nil
}

// readSource takes over the reply's buffers, unless it fails.
func readSource(reply rpc.Message) (*source, error) {
	r := wire.NewReader(reply.Body)
	for _, borrowed := range reply.Buffers {
		borrowed.Follow()
	}
	src := &source{ticket: readTicket(r), name: r.Text(), borrowed: reply.Buffers}
	src.Layout, src.ReadOnly = readLayout(r), r.Bool()
	if nearby := r.Bool(); nearby {
		src.boardAddress, src.addresses = uintptr(r.U64()), make([]uintptr, src.Tensors)
		for i := range src.addresses {
			src.addresses[i] = uintptr(r.U64())
		}
	}
	return src, r.Finish()
}

// choosePath takes the fastest way that the peer's answer allows.
func (src *source) choosePath() {
	info := src.partner.session.Info()
	if !info.Lends || src.addresses == nil {
		return
	}
	borrowed := func(i, size int) bool {
		return i < len(src.borrowed) && src.borrowed[i].Len() == size && addressOf(src.borrowed[i].Bytes())%slotBytes == 0
	}
	if !borrowed(0, boardSlots*slotBytes) {
		src.reportFallback(status.Errorf(status.Unavailable, "the peer could not share memory, or this process has no room to map it"))
		return
	}
	src.board, src.pid = src.borrowed[0].Bytes(), info.PID
	switch {
	case borrowed(1, src.Tensors*src.stride()):
		src.tensors = src.cut(src.borrowed[1])
		src.way.Store(int32(mapped))
	case src.pid != 0:
		src.way.Store(int32(crossProcess))
	default:
		src.reportFallback(status.Errorf(status.Unavailable, "the peer's process is not visible from here"))
	}
}

// known returns the source for a cache if it is open.
func (p *partner) known(cache uint64) *source {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sources[cache]
}

// open returns the source for a cache, and opens it under a grant if need be.
func (p *partner) open(ctx context.Context, cache, grant uint64) (*source, error) {
	if src := p.known(cache); src != nil {
		return src, nil
	}
	if err := p.opening.acquire(ctx); err != nil {
		return nil, err
	}
	defer p.opening.release()
	if src := p.known(cache); src != nil {
		return src, nil
	}
	var w wire.Writer
	w.U64(grant)
	reply, err := p.session.Call(ctx, rpc.Request{Method: openMethod, Message: rpc.Message{Body: w}, Follow: true})
	if err != nil {
		return nil, recognizeRevoked(err)
	}
	src, err := readSource(reply)
	if err == nil && src.ticket.id != cache {
		err = status.Errorf(status.InvalidArgument, "malformed message: the peer described another cache")
	}
	if err == nil {
		src.partner, src.gate.Parent = p, &p.gate
		src.choosePath()
		err = p.keep(src)
	}
	if err != nil {
		reply.Release()
		return nil, err
	}
	return src, nil
}

func (p *partner) keep(src *source) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.sources == nil:
		return p.whyGone()
	case src.board != nil && !src.ticket.standsOn(src.board):
		return errRevoked // the news of that may have overtaken the reply
	case len(p.sources) >= 2*MaxCaches:
		return status.Errorf(status.ResourceExhausted, "peer %s has more caches than a node may", p.session)
	}
	p.sources[src.ticket.id] = src
	return nil
}

// announceClosed lets a peer give the memory of a cache back.
func announceClosed(to *rpc.Session, e *entry) {
	var w wire.Writer
	w.U64(e.grant.id)
	to.Start(rpc.Request{Method: closedMethod, Message: rpc.Message{Body: w}}, func(reply rpc.Message, _ error) { reply.Release() })
}

func (s *Service) serveClosed(from *rpc.Session, body []byte) (rpc.Message, error) {
	r := wire.NewReader(body)
	id := r.U64()
	if err := r.Finish(); err != nil {
		return rpc.Message{}, err
	}
	p, err := s.meet(from)
	if err != nil {
		return rpc.Message{}, err
	}
	p.mu.Lock()
	src := p.sources[id]
	delete(p.sources, id)
	p.mu.Unlock()
	if src != nil {
		// Unmapping a large cache takes too long for the connection's reader.
		s.spawn(src.close, func(error) { src.close() })
	}
	return rpc.Message{}, nil
}
