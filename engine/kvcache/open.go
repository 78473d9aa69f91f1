package kvcache

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"podlink/engine/internal/mover"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// This is the owner's part in opening a cache. source.go has the reader's.

func (s *Service) serveFind(_ *rpc.Session, name string) (cache uint64, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.names[name]
	if e == nil {
		return 0, status.Errorf(status.NotFound, "the peer has no cache of that name; it serves %s", listNames(s.names))
	}
	return e.grant.ID, nil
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

func (s *Service) serveOpen(from *rpc.Session, grantID uint64) (opened, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g, err := s.granted(grantID, from)
	if err != nil {
		return opened{}, err
	}
	p, err := s.partnerOf(from)
	if err != nil {
		return opened{}, err
	}
	e := g.entry
	p.opened[e] = true
	// A mapping shows the whole cache, so one with no name is not lent.
	var shared memory.Buffer
	if e.name != "" {
		shared = e.cache.whole
	}
	return opened{
		Description: Description{e.cache.layout, e.access != ReadWrite},
		grant:       e.grant.Grant, name: e.name,
		export: mover.NewExport(from, &s.table, e.cache.regions, shared),
	}, nil
}
