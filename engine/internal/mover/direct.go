package mover

import (
	"context"
	"sync"

	"podlink/engine/memory"
	"podlink/engine/status"
)

const (
	// A device copies a step in well under a millisecond, and a fence waits for no more than
	// the steps in flight. Steps double from the first, so that the device starts early.
	directStepBytes     = 256 << 20
	directStepRuns      = 8192
	firstDirectStepRuns = 1024
	// directStepsInFlight lets the next steps be planned while the device copies.
	directStepsInFlight = 3
)

// direct has a device copy from the device memory of a peer on this host.
type direct struct {
	source             *Source
	ticket             *shareTicket
	count, regionBytes int

	mu    sync.Mutex
	views map[memory.Device]*deviceView
}

// deviceView is the peer's regions as one device here reaches them.
type deviceView struct {
	regions []memory.Region
	// Memory of this process has its owner's gate, and imported memory has a release.
	gate    *memory.Gate
	release func()
}

// directStep is a part of a job, with the lists that copying it needs. Steps are reused.
type directStep struct {
	extents  []Extent
	to, from []memory.DeviceSpan
}

var spareDirectSteps = sync.Pool{New: func() any { return new(directStep) }}

func (*direct) Supports(to memory.Device) bool {
	_, ok := to.(memory.SharingDevice)
	return ok
}

func (d *direct) Start(ctx context.Context, job *Job, done func(error)) {
	inBackground(func() error { return d.source.whileAlive(func() error { return d.copyAll(ctx, job) }) }, done)
}

func (d *direct) copyAll(ctx context.Context, job *Job) error {
	device := job.device().(memory.SharingDevice)
	var view *deviceView
	// This is outside the job's gate, since a first import takes a while.
	err := d.source.underGrant(job.Grant, func() (err error) {
		view, err = d.viewFrom(device)
		return err
	})
	if err != nil {
		return err
	}
	c, runs := newCursor(job.Plan), firstDirectStepRuns
	next := func() (*directStep, bool) {
		if c.left() == 0 {
			return nil, false
		}
		s := spareDirectSteps.Get().(*directStep)
		s.extents, runs = c.next(s.extents, directStepBytes, runs), min(2*runs, directStepRuns)
		return s, true
	}
	return runWindow(ctx, directStepsInFlight, next, func(_ context.Context, s *directStep) error {
		defer spareDirectSteps.Put(s)
		s.locate(job.To, view.regions)
		return d.source.copyUnderGrant(job, func() error {
			if !view.gate.Enter() {
				return ErrRevoked
			}
			defer view.gate.Leave()
			return status.Annotate(device.Copy(s.to, s.from), "copy on %s", device)
		})
	})
}

func (s *directStep) locate(to, from []memory.Region) {
	s.to, s.from = s.to[:0], s.from[:0]
	for i := range s.extents {
		e := &s.extents[i]
		s.to = append(s.to, to[e.To.Region].Span(e.To.Offset, e.Size, e.Count, e.To.Stride))
		s.from = append(s.from, from[e.From.Region].Span(e.From.Offset, e.Size, e.Count, e.From.Stride))
	}
}

// viewFrom needs the source's gate.
func (d *direct) viewFrom(device memory.SharingDevice) (*deviceView, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if view := d.views[device]; view != nil {
		return view, nil
	}
	view, err := d.newView(device)
	if err != nil {
		return nil, status.Errorf(status.Unavailable, "%s %w: %w", device, errUnusable, err)
	}
	d.views[device] = view
	return view, nil
}

func (d *direct) newView(device memory.SharingDevice) (*deviceView, error) {
	if found, here := sharesHere.Load(d.ticket.id); here {
		share := found.(*DeviceShare)
		if owner := share.regions[0].Device(); owner != device {
			return nil, status.Errorf(status.Unavailable, "it is on %s, in this same process", owner)
		}
		return &deviceView{regions: share.regions, gate: share.gate, release: func() {}}, nil
	}
	if len(d.ticket.exported) == 0 {
		return nil, status.Errorf(status.Unavailable, "the peer cannot share it: %.300s", d.ticket.refusal)
	}
	regions, release, err := device.Import(d.ticket.exported, d.count, d.regionBytes)
	return &deviceView{regions: regions, release: release}, err
}

// close comes after the source's gate has closed.
func (d *direct) close() {
	for _, view := range d.views {
		view.release()
	}
}
