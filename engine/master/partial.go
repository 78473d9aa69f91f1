package master

import (
	"context"
	"slices"
	"strconv"

	"golang.org/x/sync/semaphore"

	"podlink/engine/internal/call"
	"podlink/engine/status"
)

// partialRun accepts each of its feeds and fetches once.
type partialRun struct {
	PartialRun
	stepID uint64
	sorted Signature

	// lock is taken for a whole part, and guards the rest.
	lock         *semaphore.Weighted
	fed, fetched []bool
	left         int // the feeds and fetches that are still unused
	over         bool
}

// PartialRunSetup implements Master.
func (m *Manager) PartialRunSetup(ctx context.Context, request PrepareRequest) (string, error) {
	return inSession(ctx, m, request.Session, request.RequestID, "PartialRunSetup", func(ctx context.Context, s *graphSession) (string, error) {
		b, err := s.bind(ctx, &request.Signature)
		if err != nil {
			return "", err
		}
		feeds, fetches := len(b.sorted.Feeds), len(b.sorted.Fetches)
		run := &partialRun{
			stepID: NewStepID(), sorted: b.sorted, lock: semaphore.NewWeighted(1),
			fed: make([]bool, feeds), fetched: make([]bool, fetches), left: feeds + fetches,
		}
		if run.PartialRun, err = b.plan.Begin(ctx, run.stepID); err != nil {
			return "", err
		}
		handle, err := s.addPartialRun(run)
		if err != nil {
			run.End(ctx)
		}
		return handle, err
	})
}

func (s *graphSession) addPartialRun(run *partialRun) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := checkRoom(len(s.partialRuns), "open partial runs"); err != nil {
		return "", err
	}
	handle := strconv.FormatInt(s.nextPartial, 10)
	s.nextPartial++
	s.partialRuns[handle] = run
	return handle, nil
}

// takePartialRun returns an open run, whose lock the caller releases.
func (s *graphSession) takePartialRun(ctx context.Context, handle string) (*partialRun, error) {
	s.mu.Lock()
	run := s.partialRuns[handle]
	s.mu.Unlock()
	if run != nil {
		if err := acquire(ctx, run.lock); err != nil {
			return nil, err
		}
		if !run.over {
			return run, nil
		}
		run.lock.Release(1)
	}
	return nil, status.Errorf(status.InvalidArgument, "session %q has no partial run %.100q: it has ended, or was never set up", s.handle, handle)
}

// endPartialRun needs the run's lock.
func (s *graphSession) endPartialRun(ctx context.Context, handle string, run *partialRun) {
	run.over = true
	s.mu.Lock()
	delete(s.partialRuns, handle)
	s.mu.Unlock()
	run.End(ctx)
}

// partialRunName identifies a partial run that was set up after its client had stopped waiting.
type partialRunName struct{ graphSession, handle string }

func (m *Manager) abandonPartialRun(ctx context.Context, name partialRunName) (call.None, error) {
	return inSession(ctx, m, name.graphSession, 0, "", func(ctx context.Context, s *graphSession) (call.None, error) {
		run, err := s.takePartialRun(ctx, name.handle)
		if err == nil {
			defer run.lock.Release(1)
			s.endPartialRun(ctx, name.handle, run)
		}
		return call.None{}, err
	})
}

func (s *graphSession) runPart(ctx context.Context, request *RunStepRequest) (Result, error) {
	run, err := s.takePartialRun(ctx, request.PartialRun)
	if err != nil {
		return Result{}, err
	}
	defer run.lock.Release(1)
	part, err := run.admit(request)
	if err == nil {
		err = run.Check(ctx, part)
	}
	if err != nil {
		return Result{}, err
	}
	run.markUsed(part)
	result, err := run.Run(ctx, part)
	if err == nil {
		err = result.checkCount(len(request.Fetches))
	}
	if result, err = Settle(ctx, result, err); err != nil || part.Last {
		s.endPartialRun(ctx, request.PartialRun, run)
	}
	return result, err
}

// admit checks the names of a part, and changes nothing.
func (run *partialRun) admit(request *RunStepRequest) (part Part, err error) {
	part.Step = Step{ID: run.stepID, Feeds: request.Values, Options: request.Options}
	if err := checkFed(request.Values, len(request.Feeds)); err != nil {
		return part, err
	}
	if part.FeedIndexes, err = findUnused("feed", request.Feeds, run.sorted.Feeds, run.fed); err != nil {
		return part, err
	}
	if part.FetchIndexes, err = findUnused("fetch", request.Fetches, run.sorted.Fetches, run.fetched); err != nil {
		return part, err
	}
	if _, err = findUnused("target", request.Targets, run.sorted.Targets, make([]bool, len(run.sorted.Targets))); err != nil {
		return part, err
	}
	part.Last = len(part.FeedIndexes)+len(part.FetchIndexes) == run.left
	return part, nil
}

func findUnused(kind string, names, declared []string, used []bool) ([]int, error) {
	indexes := make([]int, 0, min(len(names), len(declared)))
	inPart := map[int]bool{}
	for _, name := range names {
		switch at, found := slices.BinarySearch(declared, name); {
		case !found:
			return nil, status.Errorf(status.InvalidArgument, "%s %.300q was not declared when the partial run was set up", kind, name)
		case used[at] || inPart[at]:
			return nil, status.Errorf(status.InvalidArgument, "%s %.300q has been used in this partial run already", kind, name)
		default:
			inPart[at] = true
			indexes = append(indexes, at)
		}
	}
	return indexes, nil
}

func (run *partialRun) markUsed(part Part) {
	for _, at := range part.FeedIndexes {
		run.fed[at] = true
	}
	for _, at := range part.FetchIndexes {
		run.fetched[at] = true
	}
	run.left -= len(part.FeedIndexes) + len(part.FetchIndexes)
}
