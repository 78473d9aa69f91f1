package feed

import (
	"fmt"
	"slices"
	"strings"

	"podlink/engine/internal/call"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// A coordinated feed stands still if one consumer does. The code here finds out which one, so
// that a time-out can name it.

// namedConsumers bounds the list of consumers in an error.
const namedConsumers = 16

// waitReason says which consumers keep the next round from being sent, if any do.
func (r *rounds) waitReason() string {
	if absent := r.describeConsumers(func(s *subscription) bool { return s == nil }); absent != "" {
		return absent + " not come"
	}
	if unready := r.describeConsumers(func(s *subscription) bool { return s.workerSet == 0 }); unready != "" {
		return unready + " not reached every worker"
	}
	if behind := r.describeConsumers(func(s *subscription) bool { return !s.hasRoom() }); behind != "" {
		return behind + " not taken the earlier rounds"
	}
	return ""
}

// describeConsumers starts a sentence about those that match, as in "consumers 1, 3 of 4 have".
func (r *rounds) describeConsumers(match func(*subscription) bool) string {
	var named []string
	count := 0
	for index, s := range r.consumers {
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
		return fmt.Sprintf("consumer %s of %d has", list, len(r.consumers))
	case count > namedConsumers:
		list += fmt.Sprintf(" and %d more", count-namedConsumers)
	}
	return fmt.Sprintf("consumers %s of %d have", list, len(r.consumers))
}

// waitReason is empty unless the feed is coordinated and waits for a consumer.
func (f *Feed) waitReason() string {
	if r, isCoordinated := f.policies[""].(*rounds); isCoordinated && !r.ended {
		return r.waitReason()
	}
	return ""
}

func (s *subscription) serveWaitReason(request *rpc.Incoming, _ call.None) error {
	s.feed.mu.Lock()
	answer := s.feed.waitReason()
	s.feed.mu.Unlock()
	methodWaitReason.Answer(request, answer)
	return nil
}

// askWaitReason asks the worker whose turn it is why the user is kept waiting. It asks while the
// user waits, because there is no time for a call once the wait has timed out.
func (l *lockstep) askWaitReason() {
	r := l.reader
	if l.askAlarm.isSet || l.asking || len(l.turns) == 0 {
		return
	}
	u := l.turns[l.next%len(l.turns)]
	received := u.received
	l.asking = true
	r.mu.Later(func() {
		// A failure leaves the answer empty, which only makes an error's text less helpful.
		methodWaitReason.Start(u.session, addressTo(u.route, call.None{}), call.Options{}, func(answer string, _ error) {
			r.mu.Lock()
			defer r.mu.Unlock()
			if l.asking = false; u.received == received {
				u.waitReason = answer
			}
			if r.final == nil {
				l.askAlarm.set()
			}
		})
	})
}

func (l *lockstep) askAgain() {
	if l.reader.waiting > 0 {
		l.askWaitReason()
	}
}

// waitReason says whom the user waits for, as far as that is known.
func (l *lockstep) waitReason() string {
	workers := l.reader.workers
	if i := slices.IndexFunc(workers, func(w *worker) bool { return w.upstream == nil }); i >= 0 {
		return fmt.Sprintf("worker %q has not answered", workers[i].address)
	}
	if len(l.turns) > 0 {
		if u := l.turns[l.next%len(l.turns)]; u.waitReason != "" {
			return fmt.Sprintf("worker %q says %.400q", u.worker.address, u.waitReason)
		}
	}
	return ""
}

func withWaitReason(err error, waitReason string) error {
	if waitReason == "" {
		return err
	}
	return status.Errorf(status.CodeOf(err), "%w; %s", err, waitReason)
}
