package dataset

import (
	"cmp"
	"context"
	"time"

	"podlink/engine/internal/backoff"
	"podlink/engine/internal/call"
	"podlink/engine/internal/random"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// ServeOptions describes a data set, and how its worker runs.
type ServeOptions struct {
	Spec
	// Threads is how many tasks the host runs at once. Readers keep that many busy. The default is 1.
	Threads int
}

// Served is a data set that a node serves by name. Its methods may be called from any goroutine.
type Served struct {
	service *Service
	name    string
	id      uint64
	serial  int64
	spec    Spec
	threads int
	pool    *memory.Pool
	stopped chan struct{} // closed by Close

	mu syncx.Mutex
	// The host waits for a task in the queue, and Drain for the last one to finish.
	queued, finished syncx.Cond
	queue            []*Task
	unfinished       map[*Task]struct{} // the orders that are accepted and not answered
	streams          map[*rpc.Session]map[uint64]*stream
	lastStream       uint64
	draining, closed bool

	made, madeBytes, failed int64
	spent                   time.Duration
}

// stream is a split that is open for one reader.
type stream struct {
	id           uint64 // the host's name for it
	epoch, split int64
	position     int64
	stopWatching func() bool
	// busy is set while one of its tasks is in the queue or running. The others wait here.
	busy    bool
	waiting []*Task
	// open says that the host has an iterator for it, and dropped that the reader needs none.
	open, dropped bool
	end           bool
	failure       error
}

// Serve offers a data set under a name. The host makes its batches; see NextTask.
func (s *Service) Serve(name string, options ServeOptions) (*Served, error) {
	served := &Served{
		service: s, name: name, id: random.Uint64() | 1, serial: s.lastSerial.Add(1), spec: options.Spec, threads: cmp.Or(options.Threads, 1),
		unfinished: map[*Task]struct{}{}, stopped: make(chan struct{}), streams: map[*rpc.Session]map[uint64]*stream{},
	}
	err := cmp.Or(checkName(name), options.check(), checkRange("threads", served.threads, 1, MaxThreads))
	s.mu.Lock()
	defer s.mu.Unlock()
	switch _, delegated := s.delegated[name]; {
	case err != nil:
	case s.closed:
		err = errNodeClosed
	case s.names[name] != nil || delegated:
		err = errNameInUse
	default:
		served.pool = memory.NewSharedPool()
		s.names[name], s.served[served.id] = served, served
		return served, nil
	}
	return nil, status.Annotate(err, "serve data set %.100q", name)
}

// Pool returns the pool from which the host should take its buffers, so that large ones reach
// readers on this host without a copy.
func (s *Served) Pool() *memory.Pool { return s.pool }

func (s *Service) serveOrder(request *rpc.Incoming, m order) error {
	served := s.find(m.served)
	if served == nil {
		return errWithdrawn
	}
	t := &Task{Epoch: m.epoch, Index: m.index, Stride: m.stride, Count: m.count, served: served, request: request, from: m.from}
	err := t.takeKeys(&m.keys)
	if err == nil {
		err = served.accept(t, m.stream)
	}
	if err != nil {
		releaseBatches(t.Keys)
	}
	return err
}

// fits reports whether an order asks for what the data set has.
func (s Spec) fits(t *Task, streamed bool) bool {
	keys := 0
	if s.Keyed && s.Splits {
		keys = 1
	} else if s.Keyed {
		keys = t.Count
	}
	last := t.Index
	if !s.Splits {
		last += int64(t.Count-1) * t.Stride
	}
	return streamed == s.Splits && len(t.Keys) == keys && t.Stride <= MaxWorldSize && (last < s.Count || s.Keyed && !s.Splits)
}

func (s *Served) accept(t *Task, streamID uint64) (err error) {
	if !s.spec.fits(t, streamID != 0) {
		return invalid("malformed message: an order of %d batches from index %d does not fit a data set of %v", t.Count, t.Index, s.spec)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining || s.closed {
		return errWithdrawn
	}
	if streamID != 0 {
		if t.stream, err = s.streamOf(t, streamID); err != nil {
			return err
		}
	}
	s.unfinished[t] = struct{}{}
	if t.stream == nil {
		s.enqueue(t)
	} else if t.stream.waiting = append(t.stream.waiting, t); !t.stream.busy {
		s.advance(t.stream)
	}
	return nil
}

func (s *Served) enqueue(t *Task) {
	s.queue = append(s.queue, t)
	s.queued.Signal()
}

// streamOf finds an order's stream, or opens it.
func (s *Served) streamOf(t *Task, id uint64) (*stream, error) {
	session := t.request.Session
	streams := s.streams[session]
	switch st := streams[id]; {
	case st != nil && (st.epoch != t.Epoch || st.split != t.Index):
		return nil, invalid("malformed message: one stream is used for two splits")
	case st != nil:
		return st, nil
	case len(streams) >= MaxStreams:
		return nil, status.Errorf(status.ResourceExhausted, "%d splits are open for %s, which is the limit", MaxStreams, session)
	case streams == nil:
		streams = map[uint64]*stream{}
		s.streams[session] = streams
	}
	s.lastStream++
	streams[id] = &stream{id: s.lastStream, epoch: t.Epoch, split: t.Index, stopWatching: context.AfterFunc(session.Context(), func() {
		defer status.Recover(s.service.logBug)
		s.drop(session, id)
	})}
	return streams[id], nil
}

// advance gives a stream that has no task in hand its next one, at the back of the queue so that
// streams take turns.
func (s *Served) advance(st *stream) {
	st.busy = false
	for len(st.waiting) > 0 {
		t := st.waiting[0]
		st.waiting = st.waiting[1:]
		if st.end || st.failure != nil {
			t.answer(made{position: st.position, end: st.end, failure: st.failure})
			continue
		}
		st.busy = true
		s.enqueue(t)
		return
	}
	if st.dropped && st.open {
		st.open = false
		s.enqueue(&Task{Epoch: st.epoch, Index: st.split, Stream: st.id, served: s})
	}
}

func (s *Service) serveDrop(from *rpc.Session, m target) (call.None, error) {
	if served := s.find(m.served); served != nil {
		served.drop(from, m.stream)
	}
	return call.None{}, nil
}

// drop takes the lock.
func (s *Served) drop(session *rpc.Session, id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	st := s.streams[session][id]
	if st == nil {
		return
	}
	if delete(s.streams[session], id); len(s.streams[session]) == 0 {
		delete(s.streams, session)
	}
	st.stopWatching()
	if st.dropped = true; !st.busy {
		s.advance(st)
	}
}

// withdraw frees the name, so that readers which are refused find nothing there or a successor.
func (s *Served) withdraw() {
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	if s.service.names[s.name] == s {
		delete(s.service.names, s.name)
	}
}

// Drain takes no more orders, waits until those that were accepted have been made and delivered, and
// closes the data set. Readers go on with their other workers. If ctx ends first, it goes on draining.
func (s *Served) Drain(ctx context.Context) error {
	s.withdraw()
	s.mu.Lock()
	s.draining = true
	readers := map[*rpc.Session]bool{}
	for t := range s.unfinished {
		readers[t.request.Session] = true
	}
	for len(s.unfinished) > 0 && ctx.Err() == nil {
		s.finished.Wait(ctx, &s.mu)
	}
	left := len(s.unfinished)
	s.mu.Unlock()
	if left > 0 {
		return status.Annotate(status.FromContext(ctx), "drain data set %q, which has %d orders left", s.name, left)
	}
	// The node may close next. A reply that it cuts off would have to be made again.
	farewell, stop := context.WithTimeout(context.WithoutCancel(ctx), timers.FeedFarewell)
	defer stop()
	for session := range readers {
		for pause := (backoff.Backoff{}); session.Stats().CachedReplies > 0 && pause.Wait(farewell); {
		}
	}
	s.Close()
	return nil
}

// Close refuses the orders that are left, which readers then send elsewhere. NextTask fails from
// now on, which is the host's cue to close its streams. Close may be repeated.
func (s *Served) Close() {
	s.withdraw()
	s.service.mu.Lock()
	delete(s.service.served, s.id)
	s.service.mu.Unlock()

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	s.closed = true
	for t := range s.unfinished {
		t.refuse(errWithdrawn)
	}
	for _, streams := range s.streams {
		for _, st := range streams {
			st.stopWatching()
		}
	}
	s.queue, s.streams = nil, nil
	s.queued.Broadcast()
	close(s.stopped)
	s.mu.Later(s.pool.Close)
}
