package mover

import "podlink/engine/memory"

// uncachedBytes is the size of a job that would not stay in a core's caches anyway.
const uncachedBytes = 4 << 20

// mapped copies from the peer's regions, which are mapped into this process.
type mapped []memory.Region

func (m mapped) copy(job *Job, s *step) error {
	s.moves = s.moves[:0]
	for i := range s.extents {
		e := &s.extents[i]
		for run := range e.Count {
			s.moves = append(s.moves, memory.Move{To: job.hostRun(e, run), From: e.From.bytes(m, run, e.Size)})
		}
	}
	if s.jobBytes >= uncachedBytes {
		memory.StreamAll(s.moves)
	} else {
		memory.CopyAll(s.moves)
	}
	clear(s.moves)
	return nil
}
