package cores

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestSleepersLeaveProcessorsForEveryCopierAndOneMore(t *testing.T) {
	if !ownsRuntime() {
		before := runtime.GOMAXPROCS(0)
		KeepProcessorFree()
		assert.False(t, TrySleep(func() bool { return true }))
		assert.Equal(t, before, runtime.GOMAXPROCS(0), "a program's own runtime was changed")
	}
	OwnRuntime()
	var sleep func() bool
	sleeping := 0
	sleep = func() bool {
		sleeping++
		return TrySleep(sleep)
	}
	for range 2 {
		sleeping = 0
		assert.False(t, TrySleep(sleep))
		assert.Positive(t, sleeping)
		assert.Greater(t, runtime.GOMAXPROCS(0)-sleeping, Copiers())
	}
}

func TestAMemberLeavesASharedCoreAndKeepsItsAffinity(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &before))
	if before.Count() < 2 {
		t.Skip("there is one core")
	}
	// One thread plays both members. The kernel may move it too, so a single try proves nothing.
	moves := 0
	for range 100 {
		var team Team
		team.Spread(0)
		team.Spread(1)
		shared := team.members[0].core.Load()
		if team.Spread(0); team.members[0].core.Load() != shared {
			moves++
		}
	}
	assert.Greater(t, moves, 50)
	require.NoError(t, unix.SchedGetaffinity(0, &after))
	assert.Equal(t, before, after)
}

func TestOnlyALongTurnStopsCopiesFromGivingWay(t *testing.T) {
	defer politeFrom.Store(0)
	noteTurn(time.Hour, briefTurn)
	assert.Zero(t, politeFrom.Load())
	noteTurn(time.Hour, 3*time.Millisecond)
	assert.EqualValues(t, time.Hour+rudeFactor*3*time.Millisecond, politeFrom.Load())
}
