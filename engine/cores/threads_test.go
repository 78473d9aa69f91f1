package cores

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
)

// supplyWithRoom has 8 threads, and may start *room more.
func supplyWithRoom(room *int) *supply {
	started := 8
	return newSupply(started, func(total int) bool {
		*room, started = *room-(total-started), total
		return true
	}, func() int { return *room })
}

func TestProcessorsTakeAQuarterOfTheRoom(t *testing.T) {
	for room, want := range map[int]int{0: 1, 3: 1, 20: 6, 1000: 16} {
		left := room
		assert.Equal(t, want, supplyWithRoom(&left).addProcessors(16), "with room for %d", room)
		assert.Equal(t, want-1, room-left, "each further processor has a thread")
	}
}

func TestBorrowersQueueInOrderForAsLongAsThreadsComeFree(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		s := supplyWithRoom(new(1))
		for range firstCallbackThreads + 1 {
			require.NoError(t, s.borrow(t.Context()))
		}
		served := make(chan int, 5)
		for i := range cap(served) {
			go func() {
				assert.NoError(t, s.borrow(t.Context()))
				served <- i
			}()
			synctest.Wait()
		}
		for i := range cap(served) {
			time.Sleep(ThreadTimeout - time.Second)
			require.Empty(t, served)
			s.giveBack()
			assert.Equal(t, i, <-served)
		}
	})
}

func TestABorrowerGivesUp(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		room := 0
		s := supplyWithRoom(&room)
		for range firstCallbackThreads {
			require.NoError(t, s.borrow(t.Context()))
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.Equal(t, status.DeadlineExceeded, status.CodeOf(s.borrow(ctx)))

		start := time.Now()
		assert.Equal(t, status.ResourceExhausted, status.CodeOf(s.borrow(t.Context())))
		assert.Equal(t, ThreadTimeout+roomInterval, time.Since(start))

		room = 1
		assert.NoError(t, s.borrow(t.Context()), "the host has given a thread up")
	})
}
