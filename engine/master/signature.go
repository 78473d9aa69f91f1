package master

import (
	"context"
	"encoding/binary"
	"slices"
	"strings"

	"podlink/engine/status"
)

// boundPlan is the plan for a signature, with the mapping from the caller's order of
// the names to the sorted order that the plan uses.
type boundPlan struct {
	plan          Plan
	given, sorted Signature
	// These give the position in sorted of each of the caller's names. They are nil if no name moved.
	feedAt, fetchAt []int
}

func (sig *Signature) appendKey(key []byte) []byte {
	for _, names := range [...][]string{sig.Feeds, sig.Fetches, sig.Targets} {
		key = binary.AppendUvarint(key, uint64(len(names)))
		for _, name := range names {
			key = append(binary.AppendUvarint(key, uint64(len(name))), name...)
		}
	}
	return key
}

func (s *graphSession) bind(ctx context.Context, sig *Signature) (*boundPlan, error) {
	if b := s.latest.Load(); b != nil && slices.Equal(b.given.Feeds, sig.Feeds) &&
		slices.Equal(b.given.Fetches, sig.Fetches) && slices.Equal(b.given.Targets, sig.Targets) {
		return b, nil
	}
	var room [256]byte
	key := sig.appendKey(room[:0])
	s.mu.Lock()
	b, count := s.boundPlans[string(key)], len(s.boundPlans)
	s.mu.Unlock()
	if b != nil {
		s.latest.Store(b)
		return b, nil
	}
	if err := checkRoom(count, "combinations of feeds, fetches and targets"); err != nil {
		return nil, err
	}
	b, err := sortNames(Signature{cloneNames(sig.Feeds), cloneNames(sig.Fetches), cloneNames(sig.Targets)})
	if err != nil {
		return nil, err
	}
	if b.plan, err = s.plan(ctx, b.sorted); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.boundPlans[string(key)] = b
	return b, nil
}

func (s *graphSession) plan(ctx context.Context, sorted Signature) (Plan, error) {
	if err := acquire(ctx, s.graphLock); err != nil {
		return nil, err
	}
	defer s.graphLock.Release(1)
	key := string(sorted.appendKey(nil))
	if plan, known := s.plans[key]; known {
		return plan, nil
	}
	plan, err := s.graph.Plan(ctx, sorted)
	if err == nil {
		s.plans[key] = plan
	}
	return plan, err
}

func sortNames(sig Signature) (*boundPlan, error) {
	switch count := len(sig.Feeds) + len(sig.Fetches) + len(sig.Targets); {
	case count == len(sig.Feeds):
		return nil, status.Errorf(status.InvalidArgument, "there is nothing to do; name a fetch or a target")
	case count > MaxNames:
		return nil, status.Errorf(status.ResourceExhausted, "%d feeds, fetches and targets are named, but the limit is %d", count, MaxNames)
	}
	b := &boundPlan{given: sig}
	b.sorted.Feeds, b.feedAt = sortedSet(sig.Feeds)
	b.sorted.Fetches, b.fetchAt = sortedSet(sig.Fetches)
	b.sorted.Targets, _ = sortedSet(sig.Targets)
	fed := make([]bool, len(b.sorted.Feeds))
	for i, at := range b.feedAt {
		if fed[at] {
			return nil, status.Errorf(status.InvalidArgument, "%.300q is fed twice", sig.Feeds[i])
		}
		fed[at] = true
	}
	return b, nil
}

// cloneNames copies the bytes too, which may lie in the host's memory.
func cloneNames(names []string) []string {
	clones := make([]string, len(names))
	for i, name := range names {
		clones[i] = strings.Clone(name)
	}
	return clones
}

// sortedSet returns the names sorted and without repeats, and where each one went.
// positions is nil if none moved.
func sortedSet(names []string) (set []string, positions []int) {
	set = slices.Compact(slices.Sorted(slices.Values(names)))
	if slices.Equal(set, names) {
		return set, nil
	}
	positions = make([]int, len(names))
	for i, name := range names {
		positions[i], _ = slices.BinarySearch(set, name)
	}
	return set, positions
}

func (b *boundPlan) run(ctx context.Context, values []Value, options []byte) (Result, error) {
	if err := checkFed(values, len(b.sorted.Feeds)); err != nil {
		return Result{}, err
	}
	step := Step{ID: NewStepID(), Feeds: values, Options: options}
	if b.feedAt != nil {
		step.Feeds = make([]Value, len(values))
		for i, at := range b.feedAt {
			step.Feeds[at] = values[i]
		}
	}
	result, err := b.plan.Run(ctx, step)
	if err == nil {
		err = result.checkCount(len(b.sorted.Fetches))
	}
	if err == nil && b.fetchAt != nil {
		sorted := result.Values
		result.Values = make([]Value, len(b.fetchAt))
		for i, at := range b.fetchAt {
			result.Values[i] = sorted[at].Retain()
		}
		ReleaseAll(sorted)
	}
	return Settle(ctx, result, err)
}
