package dataset

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
)

// Stats describes a service at one moment.
type Stats struct {
	Served  []ServedStats `json:"served"`
	Readers []ReaderStats `json:"readers"`
	// Delegated has the ports of the workers that stand behind a name; see Service.Delegate.
	Delegated map[string][]uint16 `json:"delegated,omitempty"`
}

// Stats returns the current figures.
func (s *Service) Stats() Stats {
	stats := Stats{Served: []ServedStats{}, Readers: []ReaderStats{}}
	s.mu.Lock()
	stats.Delegated = maps.Clone(s.delegated)
	s.mu.Unlock()
	served, readers := s.members()
	for _, each := range served {
		stats.Served = append(stats.Served, each.Stats())
	}
	for _, d := range readers {
		stats.Readers = append(stats.Readers, d.Stats())
	}
	slices.SortFunc(stats.Served, func(a, b ServedStats) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(stats.Readers, func(a, b ReaderStats) int { return cmp.Compare(a.Name, b.Name) })
	return stats
}

// ServedStats describes a served data set at one moment.
type ServedStats struct {
	// ID tells a node's data sets and readers from earlier ones, and from others of the same name.
	ID   int64  `json:"id"`
	Name string `json:"name"`
	Description
	// Made counts the batches from the source, sent or not, and Failed the calls that gave none.
	Made      int64 `json:"made"`
	MadeBytes int64 `json:"made_bytes"`
	Failed    int64 `json:"failed"`
	// SourceSeconds is the time that the host's threads have spent on tasks, finished or not.
	SourceSeconds float64 `json:"source_seconds"`
	// Queued counts the orders that are not answered yet.
	Queued     int  `json:"queued"`
	OpenSplits int  `json:"open_splits"`
	Draining   bool `json:"draining"`
}

// Stats returns the current figures.
func (s *Served) Stats() ServedStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := ServedStats{
		Name: s.name, Description: s.spec.Description(), Made: s.made, MadeBytes: s.madeBytes, Failed: s.failed,
		ID: s.serial, Queued: len(s.unfinished), Draining: s.draining,
	}
	spent := s.spent
	for t := range s.unfinished {
		if !t.begun.IsZero() {
			spent += time.Since(t.begun)
		}
	}
	stats.SourceSeconds = spent.Seconds()
	for _, streams := range s.streams {
		stats.OpenSplits += len(streams)
	}
	return stats
}

// ReaderStats describes a reader at one moment.
type ReaderStats struct {
	ID    int64  `json:"id"`
	Name  string `json:"name"`
	Epoch int64  `json:"epoch"`
	// Taken counts the batches that the user has had, and Padded those of them that only filled its steps.
	Taken  int64 `json:"taken"`
	Padded int64 `json:"padded"`
	// Reasked counts the times that work went to another worker, since the first was lost, late or busy.
	Reasked int64 `json:"reasked"`
	// ElapsedSeconds is how long a pass has been open, and WaitSeconds how much of that the user has waited.
	WaitSeconds    float64 `json:"wait_seconds"`
	ElapsedSeconds float64 `json:"elapsed_seconds"`
	WaitShare      float64 `json:"wait_share"`
	// Losses counts the times that a worker was lost. LastLosses describes the last 16.
	Losses     int      `json:"losses"`
	LastLosses []string `json:"last_losses"`
	// Stalled says why, if the user has waited for long since the last worker went away.
	Stalled string `json:"stalled"`
	// Warnings counts the uses that may give other batches than the user expects.
	Warnings    int           `json:"warnings"`
	LastWarning string        `json:"last_warning"`
	Workers     []WorkerStats `json:"workers"`
}

// WorkerStats describes one address of a reader.
type WorkerStats struct {
	Address string `json:"address"`
	// State is "connecting", "reading", "away", "refused", "disagreeing" or "delegating".
	State  string `json:"state"`
	Fabric string `json:"fabric"`
	// Error says why it is not reading.
	Error string `json:"error"`
	// Batches counts those that it has sent, and SourceSeconds the time that it took to make them.
	Batches       int64   `json:"batches"`
	SourceSeconds float64 `json:"source_seconds"`
	// BatchesPerSecond is over the elapsed time since it first answered.
	BatchesPerSecond float64 `json:"batches_per_second"`
}

// Stats returns the current figures.
func (d *Dataset) Stats() ReaderStats {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	elapsed, waited := d.reading.Total(now), d.waiting.Total(now)
	stats := ReaderStats{
		ID: d.serial, Name: d.name, Epoch: d.start.epoch, Taken: d.taken, Padded: d.padded, Reasked: d.reasked,
		WaitSeconds: waited.Seconds(), ElapsedSeconds: elapsed.Seconds(), WaitShare: min(1, perSecond(waited.Seconds(), elapsed)),
		Losses: d.losses, LastLosses: append([]string{}, d.lastLosses...), Workers: []WorkerStats{},
		Warnings: d.warnings, LastWarning: d.lastWarning,
	}
	if d.aloneLogged && d.spec != nil {
		stats.Stalled = fmt.Sprintf("data set %q has no worker left, and waits for one: %s", d.name, d.absences())
	}
	for _, w := range d.workers {
		described := WorkerStats{
			Address: w.address, State: string(w.state), Batches: w.batches, SourceSeconds: w.spent.Seconds(),
			BatchesPerSecond: perSecond(float64(w.batches), elapsed-w.joinedAt),
		}
		if w.session != nil {
			described.Fabric = w.session.Info().Fabric
		}
		if w.err != nil {
			described.Error = w.err.Error()
		}
		stats.Workers = append(stats.Workers, described)
	}
	return stats
}

func perSecond(amount float64, elapsed time.Duration) float64 {
	if elapsed <= 0 {
		return 0
	}
	return amount / elapsed.Seconds()
}
