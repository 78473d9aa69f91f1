package dataset

import (
	"fmt"
	"unicode/utf8"

	"podlink/engine/status"
)

const (
	// MaxNameBytes bounds the name and the version of a data set.
	MaxNameBytes = 1024
	// MaxNumber bounds a length, an epoch and a count of steps. A state stays exact in any parser of JSON.
	MaxNumber = 1<<53 - 1
	// MaxSplits bounds the splits of a data set.
	MaxSplits = 1 << 22
	// MaxWorldSize bounds the ranks of a job.
	MaxWorldSize = 1 << 20
	// MaxInterleave bounds the splits that a rank reads in turn.
	MaxInterleave = 1024
	// MaxThreads bounds the tasks that a worker runs at once.
	MaxThreads = 1024
	// MaxPrefetch bounds Options.Prefetch.
	MaxPrefetch = 1 << 16
	// MaxStreams bounds the splits that one node has open in one data set of another.
	MaxStreams = 8192
)

// Spec says what a data set is. All of its workers must agree on it.
type Spec struct {
	// Count is the number of batches in an epoch, or with Splits the number of splits.
	Count int64
	// Splits says that the batches come in sequences, which can be read only from their start.
	Splits bool
	// Keyed says that the reader gives a key for each index or split; see Pass.PutKeys. Without
	// Splits the keys decide how long a pass is, and Count is only compared.
	Keyed bool
	// Version is any text that changes when the batches do.
	Version string
}

// String is for errors.
func (s Spec) String() string {
	text := fmt.Sprintf("length %d", s.Count)
	if s.Splits {
		text = fmt.Sprintf("%d splits", s.Count)
	}
	if s.Keyed {
		text += ", keyed,"
	}
	return fmt.Sprintf("%s and version %q", text, s.Version)
}

func (s Spec) check() error {
	switch {
	case len(s.Version) > MaxNameBytes || !utf8.ValidString(s.Version):
		return invalid("its version must be UTF-8 of at most %d bytes", MaxNameBytes)
	case s.Splits:
		return checkRange("the number of splits", s.Count, 0, MaxSplits)
	default:
		return checkRange("its length", s.Count, 0, MaxNumber)
	}
}

// Description is a Spec as JSON has it. One of Length and Splits is nil.
type Description struct {
	Length  *int64 `json:"length"`
	Splits  *int64 `json:"splits"`
	Version string `json:"version"`
	Keyed   bool   `json:"keyed"`
}

// Description converts the spec.
func (s Spec) Description() Description {
	if s.Splits {
		return Description{Splits: &s.Count, Version: s.Version, Keyed: s.Keyed}
	}
	return Description{Length: &s.Count, Version: s.Version, Keyed: s.Keyed}
}

func invalid(format string, args ...any) error {
	return status.Errorf(status.InvalidArgument, format, args...)
}

func checkRange[T int | int64](what string, value, least, most T) error {
	if value < least || value > most {
		return invalid("%s is %d, but must be from %d to %d", what, value, least, most)
	}
	return nil
}

func checkName(name string) error {
	if name == "" || len(name) > MaxNameBytes || !utf8.ValidString(name) {
		return invalid("its name has %d bytes, but must be UTF-8 of 1 to %d", len(name), MaxNameBytes)
	}
	return nil
}
