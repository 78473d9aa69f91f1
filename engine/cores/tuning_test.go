package cores

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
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

// The test blocks in a call, as no real caller may, so that it can ask the scheduler about it.
func TestWithTuningOffTheSchedulerSeesSocketCalls(t *testing.T) {
	restoreTuning(t)
	runtime.GOMAXPROCS(2)
	readSwitch(environment(TuningVariable, "off"))
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	inSystemCalls := func() uint64 {
		sample := []metrics.Sample{{Name: "/sched/goroutines/not-in-go:goroutines"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	before, done := inSystemCalls(), make(chan struct{})
	go func() {
		defer close(done)
		_, _ = SocketCall(unix.SYS_RECVFROM, uintptr(pair[0]), 0, 0, 0)
	}()
	assert.Eventually(t, func() bool { return inSystemCalls() > before }, 20*time.Second, time.Millisecond)
	require.NoError(t, unix.Close(pair[1]))
	<-done
	require.NoError(t, unix.Close(pair[0]))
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
