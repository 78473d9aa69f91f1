// Package metrics keeps a node's counters and latency histograms. Names follow
// Prometheus: "feed_batches_served_total", "kv_pull_seconds".
package metrics

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
)

// Counter only goes up. The zero value is ready to use.
type Counter struct{ value atomic.Int64 }

// Add raises the counter by n.
func (c *Counter) Add(n int) { c.value.Add(int64(n)) }

// Value returns the count so far.
func (c *Counter) Value() int64 { return c.value.Load() }

// bucketCount makes the bounds 1 µs, 2 µs, 4 µs and so on up to 67 s.
const bucketCount = 27

// Histogram counts durations. The zero value is ready to use.
type Histogram struct {
	buckets [bucketCount + 1]atomic.Int64 // the last has no bound
	total   atomic.Int64
}

// Observe records one duration.
func (h *Histogram) Observe(d time.Duration) {
	bucket := bits.Len64(uint64(max(d-1, 0) / time.Microsecond))
	h.buckets[min(bucket, bucketCount)].Add(1)
	h.total.Add(int64(d))
}

// Since records the time that has passed since start.
func (h *Histogram) Since(start time.Time) { h.Observe(time.Since(start)) }

// Bucket counts the durations of at most UpToSeconds.
type Bucket struct {
	UpToSeconds float64 `json:"le"`
	Count       int64   `json:"count"`
}

// Distribution is a histogram at one moment. Its buckets are cumulative, and
// left out while the count is 0.
type Distribution struct {
	Count      int64    `json:"count"`
	SumSeconds float64  `json:"sum"`
	Buckets    []Bucket `json:"buckets"`
}

// Distribution returns what has been recorded so far.
func (h *Histogram) Distribution() Distribution {
	d := Distribution{SumSeconds: time.Duration(h.total.Load()).Seconds()}
	for i := range bucketCount {
		d.Count += h.buckets[i].Load()
		d.Buckets = append(d.Buckets, Bucket{(time.Microsecond << i).Seconds(), d.Count})
	}
	if d.Count += h.buckets[bucketCount].Load(); d.Count == 0 {
		d.Buckets = []Bucket{}
	}
	return d
}

// Registry names metrics. Look one up once and keep the pointer. The zero value
// is ready to use.
type Registry struct {
	counters, histograms sync.Map
}

// Counter returns the counter of that name, making it if need be.
func (r *Registry) Counter(name string) *Counter {
	counter, _ := r.counters.LoadOrStore(name, new(Counter))
	return counter.(*Counter)
}

// Histogram returns the histogram of that name, making it if need be.
func (r *Registry) Histogram(name string) *Histogram {
	histogram, _ := r.histograms.LoadOrStore(name, new(Histogram))
	return histogram.(*Histogram)
}

// Snapshot is a registry at one moment.
type Snapshot struct {
	Counters   map[string]int64        `json:"counters"`
	Histograms map[string]Distribution `json:"histograms"`
}

// Snapshot returns the current value of every metric.
func (r *Registry) Snapshot() Snapshot {
	s := Snapshot{Counters: map[string]int64{}, Histograms: map[string]Distribution{}}
	for name, counter := range r.counters.Range {
		s.Counters[name.(string)] = counter.(*Counter).Value()
	}
	for name, histogram := range r.histograms.Range {
		s.Histograms[name.(string)] = histogram.(*Histogram).Distribution()
	}
	return s
}
