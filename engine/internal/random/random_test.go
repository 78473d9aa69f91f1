package random

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestDrawsFillTheirRangeAndStayInIt(t *testing.T) {
	var unsigned uint64
	var signed int64
	durations := map[time.Duration]bool{}
	for range 1000 {
		unsigned |= Uint64()
		signed |= Int64()
		durations[UpTo(2)] = true
	}
	assert.EqualValues(t, uint64(math.MaxUint64), unsigned)
	assert.EqualValues(t, math.MaxInt64, signed)
	assert.Equal(t, map[time.Duration]bool{0: true, 1: true, 2: true}, durations)
}
