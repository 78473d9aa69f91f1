package feed

import (
	"cmp"
	"slices"
	"time"
)

// Stats describes a service at one moment.
type Stats struct {
	Served  []ServedStats `json:"served"`
	Readers []ReaderStats `json:"readers"`
}

// Stats returns the current figures.
func (s *Service) Stats() Stats {
	stats := Stats{Served: []ServedStats{}, Readers: []ReaderStats{}}
	feeds, readers := s.members()
	for _, f := range feeds {
		stats.Served = append(stats.Served, f.Stats())
	}
	for _, r := range readers {
		stats.Readers = append(stats.Readers, r.Stats())
	}
	slices.SortFunc(stats.Served, func(a, b ServedStats) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(stats.Readers, func(a, b ReaderStats) int { return cmp.Compare(a.Name, b.Name) })
	return stats
}

// ServedStats describes a feed at one moment.
type ServedStats struct {
	// ID tells a node's feeds and readers from earlier ones, and from others of the same name.
	ID      int64  `json:"id"`
	Name    string `json:"name"`
	Mode    string `json:"mode"`
	Readers int    `json:"readers"`
	// Produced counts batches from the source, and Taken those that reached a user.
	Produced int64 `json:"produced"`
	Taken    int64 `json:"taken"`
	// InFlight were sent, and are not yet known to be taken. Returned came back untaken.
	InFlight int   `json:"in_flight"`
	Returned int64 `json:"returned"`
	// Dropped counts the batches of a coordinated feed's incomplete rounds.
	Dropped    int64 `json:"dropped"`
	CacheBytes int64 `json:"cache_bytes"`
	// SourceSeconds is the time spent in the source. Waiting for room in its queue does not count.
	SourceSeconds float64 `json:"source_seconds"`
	// Finished is true once the feed has been read to a clean end.
	Finished bool `json:"finished"`
	// Error is the source's, if it has failed.
	Error string `json:"error"`
}

// Stats returns the current figures.
func (f *Feed) Stats() ServedStats {
	runner, busy := f.runner.Stats(), f.source.Busy()
	f.mu.Lock()
	defer f.mu.Unlock()
	stats := ServedStats{
		Name: f.name, Mode: f.mode.String(), Readers: len(f.subscriptions), Produced: runner.Produced,
		Taken: f.taken, Returned: f.returned, Dropped: f.dropped, CacheBytes: runner.WindowBytes,
		ID: f.serial, SourceSeconds: busy.Seconds(),
	}
	if f.failure != nil {
		stats.Error = f.failure.Error()
	} else {
		stats.Finished = f.isConsumed()
	}
	for s := range f.subscriptions {
		for _, d := range s.unsettled {
			stats.Taken += int64(d.taken)
			stats.InFlight += len(d.elements) - d.taken
		}
	}
	return stats
}

// ReaderStats describes a reader at one moment.
type ReaderStats struct {
	ID   int64  `json:"id"`
	Name string `json:"name"`
	Mode string `json:"mode"`
	// Taken counts the batches that the user has had, and Missed those that left a
	// cross-trainer cache before this trainer came to them.
	Taken  int64 `json:"taken"`
	Missed int64 `json:"missed"`
	// ElapsedSeconds runs from the user's first request to the end. WaitSeconds is the part in which
	// the user waited for a batch, a wait that still lasts included, and WaitShare their ratio.
	WaitSeconds    float64 `json:"wait_seconds"`
	ElapsedSeconds float64 `json:"elapsed_seconds"`
	WaitShare      float64 `json:"wait_share"`
	// Losses counts the times that a worker was lost. LastLosses describes the last 16.
	Losses     int           `json:"losses"`
	LastLosses []string      `json:"last_losses"`
	Workers    []WorkerStats `json:"workers"`
}

// WorkerStats describes one address of a reader.
type WorkerStats struct {
	Address string `json:"address"`
	// State is "connecting", "reading", "finished", "absent" or "failed".
	State  string `json:"state"`
	Fabric string `json:"fabric"`
	Taken  int64  `json:"taken"`
	// BatchesPerSecond is Taken over the time in which the user was reading this worker.
	BatchesPerSecond float64 `json:"batches_per_second"`
	// Reread is true if this node had read that worker's feed to its end before.
	Reread bool `json:"reread"`
}

// Stats returns the current figures.
func (r *Reader) Stats() ReaderStats {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats := ReaderStats{
		ID: r.serial, Name: r.name, Mode: r.opening.mode.String(), Taken: r.taken, Missed: r.missed,
		Losses: r.losses, LastLosses: append([]string{}, r.lastLosses...),
	}
	now := time.Now()
	stats.WaitSeconds, stats.ElapsedSeconds = r.waited.Total(now).Seconds(), r.elapsed.Total(now).Seconds()
	if stats.ElapsedSeconds > 0 {
		stats.WaitShare = min(1, stats.WaitSeconds/stats.ElapsedSeconds)
	}
	for _, w := range r.workers {
		described := WorkerStats{
			Address: w.address, State: string(w.state), Taken: w.taken, Reread: w.reread,
			BatchesPerSecond: w.rate(now),
		}
		if w.upstream != nil {
			described.Fabric = w.upstream.session.Info().Fabric
		}
		stats.Workers = append(stats.Workers, described)
	}
	return stats
}

// rate leaves out the time before a worker came and after its last batch. Otherwise a fast one that
// has finished would look like a slow one with as many batches.
func (w *worker) rate(now time.Time) float64 {
	if w.taken == 0 {
		return 0
	}
	end := w.reader.elapsed.Total(now)
	if w.state != reading && len(w.upstream.unsettled) == 0 && w.lastTakenAt > 0 {
		end = w.lastTakenAt
	}
	if end <= w.joinedAt {
		return 0
	}
	return float64(w.taken) / (end - w.joinedAt).Seconds()
}

// Losses returns how often a worker has been lost. It is cheap enough for every step.
func (r *Reader) Losses() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.losses
}
