package dataset

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/fabric/inproc"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func listOf(states []string) []byte { return []byte("[" + strings.Join(states, ",") + "]") }

func TestAResumedPassIsTheRestOfTheSamePass(t *testing.T) {
	reader := newNode(t, inproc.Name)
	host := newNode(t, inproc.Name)
	rapid.Check(t, func(r *rapid.T) {
		from := source{length: rapid.Int64Range(0, 30).Draw(r, "length")}
		o := Options{WorldSize: rapid.IntRange(1, 4).Draw(r, "world"), Interleave: rapid.IntRange(1, 4).Draw(r, "interleave")}
		o.Rank, o.Remainder = rapid.IntRange(0, o.WorldSize-1).Draw(r, "rank"), Remainder(rapid.IntRange(0, 2).Draw(r, "remainder"))
		if rapid.Bool().Draw(r, "splits") {
			o.Steps = rapid.Int64Range(0, 20).Draw(r, "steps")
			from.lengths = rapid.SliceOfN(rapid.Int64Range(min(1, o.Steps), 5), 1, 12).Draw(r, "lengths")
		}
		w := host.serve(from)
		defer w.Close()
		d := reader.open(o, w)
		require.NoError(r, d.SetEpoch(3))
		want := rest(t, d.Begin())
		if from.lengths != nil && o.Steps == 0 {
			var own []int64
			for split := o.Rank; split < len(from.lengths); split += o.WorldSize {
				own = append(own, int64(split))
			}
			require.Equal(r, interleaved(3, from.lengths, own, o.Interleave), want)
		}
		require.NoError(r, d.SetEpoch(3))
		var got []label
		for range 3 {
			got = append(got, take(t, d.Begin(), rapid.IntRange(0, len(want)-len(got)).Draw(r, "taken"))...)
			state := stateOf(t, d)
			d.Close()
			d = reader.open(o, w)
			require.NoError(r, d.LoadState(patient(t), []byte(state)))
			require.NoError(r, d.SetEpoch(3), "this keeps the position")
			require.Equal(r, state, stateOf(t, d))
		}
		defer d.Close()
		require.Equal(r, want, append(got, rest(t, d.Begin())...))
		require.Equal(r, int64(4), d.Epoch())
	})
}

func TestEachBatchComesOnceAcrossChangesOfWorldSize(t *testing.T) {
	reader := newNode(t, inproc.Name)
	host := newNode(t, inproc.Name)
	rapid.Check(t, func(r *rapid.T) {
		from := source{length: rapid.Int64Range(1, 40).Draw(r, "length")}
		if rapid.Bool().Draw(r, "splits") {
			from.lengths = rapid.SliceOfN(rapid.Int64Range(0, 5), 1, 12).Draw(r, "lengths")
		}
		w := host.serve(from)
		defer w.Close()
		var got []label
		var states []string
		for job := range 4 {
			world, steps := rapid.IntRange(1, 5).Draw(r, "world"), rapid.IntRange(0, 4).Draw(r, "steps")
			if job == 3 {
				steps = -1
			}
			loaded := listOf(states)
			states = nil
			for rank := range world {
				d := reader.open(Options{Rank: rank, WorldSize: world, Remainder: Uneven, Interleave: 2}, w)
				if job > 0 {
					require.NoError(r, d.LoadState(patient(t), loaded))
				}
				if d.Epoch() == 0 {
					labels, err := takeUntil(t, d.Begin(), steps)
					if got = append(got, labels...); err != nil {
						require.ErrorIs(r, err, ErrEnd)
					}
				}
				states = append(states, stateOf(t, d))
				d.Close()
			}
		}
		require.ElementsMatch(r, from.all(0), got)
	})
}

func TestOneRanksStateResumesAnyWorldAndMakesNothingAgain(t *testing.T) {
	d := open(t, Options{Rank: 1, WorldSize: 2}, serve(t, source{length: 2_000_010}))
	require.NoError(t, d.Seek(patient(t), 5, 999_999))
	assert.Equal(t, indexes(5, 1_999_999), take(t, d.Begin(), 1))

	w := serve(t, source{length: 2_000_010})
	resumed := open(t, Options{Rank: 2, WorldSize: 3}, w)
	require.NoError(t, resumed.LoadState(patient(t), []byte(stateOf(t, d))))
	resumed.Begin().Close() // a pass that returns nothing does not use the position up
	want := indexes(5, 2_000_002, 2_000_005, 2_000_008)
	assert.Equal(t, want, rest(t, resumed.Begin()))
	assert.Subset(t, want, w.madeIn(5))
	assert.Equal(t, indexes(6, 2, 5), take(t, resumed.Begin(), 2))
}

