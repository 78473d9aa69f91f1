package kvcache

import (
	"context"

	"podlink/engine/internal/call"
	"podlink/engine/internal/mover"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// EventKind says what happened to a cache.
type EventKind uint8

// The kinds of event.
const (
	// Read says that a peer's pull with a tag is complete.
	Read EventKind = iota + 1
	// Written says that a peer's push with a tag is complete.
	Written
	// Released says that the blocks of a hold are free again.
	Released
)

// Event is news for the owner of a cache. Each comes once.
type Event struct {
	Kind  EventKind
	Cache string
	// Peer names the peer that caused the event, if one did.
	Peer string
	// Tag is set for Read and Written, and Key and Reason for Released.
	Tag, Key string
	Reason   Reason
}

// NextEvent waits for an event. It returns one that is there even if ctx has ended.
func (s *Service) NextEvent(ctx context.Context) (Event, error) {
	events, err := s.events.Take(ctx, 1)
	if err != nil {
		return Event{}, status.Annotate(err, "wait for a cache event")
	}
	return events[0], nil
}

// WaitForEvent waits until there is an event, and leaves it for NextEvent.
func (s *Service) WaitForEvent(ctx context.Context) error {
	return status.Annotate(s.events.Wait(ctx), "wait for a cache event")
}

// checkEventRoom needs the lock.
func (s *Service) checkEventRoom() error {
	if s.events.Len()+s.countHolds() >= MaxEvents {
		return status.Errorf(status.ResourceExhausted, "the cache's node has %d holds and unread events, which is the limit; it must take its events", MaxEvents)
	}
	return nil
}

// announce needs the lock. It does nothing without a tag.
func (s *Service) announce(kind EventKind, e *entry, from *rpc.Session, tag string) error {
	if tag == "" {
		return nil
	}
	if err := checkText("tag", tag); err != nil {
		return err
	}
	if err := s.checkEventRoom(); err != nil {
		return err
	}
	s.meters.notifications.Add(1)
	s.events.Put(Event{Kind: kind, Cache: e.name, Peer: peerName(from), Tag: tag})
	return nil
}

func peerName(session *rpc.Session) string { return session.Stats().Name }

// notify tells the owner of a cache about a transfer that is complete.
func (src *source) notify(ctx context.Context, kind EventKind, tag string) error {
	if tag == "" {
		return nil
	}
	_, err := notifyMethod.Call(ctx, src.partner.session, notice{src.grant.ID, kind == Written, tag})
	return mover.RecognizeRevoked(err)
}

func (s *Service) serveNotify(from *rpc.Session, n notice) (call.None, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g, err := s.granted(n.cache, from)
	switch {
	case err != nil:
	case !n.written:
		err = s.announce(Read, g.entry, from, n.tag)
	case !g.writable():
		err = errReadOnly
	default:
		err = s.announce(Written, g.entry, from, n.tag)
	}
	return call.None{}, err
}
