package feed

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

// lookingAhead is a user who remembers the numbers of the batches in line.
type lookingAhead struct {
	testReader
	numbers map[BatchID]int
	shown   int // how many batches it has been handed
}

func lookAhead(r testReader) *lookingAhead {
	return &lookingAhead{testReader: r, numbers: map[BatchID]int{}}
}

// look returns no ids at the end.
func (l *lookingAhead) look() []BatchID {
	ids, fresh, err := l.PeekAhead(l.t.Context(), 4, slices.Collect(maps.Keys(l.numbers)))
	if err != nil {
		require.ErrorIs(l.t, err, ErrEnd)
	}
	maps.DeleteFunc(l.numbers, func(id BatchID, _ int) bool { return !slices.Contains(ids, id) })
	l.shown += len(fresh)
	for _, id := range ids {
		if _, known := l.numbers[id]; !known {
			l.numbers[id] = numberOf(l.t, fresh[0])
			fresh[0].Release()
			fresh = fresh[1:]
		}
	}
	require.Empty(l.t, fresh)
	return ids
}

// drain also returns the length of the longest line.
func (l *lookingAhead) drain(step time.Duration) (numbers []int, longest int) {
	for ids := l.look(); len(ids) > 0; ids = l.look() {
		if longest = max(longest, len(ids)); l.TakeID(ids[0]) {
			numbers = append(numbers, l.numbers[ids[0]])
			time.Sleep(step)
		}
	}
	return numbers, longest
}

func TestASlowUserSeesBatchesAheadAndIsHandedEachOnce(t *testing.T) {
	inEveryMode(t, func(t *testing.T, w, n *node, serve ServeOptions, read ReadOptions) {
		w.serve(counting{end: 20, size: large}, serve)
		l := lookAhead(n.read(read, w))
		numbers, longest := l.drain(time.Second)
		assert.Equal(t, testkit.Range(0, 20), numbers)
		assert.GreaterOrEqual(t, longest, 2)
		assert.Equal(t, 20, l.shown)
	})
}

func TestOnlyTheFirstInLineCanBeTakenAndClosingGivesBackTheRest(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, n := newNode(t), newNode(t)
		w.serve(counting{end: 10}, ServeOptions{})
		l := lookAhead(n.read(plain, w))
		time.Sleep(time.Second)
		ids := l.look()
		require.Len(t, ids, 4)
		assert.False(t, l.TakeID(ids[1]))
		assert.True(t, l.TakeID(ids[0]))
		assert.False(t, l.TakeID(ids[0]))
		_, _, err := l.PeekAhead(soon(t), MaxAhead+1, nil)
		testkit.RequireCode(t, status.InvalidArgument, err)
		l.Close()
		assert.False(t, l.TakeID(ids[1]))
		assert.Equal(t, testkit.Range(1, 10), sorted(n.read(plain, w).rest()))
	})
}

func TestBatchesThatWereShownAheadCanBeRecalled(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNode(t)
		w.serve(counting{end: 10}, ServeOptions{})
		l := lookAhead(newNode(t).read(plain, w))
		time.Sleep(time.Second)
		ids := l.look()
		assert.Equal(t, testkit.Range(0, 10), sorted(newNode(t).read(plain, w).rest()))
		assert.False(t, l.TakeID(ids[0]))
		assert.Empty(t, l.look())
	})
}

func TestAConsumerSeesItsRoundsAheadInOrderWithoutBeginningThem(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		workers := []*node{newNode(t), newNode(t), newNode(t)}
		workers[0].serve(counting{end: 30}, ServeOptions{Consumers: 1})
		workers[1].serve(counting{next: 100, end: 105}, ServeOptions{Consumers: 1})
		workers[2].serve(counting{next: 200, end: 210, pause: 5 * time.Second}, ServeOptions{Consumers: 1})
		l := lookAhead(newNode(t).read(consumer(0), workers...))
		var before []BatchID
		taken, longest := 0, 0
		for ids := l.look(); len(ids) > 0; ids = l.look() {
			require.True(t, len(before) <= len(ids) && slices.Equal(before, ids[:len(before)]), "%v, and then %v", before, ids)
			require.True(t, l.TakeID(ids[0]))
			l.mu.Lock()
			assert.Empty(t, l.ready, "rounds that were begun and not used")
			l.mu.Unlock()
			before, taken, longest = ids[1:], taken+1, max(longest, len(ids))
			time.Sleep(time.Second)
		}
		assert.Equal(t, []int{45, 45, 4}, []int{taken, l.shown, longest})
	})
}