// The file holds states as each version of the format was written. It only grows.
func TestStoredStatesStillResume(t *testing.T) {
	var cases []struct {
		Case    string
		Length  int64
		Lengths []int64
		Options Options
		State   json.RawMessage
		Rest    [][3]int64
	}
	require.NoError(t, json.Unmarshal(testkit.Must(os.ReadFile("testdata/states.json")), &cases))
	require.NotEmpty(t, cases)
	for _, c := range cases {
		t.Run(c.Case, func(t *testing.T) {
			d := open(t, c.Options, serve(t, source{length: c.Length, lengths: c.Lengths, version: "v1"}))
			require.NoError(t, d.LoadState(patient(t), c.State))
			if c.State[0] == '{' && strings.Contains(string(c.State), `"format_version": 1`) {
				assert.JSONEq(t, string(c.State), stateOf(t, d), "this release writes version 1")
			}
			var want []label
			for _, l := range c.Rest {
				want = append(want, label{l[0], l[1], l[2]})
			}
			assert.Equal(t, want, rest(t, d.Begin()))
		})
	}
}

func TestAStateThatDoesNotFitIsRefused(t *testing.T) {
	byIndex := open(t, Options{}, serve(t, source{length: 10, version: "a"}))
	w := serve(t, source{lengths: []int64{3, 3, 3}})
	bySplit, second := open(t, Options{WorldSize: 2}, w), open(t, Options{Rank: 1, WorldSize: 2}, w)
	take(t, byIndex.Begin(), 4)
	take(t, bySplit.Begin(), 1)
	take(t, second.Begin(), 1)
	indexed, split := stateOf(t, byIndex), stateOf(t, bySplit)
	edit := func(state, old, replacement string) string {
		require.Contains(t, state, old)
		return strings.Replace(state, old, replacement, 1)
	}
	tests := []struct {
		name  string
		into  *Dataset
		state string
		code  status.Code
		parts []string
	}{
		{"another name", byIndex, edit(indexed, `"data"`, `"val"`), status.FailedPrecondition, []string{`"data"`, `"val"`}},
		{"another length", byIndex, edit(indexed, `"length":10`, `"length":11`), status.FailedPrecondition, []string{"length 10", "length 11"}},
		{"another version", byIndex, edit(indexed, `"a"`, `"b"`), status.FailedPrecondition, []string{`"a"`, `"b"`}},
		{"another kind", byIndex, split, status.FailedPrecondition, []string{"length 10", "3 splits"}},
		{"a later format", byIndex, edit(indexed, `"format_version":1`, `"format_version":2,"epoch":{}`), status.Unimplemented, []string{"version 2", "upgrade"}},
		{"not a state", byIndex, `{"step":3}`, status.InvalidArgument, []string{"not the state"}},
		{"no states", byIndex, `[]`, status.InvalidArgument, []string{"empty"}},
		{"no position", byIndex, edit(indexed, `,"done":4`, ``), status.InvalidArgument, []string{"missing"}},
		{"past the end", byIndex, edit(indexed, `"done":4`, `"done":11`), status.InvalidArgument, []string{"done is 11"}},
		{"ranks out of step", byIndex, string(listOf([]string{edit(indexed, `"done":4`, `"done":2`), indexed})), status.FailedPrecondition, []string{"same step"}},
		{"another rank's splits", second, split, status.FailedPrecondition, []string{"rank 0 of 2", "list of all 2"}},
		{"one rank twice", second, string(listOf([]string{split, split})), status.InvalidArgument, []string{"two states of rank 0"}},
		{"a split that is not there", bySplit, edit(split, `[2,1,1,0]`, `[3,1,1,0]`), status.InvalidArgument, []string{"a split is 3"}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			before := stateOf(t, tt.into)
			testkit.RequireCode(t, tt.code, tt.into.LoadState(patient(t), []byte(tt.state)), tt.parts...)
			assert.Equal(t, before, stateOf(t, tt.into))
		})
	}
}

func TestTheStateOfManySplitsIsSmall(t *testing.T) {
	lengths := make([]int64, 100_000)
	for i := range lengths {
		lengths[i] = 2
	}
	d := open(t, Options{Rank: 1, WorldSize: 4}, serve(t, source{lengths: lengths}))
	p := d.Begin()
	take(t, p, 101)
	state := stateOf(t, d)
	assert.Less(t, len(state), 400)
	idle(t, d)
	assert.Equal(t, state, stateOf(t, d), "it does not depend on what has arrived")
}

func FuzzState(f *testing.F) {
	var cases []struct{ State json.RawMessage }
	require.NoError(f, json.Unmarshal(testkit.Must(os.ReadFile("testdata/states.json")), &cases))
	for _, c := range cases {
		f.Add([]byte(c.State), uint8(2))
	}
	f.Fuzz(func(t *testing.T, text []byte, world uint8) {
		states, err := parseStates(text, "data")
		if err != nil {
			return
		}
		spec := states[0].spec()
		at, err := resume(states, spec, &Options{WorldSize: int(world) + 1})
		if err == nil {
			require.True(t, at.done >= 0 && (at.done <= spec.Count || spec.Keyed))
			for _, run := range at.left {
				require.Less(t, run.first+(run.count-1)*run.stride, spec.Count)
			}
		}
	})
}
