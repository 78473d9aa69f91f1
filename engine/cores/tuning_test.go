package cores

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// restoreTuning undoes what a test does to the switch and to GOMAXPROCS.
func restoreTuning(t *testing.T) {
	was, processors := tuned.Load(), runtime.GOMAXPROCS(0)
	t.Cleanup(func() {
		tuned.Store(was)
		noYieldUntil.Store(0)
		runtime.GOMAXPROCS(processors)
	})
}

func environment(name, value string) func(string) string {
	return func(asked string) string { return map[string]string{name: value}[asked] }
}

func TestTuneAddsOneProcessorUnlessTheUserHasDecided(t *testing.T) {
	for name, tt := range map[string]struct {
		atStart     string // $GOMAXPROCS when the process started
		name, value string // a variable that the host has now
		threads     *supply
		idle, added int
	}{
		"by default":                {added: 1},
		"tuning is off":             {name: TuningVariable, value: "off"},
		"GOMAXPROCS set at start":   {atStart: "2"},
		"GOMAXPROCS set by host":    {name: "GOMAXPROCS", value: "2"},
		"processors exceed copiers": {idle: 3},
		"no room for a thread":      {threads: supplyWithRoom(new(0))},
	} {
		t.Run(name, func(t *testing.T) {
			restoreTuning(t)
			t.Setenv("GOMAXPROCS", tt.atStart)
			threads = tt.threads
			defer func() { threads = nil }()
			runtime.GOMAXPROCS(Copiers() + tt.idle)
			tune(environment(tt.name, tt.value))
			assert.Equal(t, Copiers()+tt.idle+tt.added, runtime.GOMAXPROCS(0))
		})
	}
}

func TestYieldsStopWithTheSwitchAndPauseAfterASlowOne(t *testing.T) {
	restoreTuning(t)
	readSwitch(environment(TuningVariable, "off"))
	assert.False(t, mayYield(time.Hour))
	readSwitch(environment(TuningVariable, ""))
	noteYield(time.Hour, slowYield)
	assert.True(t, mayYield(time.Hour))
	noteYield(time.Hour, 3*time.Millisecond)
	resumes := time.Hour + yieldPauseFactor*3*time.Millisecond
	assert.False(t, mayYield(resumes-1))
	assert.True(t, mayYield(resumes))
}
