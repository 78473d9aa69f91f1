package metrics_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"podlink/engine/metrics"
)

func TestBucketsAreCumulativeAndIncludeTheirBound(t *testing.T) {
	var registry metrics.Registry
	for _, d := range []time.Duration{0, time.Microsecond, time.Microsecond + 1, 4 * time.Microsecond, time.Hour} {
		registry.Histogram("wait_seconds").Observe(d)
	}
	registry.Counter("calls_total").Add(2)
	registry.Counter("calls_total").Add(3)

	snapshot := registry.Snapshot()
	assert.Equal(t, map[string]int64{"calls_total": 5}, snapshot.Counters)
	wait := snapshot.Histograms["wait_seconds"]
	assert.Equal(t, []metrics.Bucket{{1e-6, 2}, {2e-6, 3}, {4e-6, 4}}, wait.Buckets[:3])
	assert.EqualValues(t, 4, wait.Buckets[len(wait.Buckets)-1].Count)
	assert.EqualValues(t, 5, wait.Count)
	assert.InDelta(t, 3600.000006, wait.SumSeconds, 1e-8)
}
