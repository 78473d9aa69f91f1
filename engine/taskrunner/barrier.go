package taskrunner

import (
	"math"
	"slices"
	"time"
)

// call is a round-robin request that is waiting for its answer.
type call struct {
	Request
	order   uint64
	arrival time.Time // set only with AllowSkip

	answered bool
	result   Result
	err      error
}

// roundCalls lists the waiting calls for one round, by consumer.
type roundCalls map[int64][]*call

func (a roundCalls) lastArrival() (last *call) {
	for _, calls := range a {
		if c := calls[len(calls)-1]; last == nil || c.order > last.order {
			last = c
		}
	}
	return last
}

// barrier lists the waiting calls by round. It remembers nothing about calls that are over.
type barrier map[int64]roundCalls

func (b barrier) add(c *call) {
	if b[c.RoundIndex] == nil {
		b[c.RoundIndex] = roundCalls{}
	}
	b[c.RoundIndex][c.ConsumerIndex] = append(b[c.RoundIndex][c.ConsumerIndex], c)
}

func (b barrier) remove(c *call) {
	present := b[c.RoundIndex]
	others := slices.DeleteFunc(present[c.ConsumerIndex], func(other *call) bool { return other == c })
	switch {
	case len(others) > 0:
		present[c.ConsumerIndex] = others
	case len(present) > 1:
		delete(present, c.ConsumerIndex)
	default:
		delete(b, c.RoundIndex)
	}
}

// lowestAbove returns the lowest round above floor that at least n consumers ask for.
func (b barrier) lowestAbove(floor, n int64) (lowest int64, found bool) {
	for round, present := range b {
		if round > floor && int64(len(present)) >= n && (!found || round < lowest) {
			lowest, found = round, true
		}
	}
	return lowest, found
}

// splitRound finds the round in which a worker restarted. That is the lowest round that is asked
// for, provided that each of the n consumers asks for it or the next. firstAhead is the call of the
// lowest consumer that is on the next round, which knows whether this one was skipped.
func (b barrier) splitRound(n int64) (round int64, firstAhead *call) {
	round, found := b.lowestAbove(noRound, 1)
	if !found || round == math.MaxInt64 || int64(len(b[round])+len(b[round+1])) < n {
		return 0, nil
	}
	present := int64(len(b[round]))
	for consumer, calls := range b[round+1] {
		if b[round][consumer] == nil {
			present++
			if firstAhead == nil || consumer < firstAhead.ConsumerIndex {
				firstAhead = calls[0]
			}
		}
	}
	if present < n {
		return 0, nil
	}
	return round, firstAhead
}
