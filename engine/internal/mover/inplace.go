package mover

import (
	"cmp"
	"errors"
	"sync/atomic"

	"podlink/engine/fabric"
)

// These are the checks of a mover that reads a peer's memory in place, with no help from the peer.

// whileAlive runs a whole job, unless the peer has exited.
func (s *Source) whileAlive(job func() error) error {
	if err := s.peer.CheckAlive(); err != nil {
		return err
	}
	err := job()
	if err != nil && !errors.Is(err, ErrRevoked) {
		// A peer that dies in mid-copy looks like one that cannot be read.
		return cmp.Or(s.peer.CheckAlive(), err)
	}
	return err
}

// copyUnderGrant is underGrant for a step that writes to the job's destination.
func (s *Source) copyUnderGrant(job *Job, step func() error) error {
	if !job.Gate.Enter() {
		return fabric.ErrFenced
	}
	defer job.Gate.Leave()
	return s.underGrant(job.Grant, step)
}

// underGrant runs read inside the source's gate. It succeeds only if the grant is valid
// both before and after.
func (s *Source) underGrant(grant Grant, read func() error) error {
	if !s.gate.Enter() {
		return s.peer.WhyGone()
	}
	defer s.gate.Leave()
	if !grant.validIn(s.table) {
		return ErrRevoked
	}
	err := read()
	var barrier atomic.Uint32
	barrier.Add(1) // keeps the copy's loads ahead of the check
	if !grant.validIn(s.table) {
		return ErrRevoked
	}
	return err
}
