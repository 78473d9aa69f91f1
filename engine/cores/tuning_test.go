package cores

import (
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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
			t.Setenv("GOGC", "100") // the pacing of the collector cannot be undone
			threads = tt.threads
			defer func() { threads = nil }()
			runtime.GOMAXPROCS(Copiers() + tt.idle)
			tune(environment(tt.name, tt.value))
			assert.Equal(t, Copiers()+tt.idle+tt.added, runtime.GOMAXPROCS(0))
		})
	}
}

// The pacing cannot be undone, so the test runs in a process of its own.
func TestOnlyASmallHeapIsCollectedLessOftenAndNotIfTheUserHasDecided(t *testing.T) {
	const inChild = "PODLINK_TEST_CHILD"
	if os.Getenv(inChild) == "" {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = []string{inChild + "=1"}
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	settlesAt := func(percent uint64) {
		require.Eventually(t, func() bool {
			runtime.GC()
			setting := []metrics.Sample{{Name: "/gc/gogc:percent"}}
			metrics.Read(setting)
			return setting[0].Value.Uint64() == percent
		}, time.Minute, time.Millisecond)
	}
	tune(environment(TuningVariable, "off"))
	tune(environment("GOGC", "100"))
	settlesAt(100)
	tune(os.Getenv)
	settlesAt(400)
	large := make([]byte, garbageBytes)
	settlesAt(100)
	runtime.KeepAlive(large)
	settlesAt(400)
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
