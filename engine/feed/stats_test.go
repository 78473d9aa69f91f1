package feed

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"podlink/tests/fakeclock"
)

func TestStatsSayWhoIsSlow(t *testing.T) {
	tests := []struct {
		name                    string
		pause, step             time.Duration
		waitShare, rate, source float64
	}{
		{"a slow worker", 400 * time.Millisecond, 100 * time.Millisecond, 0.75, 2.5, 40.4},
		{"a slow trainer", 100 * time.Millisecond, 400 * time.Millisecond, 0, 2.5, 10.1},
	}
	for _, tt := range tests {
		runOnFakeClock(t, tt.name, func(t *testing.T) {
			w := newNode(t)
			f := w.serve(counting{end: 100, pause: tt.pause}, ServeOptions{PrefetchElements: 2})
			r := newNode(t).read(plain, w)
			r.afterBatch = func(int) { time.Sleep(tt.step) }
			r.rest()
			time.Sleep(time.Minute) // which does not count
			stats := r.Stats()
			assert.InDelta(t, 40, stats.ElapsedSeconds, 0.5)
			assert.InDelta(t, 40*tt.waitShare, stats.WaitSeconds, 0.5)
			assert.InDelta(t, tt.waitShare, stats.WaitShare, 0.01)
			assert.InDelta(t, tt.rate, stats.Workers[0].BatchesPerSecond, 0.05)
			assert.InDelta(t, tt.source, f.Stats().SourceSeconds, 0.01)
		})
	}
}

func TestAWaitCountsWhileItLastsAndOnceForAllThreads(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNode(t)
		w.serve(counting{end: 1, pause: time.Hour}, ServeOptions{})
		r := newNode(t).read(plain, w)
		time.Sleep(time.Second)
		assert.Zero(t, r.Stats().ElapsedSeconds, "before the first request")
		var threads sync.WaitGroup
		for range 3 {
			threads.Go(func() { _, _ = r.readUpTo(1) })
		}
		time.Sleep(5 * time.Second)
		stats := r.Stats()
		assert.Equal(t, []float64{5, 5, 1}, []float64{stats.WaitSeconds, stats.ElapsedSeconds, stats.WaitShare})
		r.Close()
		threads.Wait()
	})
}

func TestAWorkersRateCoversOnlyTheTimeThatItServed(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		fast, slow, late := newNode(t), newNode(t), newNode(t)
		fast.serve(counting{end: 20, pause: time.Second / 10}, ServeOptions{})
		slow.serve(counting{end: 20, pause: time.Second}, ServeOptions{})
		r := newNode(t).read(plain, fast, slow, late)
		r.some(30)
		late.serve(counting{end: 40, pause: time.Second / 2}, ServeOptions{})
		r.rest()
		for i, want := range []float64{10, 1, 2} {
			assert.InEpsilon(t, want, r.Stats().Workers[i].BatchesPerSecond, 0.1, "worker %d", i)
		}
	})
}

func TestAConsumerSeesWhichWorkerIsSlow(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		fast, slow := newNode(t), newNode(t)
		fast.serve(counting{end: 1000, pause: time.Second / 100}, ServeOptions{Consumers: 1})
		slow.serve(counting{end: 10, pause: time.Second}, ServeOptions{Consumers: 1})
		r := newNode(t).read(consumer(0), fast, slow)
		r.rest()
		stats := r.Stats()
		assert.InEpsilon(t, 1, stats.Workers[1].BatchesPerSecond, 0.1)
		assert.Greater(t, stats.Workers[0].BatchesPerSecond, 5.0)
	})
}
