package handle

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
)

// declared forgets the test's kinds at its end, since there is room for few.
func declared(t *testing.T) {
	before := kinds
	t.Cleanup(func() { kinds = before })
}

func add[T any](t *testing.T, objects *Objects[T], object T) Handle {
	h, err := objects.Add(object)
	assert.NoError(t, err)
	return h
}

func recycle[T any](e *Entry[T]) {
	e.Unlock()
	e.Recycle()
}

func TestReleaseEndsAnObjectOnceAndTakeDoesNot(t *testing.T) {
	declared(t)
	var ended []string
	words := NewObjects("word", func(word string) { ended = append(ended, word) })
	released, taken := add(t, words, "released"), add(t, words, "taken")

	require.NoError(t, Release(released))
	word, ok := words.Take(taken)
	assert.True(t, ok)
	assert.Equal(t, "taken", word)
	for _, h := range []Handle{released, taken} {
		assert.ErrorContains(t, Release(h), "the word is closed")
		_, ok = words.Take(h)
		assert.False(t, ok)
	}
	assert.Equal(t, []string{"released"}, ended)
}

func TestABadHandleIsRefusedWithItsFault(t *testing.T) {
	declared(t)
	words, numbers := NewObjects[string]("word", nil), NewObjects[int]("number", nil)
	word, number := add(t, words, "one"), add(t, numbers, 1)
	for h, why := range map[Handle]string{
		number:                `is of kind "number", but "word" is needed`,
		word.nextGeneration(): "was released",
		word + 1:              "was released",
		word + pageSlots:      "was released",
		0:                     "is not a handle",
		1<<64 - 1:             "is not a handle",
	} {
		_, ok := words.Find(h)
		assert.False(t, ok, "%#x", h)
		assert.Equal(t, status.InvalidArgument, status.CodeOf(words.Invalid(h)))
		assert.ErrorContains(t, words.Invalid(h), why)
	}
	assert.ErrorContains(t, Release(1), "is not a handle")
}

func TestAStaleHandleDoesNotReachTheNextUseOfItsEntry(t *testing.T) {
	declared(t)
	table := NewTable("counter", func(e *Entry[int]) { e.Unlock() })
	e, err := table.Reserve()
	require.NoError(t, err)
	stale := e.Publish()
	require.NoError(t, Release(stale))
	require.Nil(t, table.Lock(stale))

	live := e.Publish()
	assert.Equal(t, stale%MaxSlots, live%MaxSlots)
	require.Nil(t, table.Lock(stale))
	assert.Error(t, Release(stale))
	assert.Same(t, e, table.Lock(live))
}

func TestAGenerationWrapsWithinItsBits(t *testing.T) {
	const first = Handle(3<<kindShift | 7)
	assert.Equal(t, first, (first | generationMask).nextGeneration())
}

func TestTheSlotOfACollectedEntryIsReusedWithANewGeneration(t *testing.T) {
	declared(t)
	words := NewObjects[string]("word", nil)
	stale := add(t, words, "old")
	require.NoError(t, Release(stale))
	require.Eventually(t, func() bool {
		runtime.GC()
		words.table.mu.Lock()
		defer words.table.mu.Unlock()
		return len(words.table.free) == 1
	}, time.Minute, time.Millisecond)
	assert.Equal(t, stale.nextGeneration(), add(t, words, "new"))
}

func TestAFullTableEndsTheObjectAndSaysSo(t *testing.T) {
	declared(t)
	var ended string
	words := NewObjects("word", func(word string) { ended = word })
	words.table.slots = MaxSlots
	_, err := words.Add("one too many")
	assert.Equal(t, status.ResourceExhausted, status.CodeOf(err))
	assert.Equal(t, "one too many", ended)
}

// race has goroutines make handles, and use and release both their own and one
// another's. Each value must be seen only through the handle that it was made with.
func race(t *testing.T, create func(value int) Handle, read func(Handle) (value int, ok bool)) {
	const goroutines, turns = 4, 5000
	type made struct {
		handle Handle
		value  int
	}
	var latest atomic.Pointer[made]
	var releases atomic.Int64
	var racers sync.WaitGroup
	for g := range goroutines {
		racers.Go(func() {
			for turn := range turns {
				mine := &made{value: g*turns + turn}
				mine.handle = create(mine.value)
				for _, m := range []*made{latest.Swap(mine), mine} {
					if m == nil {
						continue
					}
					if value, ok := read(m.handle); ok && value != m.value {
						t.Errorf("handle %#x gave %d, want %d", m.handle, value, m.value)
					}
					if Release(m.handle) == nil {
						releases.Add(1)
					}
				}
			}
		})
	}
	racers.Wait()
	assert.EqualValues(t, goroutines*turns, releases.Load())
}

func TestObjectsUnderConcurrentReuse(t *testing.T) {
	declared(t)
	numbers := NewObjects[int]("number", nil)
	race(t, func(value int) Handle { return add(t, numbers, value) }, numbers.Find)
}

func TestLockedEntriesUnderConcurrentReuse(t *testing.T) {
	declared(t)
	numbers := NewTable("number", recycle[int])
	race(t, func(value int) Handle {
		e, err := numbers.Reserve()
		assert.NoError(t, err)
		e.Value = value
		return e.Publish()
	}, func(h Handle) (int, bool) {
		e := numbers.Lock(h)
		if e == nil {
			return 0, false
		}
		defer e.Unlock()
		return e.Value, true
	})
}

func BenchmarkPublishAndRelease(b *testing.B) {
	before := kinds
	defer func() { kinds = before }()
	numbers := NewTable("number", recycle[int])
	b.ReportAllocs()
	for b.Loop() {
		e, _ := numbers.Reserve()
		_ = Release(e.Publish())
	}
}
