package fakeclock

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// With -race and several processors, this crashes nearly every run of a plain synctest.Test.
func TestTimersThatAreDueAtOnceDoNotCrashTheRaceDetector(t *testing.T) {
	processors := runtime.GOMAXPROCS(0)
	Run(t, func(t *testing.T) {
		start := time.Now()
		var all sync.WaitGroup
		for range 8 {
			all.Go(func() {
				for range 20_000 {
					<-time.After(0)
				}
				time.Sleep(time.Hour)
			})
		}
		all.Wait()
		assert.Equal(t, time.Hour, time.Since(start))
	})
	assert.Equal(t, processors, runtime.GOMAXPROCS(0), "later tests lost their processors")
}
