package respcache

import (
	"slices"
	"time"

	"podlink/engine/status"
)

// maxSpareEntries bounds the entries kept for reuse.
const maxSpareEntries = 1024

// waiter is one queued request, with either form of callback.
type waiter[R Response] struct {
	done     func(R, error)
	callback func(Context, R, error)
	context  Context
}

func (w waiter[R]) answer(response R, err error) {
	if w.done != nil {
		w.done(response, err)
	} else if w.callback != nil {
		w.callback(w.context, response, err)
	}
}

func (w waiter[R]) abort(requestID int64, reason string) {
	var none R
	w.answer(none, status.Errorf(status.Aborted, "request %d: %s", requestID, reason))
}

// waiters keeps the first inline, since most requests have no duplicate.
type waiters[R Response] struct {
	first waiter[R]
	later []waiter[R]
}

type entry[R Response] struct {
	token   Token
	stepID  int64
	waiters waiters[R]

	finished   bool
	response   R
	err        error
	bytes      int64
	finishedAt time.Time // set only under an age limit

	earlierInStep, laterInStep *entry[R]
	older, newer               *entry[R] // among the finished; newer also chains the spare ones
}

// entries indexes the requests by id, by step and by the time they finished.
type entries[R Response] struct {
	byRequest      table[entry[R]]
	lastOfStep     table[entry[R]]
	oldest, newest *entry[R]
	bytes          int64

	spare      *entry[R]
	spareCount int
}

func newEntries[R Response]() entries[R] {
	return entries[R]{byRequest: newTable[entry[R]](), lastOfStep: newTable[entry[R]]()}
}

// add makes an active entry at the position that byRequest.find returned.
func (s *entries[R]) add(position int, token Token, stepID int64) *entry[R] {
	e := s.spare
	if e == nil {
		e = new(entry[R])
	} else {
		s.spare, e.newer = e.newer, nil
		s.spareCount--
	}
	e.token, e.stepID = token, stepID
	s.byRequest.set(position, token.RequestID, e)
	position, last := s.lastOfStep.find(stepID)
	if last != nil {
		e.earlierInStep, last.laterInStep = last, e
	}
	s.lastOfStep.set(position, stepID, e)
	return e
}

func (s *entries[R]) markFinished(e *entry[R], response *R, err error, bytes int64) {
	e.waiters = waiters[R]{}
	e.response = *response
	e.finished, e.err, e.bytes = true, err, bytes
	s.bytes += bytes
	if e.older = s.newest; e.older != nil {
		e.older.newer = e
	} else {
		s.oldest = e
	}
	s.newest = e
}

func (s *entries[R]) remove(e *entry[R]) (gone removed[R]) {
	position, _ := s.byRequest.find(e.token.RequestID)
	s.removeAt(position, e, &gone)
	return gone
}

func (s *entries[R]) removeAt(position int, e *entry[R], gone *removed[R]) {
	s.byRequest.delete(position)
	s.unlinkFromStep(e)
	if !e.finished {
		gone.active = e // its waiters are still needed, so it is not reused
		return
	}
	s.unlinkFromFinished(e)
	gone.response = e.response
	if s.spareCount < maxSpareEntries {
		*e = entry[R]{}
		e.newer, s.spare = s.spare, e
		s.spareCount++
	}
}

func (s *entries[R]) unlinkFromStep(e *entry[R]) {
	if e.earlierInStep != nil {
		e.earlierInStep.laterInStep = e.laterInStep
	}
	if e.laterInStep != nil {
		e.laterInStep.earlierInStep = e.earlierInStep
		return
	}
	if position, _ := s.lastOfStep.find(e.stepID); e.earlierInStep != nil {
		s.lastOfStep.set(position, e.stepID, e.earlierInStep)
	} else {
		s.lastOfStep.delete(position)
	}
}

func (s *entries[R]) unlinkFromFinished(e *entry[R]) {
	s.bytes -= e.bytes
	if e.older != nil {
		e.older.newer = e.newer
	} else {
		s.oldest = e.newer
	}
	if e.newer != nil {
		e.newer.older = e.older
	} else {
		s.newest = e.older
	}
}

// removeStep appends the step's entries to gone, in order of arrival.
func (s *entries[R]) removeStep(stepID int64, gone []removed[R]) []removed[R] {
	start := len(gone)
	for _, e := s.lastOfStep.find(stepID); e != nil; {
		earlier := e.earlierInStep
		gone, e = append(gone, s.remove(e)), earlier
	}
	slices.Reverse(gone[start:])
	return gone
}

func (s *entries[R]) stepIDs() (ids []int64) {
	for _, slot := range s.lastOfStep.slots {
		if slot.value != nil {
			ids = append(ids, slot.id)
		}
	}
	return ids
}

// removed is what is left to do for an entry once the lock is dropped: either
// its waiters need an answer or its response a Release.
type removed[R Response] struct {
	active   *entry[R]
	response R
}

func (r *removed[R]) dispose(reason string) {
	if r.active == nil {
		r.response.Release()
		return
	}
	r.active.waiters.first.abort(r.active.token.RequestID, reason)
	for i := range r.active.waiters.later {
		r.active.waiters.later[i].abort(r.active.token.RequestID, reason)
	}
}

func disposeAll[R Response](gone []removed[R], reason string) {
	for i := range gone {
		gone[i].dispose(reason)
	}
}
