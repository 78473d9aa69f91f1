package feed

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"podlink/engine/internal/call"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// clearSeats waits until the consumers that a newcomer would meet are known to be alive, or are
// gone. Ranks that restart come back long before the worker has given up on their dead selves.
func (f *Feed) clearSeats(ctx context.Context, from *rpc.Session, m *opening) {
	for {
		other := f.seatedBefore(m)
		if other == nil || other.session == from {
			return
		}
		// Any answer will do, such as an older release's that it has no such method.
		_, _ = methodPing.Call(ctx, other.session, call.None{})
		if other.session.Err() == nil {
			return
		}
		other.update(func() { other.leave(other.session.Err()) })
	}
}

func servePing(*rpc.Session, call.None) (call.None, error) { return call.None{}, nil }

// seatedBefore returns the consumer in a newcomer's seat, or else the one that came first.
func (f *Feed) seatedBefore(m *opening) *subscription {
	f.mu.Lock()
	defer f.mu.Unlock()
	r, isCoordinated := f.policies[""].(*rounds)
	switch {
	case !isCoordinated || f.closed || m.mode != coordinated || m.consumer >= len(r.seats):
		return nil
	case r.seats[m.consumer] != nil:
		return r.seats[m.consumer]
	}
	return r.first
}

// namedConsumers bounds the list of consumers in an error.
const namedConsumers = 16

// holdup says which consumers keep the next round from being sent, if any do.
func (r *rounds) holdup() string {
	if absent := r.consumers(func(s *subscription) bool { return s == nil }); absent != "" {
		return absent + " not come"
	}
	if unready := r.consumers(func(s *subscription) bool { return s.roster == 0 }); unready != "" {
		return unready + " not reached every worker"
	}
	if behind := r.consumers(func(s *subscription) bool { return !s.hasRoom() }); behind != "" {
		return behind + " not taken the earlier rounds"
	}
	return ""
}

// consumers starts a sentence about those that match, as in "consumers 1, 3 of 4 have".
func (r *rounds) consumers(match func(*subscription) bool) string {
	var named []string
	count := 0
	for index, s := range r.seats {
		if match(s) {
			if count++; count <= namedConsumers {
				named = append(named, fmt.Sprint(index))
			}
		}
	}
	list := strings.Join(named, ", ")
	switch {
	case count == 0:
		return ""
	case count == 1:
		return fmt.Sprintf("consumer %s of %d has", list, len(r.seats))
	case count > namedConsumers:
		list += fmt.Sprintf(" and %d more", count-namedConsumers)
	}
	return fmt.Sprintf("consumers %s of %d have", list, len(r.seats))
}

// holdup needs the lock.
func (f *Feed) holdup() string {
	if r, isCoordinated := f.policies[""].(*rounds); isCoordinated && !r.ended {
		return r.holdup()
	}
	return ""
}

func (s *subscription) serveHoldup(request *rpc.Incoming, _ call.None) error {
	s.feed.mu.Lock()
	answer := s.feed.holdup()
	s.feed.mu.Unlock()
	methodHoldup.Answer(request, answer)
	return nil
}

// inquire asks why the user is kept waiting. It asks ahead, since a time-out leaves no time to.
func (l *lockstep) inquire() {
	r := l.reader
	if l.inquiry.isSet || l.asking || len(l.turns) == 0 {
		return
	}
	u := l.turns[l.next%len(l.turns)]
	received := u.received
	l.asking = true
	r.mu.Later(func() {
		// A failure leaves the answer empty, which only makes an error's text less helpful.
		methodHoldup.Start(u.session, addressTo(u.route, call.None{}), call.Options{}, func(answer string, _ error) {
			r.mu.Lock()
			defer r.mu.Unlock()
			if l.asking = false; u.received == received {
				u.holdup = answer
			}
			if r.final == nil {
				l.inquiry.set()
			}
		})
	})
}

func (l *lockstep) inquireAgain() {
	if l.reader.waiting > 0 {
		l.inquire()
	}
}

// holdup says whom the user waits for, as far as that is known.
func (l *lockstep) holdup() string {
	workers := l.reader.workers
	if i := slices.IndexFunc(workers, func(w *worker) bool { return w.upstream == nil }); i >= 0 {
		return fmt.Sprintf("worker %q has not answered", workers[i].address)
	}
	if len(l.turns) > 0 {
		if u := l.turns[l.next%len(l.turns)]; u.holdup != "" {
			return fmt.Sprintf("worker %q says %.400q", u.worker.address, u.holdup)
		}
	}
	return ""
}

func withHoldup(err error, holdup string) error {
	if holdup == "" {
		return err
	}
	return status.Errorf(status.CodeOf(err), "%w; %s", err, holdup)
}
