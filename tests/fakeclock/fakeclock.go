// Package fakeclock runs Go tests on the fake clock of testing/synctest.
package fakeclock

import (
	"runtime"
	"testing"
	"testing/synctest"
)

// Run is synctest.Test on one processor, so it is not for parallel tests.
//
// A timer that is already due fires on the goroutine that sets or reads it, and all timers of a
// fake clock share one state in the race detector. Two at once crash it (go.dev/issue/78156).
// With one processor it still finds races, and still shuffles the order of goroutines.
func Run(t *testing.T, test func(*testing.T)) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	synctest.Test(t, test) //nolint:forbidigo // the one place
}
