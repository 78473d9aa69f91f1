package dataset

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"

	"podlink/engine/status"
)

const (
	stateFormat  = "podlink.dataset"
	stateVersion = 1
)

// state is the stored form of a position. docs/datasets.md specifies it. Users keep these in their
// checkpoints, so every version must stay readable.
type state struct {
	Format        string `json:"format"`
	FormatVersion int    `json:"format_version"`
	Name          string `json:"name"`
	Description
	Epoch *int64 `json:"epoch"`
	// Done is for a length, and Rank for splits once the epoch is begun.
	Done *int64     `json:"done,omitempty"`
	Rank *rankState `json:"rank,omitempty"`
}

type rankState struct {
	Rank      int       `json:"rank"`
	WorldSize int       `json:"world_size"`
	Step      int64     `json:"step"`
	Left      [][]int64 `json:"left"`
	Padding   bool      `json:"padding"`
}

// State returns the position as JSON: that after the batches which the latest pass has returned, or
// else where the next pass starts. It waits as Describe does.
func (d *Dataset) State(ctx context.Context) (json.RawMessage, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.spec == nil { // afterwards it works even when the data set is closed
		if err := d.awaitSpec(ctx); err != nil {
			return nil, status.Annotate(err, "get the state of data set %q", d.name)
		}
	}
	if p := d.stray; p != nil && !p.warned {
		p.warned = true
		d.warn("the state does not follow the pass over epoch %d that is being read, since another pass has ended or the position was set after it began; open a second data set for an inner loop", p.start.epoch)
	}
	at := d.start
	if d.current != nil {
		at = d.current.position()
	}
	s := state{Format: stateFormat, FormatVersion: stateVersion, Name: d.name, Description: d.spec.Description(), Epoch: &at.epoch}
	if !d.spec.Splits {
		s.Done = &at.done
	} else if at.begun {
		s.Rank = &rankState{Rank: d.options.Rank, WorldSize: d.options.WorldSize, Step: at.step, Left: [][]int64{}, Padding: at.padding}
		for _, run := range at.left {
			s.Rank.Left = append(s.Rank.Left, []int64{run.first, run.stride, run.count, run.taken})
		}
	}
	return json.Marshal(s)
}

// LoadState has the next pass start at a state, or at a JSON list of all ranks' states. It waits as
// Describe does, and refuses the state of another data set. If it fails, nothing has changed.
func (d *Dataset) LoadState(ctx context.Context, text []byte) error {
	states, err := parseStates(text, d.name)
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		err = d.awaitSpec(ctx)
	}
	var at position
	if err == nil {
		at, err = resume(states, *d.spec, &d.options)
	}
	if err == nil {
		d.moveTo(at)
	}
	return status.Annotate(err, "load a state into data set %q", d.name)
}

func parseStates(text []byte, name string) ([]state, error) {
	each := []json.RawMessage{text}
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte("[")) {
		each = nil // or it would be decoded over the text
		if err := json.Unmarshal(text, &each); err != nil || len(each) == 0 {
			return nil, invalid("the list of states is empty, or is not JSON")
		}
	}
	states := make([]state, len(each))
	for i, one := range each {
		s := &states[i]
		switch err := json.Unmarshal(one, s); { // it fills in the fields that it can
		case s.Format != stateFormat:
			return nil, invalid("this is not the state of a data set, which is an object whose \"format\" is %q: %.100s", stateFormat, one)
		case s.FormatVersion > stateVersion:
			return nil, status.Errorf(status.Unimplemented, "the state has format version %d, and this release reads up to %d; upgrade podlink", s.FormatVersion, stateVersion)
		case err != nil:
			return nil, invalid("the state is damaged: %v", err)
		case s.Name != name:
			return nil, status.Errorf(status.FailedPrecondition, "the state is of another data set, %.100q", s.Name)
		}
		if err := s.check(); err != nil {
			return nil, status.Annotate(err, "the state is damaged")
		}
	}
	return states, nil
}

func (s *state) spec() Spec {
	return Spec{Count: *cmp.Or(s.Length, s.Splits), Splits: s.Splits != nil, Keyed: s.Keyed, Version: s.Version}
}

func (s *state) check() error {
	if s.FormatVersion < 1 || s.Epoch == nil || (s.Length == nil) == (s.Splits == nil) || (s.Length == nil) != (s.Done == nil) || s.Length != nil && s.Rank != nil {
		return invalid("a field is missing or out of place")
	}
	if err := cmp.Or(s.spec().check(), checkRange("epoch", *s.Epoch, 0, MaxNumber)); err != nil {
		return err
	}
	switch {
	case s.Done != nil && s.Keyed:
		return checkRange("done", *s.Done, 0, MaxNumber)
	case s.Done != nil:
		return checkRange("done", *s.Done, 0, *s.Length)
	case s.Rank != nil:
		return s.Rank.check(*s.Splits)
	}
	return nil
}

func (r *rankState) check(splits int64) error {
	err := cmp.Or(checkRange("world_size", r.WorldSize, 1, MaxWorldSize), checkRange("rank", r.Rank, 0, r.WorldSize-1), checkRange("step", r.Step, 0, MaxNumber))
	if r.Left == nil {
		return invalid("the splits that are left are missing")
	}
	room := splits
	for _, run := range r.Left {
		if len(run) != 4 {
			return invalid("a run of splits has %d numbers, not 4", len(run))
		}
		first, stride, count, taken := run[0], run[1], run[2], run[3]
		err = cmp.Or(err, checkRange("a split", first, 0, splits-1), checkRange("a stride", stride, 1, MaxSplits), checkRange("a number of splits", count, 1, room),
			checkRange("a split", first+(count-1)*stride, 0, splits-1), checkRange("a position in a split", taken, 0, MaxNumber))
		room -= count
	}
	return err
}

func (s *state) position() position {
	at := position{epoch: *s.Epoch}
	if s.Done != nil {
		at.done = *s.Done
	} else if s.Rank != nil {
		at.begun, at.step, at.padding = true, s.Rank.Step, s.Rank.Padding
		for _, run := range s.Rank.Left {
			at.left = append(at.left, splitRun{run[0], run[1], run[2], run[3]})
		}
	}
	return at
}
