package feed

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/internal/timers"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

// sharedRand is a seeded source that goroutines can share.
type sharedRand struct {
	mu sync.Mutex
	*rand.Rand
}

func newSharedRand(seed uint64) *sharedRand { return &sharedRand{Rand: rand.New(rand.NewPCG(seed, 0))} }

// between makes every order of magnitude as likely as any other.
func (d *sharedRand) between(least, most time.Duration) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), d.Float64()))
}

// pattern is how a user reads.
type pattern struct {
	step, decode func() time.Duration
	// poll, if set, is the pause between calls that do not wait. delay comes before the first.
	poll, delay time.Duration
	// quits is after how many batches it stops without closing, or -1.
	quits int
}

func (h pattern) read(ctx context.Context, r testReader) (numbers []int) {
	time.Sleep(h.delay)
	for len(numbers) != h.quits && ctx.Err() == nil {
		within := forever
		if h.poll > 0 {
			within = 0
		}
		call, cancel := context.WithTimeout(ctx, within)
		shown, err := r.Peek(call)
		cancel()
		if status.CodeOf(err) == status.DeadlineExceeded {
			time.Sleep(h.poll)
			continue
		}
		if err != nil {
			assert.ErrorIs(r.t, err, ErrEnd)
			break
		}
		time.Sleep(h.decode())
		for _, batch := range shown {
			if len(numbers) == h.quits || !r.Take() {
				break
			}
			numbers = append(numbers, numberOf(r.t, batch))
			time.Sleep(h.step())
		}
		for _, batch := range shown {
			batch.Release()
		}
	}
	return numbers
}

type epoch struct {
	delays
	workers, batches, size int
	pause                  time.Duration // of each source
	users                  []pattern
}

// run requires every batch to be read once, and returns how many were sent more than that.
func (e epoch) run(t *testing.T) (resent int) {
	var workers []*node
	var feeds []*Feed
	for i := range e.workers {
		workers = append(workers, newSlowNode(t, e.delays))
		source := counting{next: i * e.batches, end: (i + 1) * e.batches, size: e.size, pause: e.pause}
		feeds = append(feeds, workers[i].serve(source, ServeOptions{}))
	}
	// Recalls that go on for ever would keep the clock going too, so their number is what is bounded.
	ctx, stop := context.WithTimeout(t.Context(), forever)
	defer stop()
	returned := func() (n int) {
		for _, f := range feeds {
			n += int(f.Stats().Returned)
		}
		return n
	}
	go func() {
		for pause := time.Millisecond; ctx.Err() == nil; pause += pause / 4 {
			if returned() > 100*e.workers*e.batches {
				stop()
			}
			select {
			case <-time.After(pause):
			case <-ctx.Done():
			}
		}
	}()

	got := make([][]int, len(e.users))
	var users sync.WaitGroup
	for i, user := range e.users {
		r := newSlowNode(t, e.delays).read(ReadOptions{ConnectTimeout: -1}, workers...)
		users.Go(func() { got[i] = user.read(ctx, r) })
	}
	users.Wait()
	require.Equal(t, testkit.Range(0, e.workers*e.batches), sorted(got...))
	for _, f := range feeds {
		require.NoError(t, f.Wait(ctx, 1))
	}
	return returned()
}

func forSeeds(t *testing.T, seeds uint64, test func(*testing.T, *sharedRand)) {
	for seed := range seeds {
		runOnFakeClock(t, fmt.Sprint("seed ", seed), func(t *testing.T) { test(t, newSharedRand(seed)) })
	}
}

func TestAFeedEndsWhateverTheDelays(t *testing.T) {
	forSeeds(t, 150, func(t *testing.T, d *sharedRand) {
		upTo := func(most time.Duration) func() time.Duration {
			most = d.between(time.Millisecond, most)
			least := d.between(time.Microsecond, most)
			return func() time.Duration { return d.between(least, most) }
		}
		e := epoch{
			delays:  delays{small: upTo(500 * time.Millisecond), large: upTo(20 * time.Second)},
			workers: 1 + d.IntN(2), batches: 1 + d.IntN(20), size: []int{small, large, large}[d.IntN(3)], pause: upTo(10 * time.Second)(),
		}
		for i := range 2 + d.IntN(3) {
			user := pattern{step: upTo(10 * time.Second), decode: upTo(5 * time.Second), quits: -1}
			if d.IntN(3) == 0 {
				user.poll = d.between(20*time.Millisecond, 5*time.Second)
			}
			if i > 0 && d.IntN(3) == 0 {
				user.quits = d.IntN(3)
			}
			e.users = append(e.users, user)
		}
		e.run(t)
	})
}

func TestUsersWhoOnlyLookInNowAndThenGetTheLastBatch(t *testing.T) {
	forSeeds(t, 20, func(t *testing.T, d *sharedRand) {
		// They look in by turns, so each has the batch recalled before the other has found it.
		user := pattern{step: fixed(0), decode: fixed(0), poll: d.between(10*timers.FeedLongestKeep, time.Minute), quits: -1}
		e := epoch{delays: delays{fixed(time.Millisecond), fixed(user.poll / 3)}, workers: 1, batches: 1, size: large, pause: 3 * user.poll}
		e.users = []pattern{user, user}
		e.users[1].delay = user.poll / 2
		assert.Less(t, e.run(t), 30)
	})
}

func TestNothingIsSentTwiceToUsersWhoWait(t *testing.T) {
	forSeeds(t, 40, func(t *testing.T, d *sharedRand) {
		crossing := d.between(30*time.Millisecond, 10*time.Second)
		user := pattern{step: fixed(time.Millisecond), decode: fixed(d.between(time.Microsecond, timers.FeedLongestKeep/2)), quits: -1}
		e := epoch{delays: delays{fixed(d.between(time.Microsecond, 100*time.Millisecond)), fixed(crossing)}, workers: 1, batches: 20, size: large}
		e.pause, e.users = 2*(crossing+user.decode()), slices.Repeat([]pattern{user}, 2+d.IntN(4))
		assert.Zero(t, e.run(t))
	})
}

func TestLittleIsSentTwiceWhenASourceBarelyKeepsUp(t *testing.T) {
	forSeeds(t, 30, func(t *testing.T, d *sharedRand) {
		step, users := d.between(10*time.Millisecond, timers.FeedLongestKeep/2), 2+d.IntN(4)
		user := pattern{step: func() time.Duration { return d.between(step*2/3, step*3/2) }, decode: fixed(0), quits: -1}
		e := epoch{delays: delays{fixed(time.Millisecond), fixed(d.between(time.Millisecond, step))}, workers: 1, batches: 200, size: large}
		e.pause, e.users = d.between(step*9/10, 2*step)/time.Duration(users), slices.Repeat([]pattern{user}, users)
		assert.LessOrEqual(t, e.run(t), e.batches/10)
	})
}

func TestAUserWhoHasStoppedHoldsTheOthersUpOnlyBriefly(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		d := delays{fixed(time.Millisecond), fixed(time.Millisecond)}
		w := newSlowNode(t, d)
		w.serve(counting{end: 10, size: large}, ServeOptions{})
		stopped := newSlowNode(t, d).read(plain, w)
		first := pattern{step: fixed(time.Hour), decode: fixed(0), quits: 3}.read(t.Context(), stopped)
		start := time.Now()
		assert.Equal(t, testkit.Range(0, 10), append(first, sorted(newSlowNode(t, d).read(plain, w).rest())...))
		assert.Less(t, time.Since(start), timers.FeedLongestKeep)
		_, err := stopped.Next(soon(t))
		assert.ErrorIs(t, err, ErrEnd)
	})
}
