package pod

import (
	"cmp"
	"container/list"
	"context"
	"sync"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/metrics"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// FetchDeadline bounds the fetch of one program.
const FetchDeadline = timers.PodFetch

// Client fetches programs from a server, and keeps the most recently used within
// a budget. The server never invalidates them, but its restart drops them all.
// Its methods may be called from any goroutine.
type Client struct {
	dialer
	budget   int64
	meters   clientMeters
	open     context.Context
	cancel   context.CancelCauseFunc
	fetchers sync.WaitGroup
	release  func() // detaches the client from its service, or closes its own hub

	mu          syncx.ReleasingMutex[Program]
	incarnation uint64 // of the server that the copies came from; 0 before the first
	copies      map[Query]*list.Element
	recency     list.List // of *localCopy, the most recently used first
	bytes       int64
	fetches     map[Query]*fetch
}

type localCopy struct {
	query   Query
	program Program
}

// fetch is shared by all who want a program, and cancelled when none is left.
type fetch struct {
	cancel context.CancelFunc
	done   chan struct{}
	// The client's lock guards the rest. program has a reference for each waiter.
	waiters  int
	finished bool
	program  Program
	err      error
}

type clientMeters struct {
	hits, fetches, fetchedBytes, lentBytes, restarts *metrics.Counter
	fetchTime                                        *metrics.Histogram
}

// NewClient returns a client of the server at an address, which it dials on
// first use. timeout is how long it waits for a server that is out of reach:
// DefaultPatience if 0, and for ever if negative.
func (s *Service) NewClient(address string, budget int64, timeout time.Duration) (*Client, error) {
	address, err := fabric.ParseAddress(address)
	if err = cmp.Or(err, checkBudget(budget)); err != nil {
		return nil, err
	}
	registry := s.hub.Metrics()
	c := &Client{
		dialer: dialer{hub: s.hub, address: address, timeout: cmp.Or(timeout, DefaultPatience)},
		budget: budget, copies: map[Query]*list.Element{}, fetches: map[Query]*fetch{},
		meters: clientMeters{
			hits:         registry.Counter("pod_client_cache_hits_total"),
			fetches:      registry.Counter("pod_fetches_total"),
			fetchedBytes: registry.Counter("pod_fetched_bytes_total"),
			lentBytes:    registry.Counter("pod_fetched_without_copy_bytes_total"),
			restarts:     registry.Counter("pod_host_restarts_total"),
			fetchTime:    registry.Histogram("pod_fetch_seconds"),
		},
	}
	c.open, c.cancel = context.WithCancelCause(context.Background())
	c.release = func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.clients, c)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients == nil {
		return nil, errNodeClosed
	}
	s.clients[c] = struct{}{}
	return c, nil
}

// Lookup returns a program, which the caller releases and which outlives its
// eviction. Callers that miss the same program share one fetch.
func (c *Client) Lookup(ctx context.Context, q Query) (Program, error) {
	program, err := c.lookup(ctx, q)
	return program, status.Annotate(err, "fetch %s from %q", q, c.address)
}

func (c *Client) lookup(ctx context.Context, q Query) (Program, error) {
	if err := q.check(); err != nil {
		return Program{}, err
	}
	if s := c.current(); s != nil {
		c.noteIncarnation(s)
	}
	program, f, err := c.findOrFetch(q)
	if f == nil {
		return program, err
	}
	select {
	case <-f.done:
	case <-ctx.Done():
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if f.finished {
		return f.program, f.err
	}
	if f.waiters--; f.waiters == 0 {
		delete(c.fetches, q)
		f.cancel()
	}
	return Program{}, status.FromContext(ctx)
}

func (c *Client) findOrFetch(q Query) (Program, *fetch, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open.Err() != nil {
		return Program{}, nil, context.Cause(c.open)
	}
	if element := c.copies[q]; element != nil {
		c.meters.hits.Add(1)
		c.recency.MoveToFront(element)
		return element.Value.(*localCopy).program.Retain(), nil, nil
	}
	f := c.fetches[q]
	if f == nil {
		ctx, cancel := context.WithTimeout(c.open, FetchDeadline)
		f = &fetch{cancel: cancel, done: make(chan struct{})}
		c.fetches[q] = f
		c.fetchers.Go(func() { c.runFetch(ctx, q, f) })
	}
	f.waiters++
	return Program{}, f, nil
}

func (c *Client) runFetch(ctx context.Context, q Query, f *fetch) {
	var program Program
	var s *rpc.Session
	var err error
	defer func() { c.finish(q, f, s, program, err) }()
	defer status.Recover(func(bug error) { err = bug })
	defer f.cancel()
	for again := true; again; again = s.ShouldRetry(err, true) {
		if s, err = c.session(ctx); err != nil {
			return
		}
		c.noteIncarnation(s)
		start := time.Now()
		program, err = c.download(ctx, s, q)
		c.meters.fetchTime.Since(start)
	}
}

func (c *Client) finish(q Query, f *fetch, s *rpc.Session, program Program, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f.finished, f.program, f.err = true, program, err
	close(f.done)
	for range f.waiters {
		program.Retain()
	}
	wanted := c.fetches[q] == f
	if wanted {
		delete(c.fetches, q)
	}
	if err != nil || !wanted || s.Info().Life != c.incarnation {
		c.mu.ReleaseLater(program)
		return
	}
	c.copies[q] = c.recency.PushFront(&localCopy{q, program})
	c.bytes += int64(program.data.Len())
	for c.bytes > c.budget && c.recency.Len() > 1 {
		c.dropOldest()
	}
}

func (c *Client) dropOldest() {
	oldest := c.recency.Remove(c.recency.Back()).(*localCopy)
	delete(c.copies, oldest.query)
	c.bytes -= int64(oldest.program.data.Len())
	c.mu.ReleaseLater(oldest.program)
}

func (c *Client) dropAll() {
	for c.recency.Len() > 0 {
		c.dropOldest()
	}
}

// noteIncarnation drops the copies of a server that has restarted, since its keys may
// now name other programs.
func (c *Client) noteIncarnation(s *rpc.Session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	incarnation := s.Info().Life
	if incarnation == c.incarnation || s.Err() != nil {
		return
	}
	if c.incarnation != 0 {
		c.meters.restarts.Add(1)
		c.hub.Log().Warn("the pod's host has restarted", "host", s.String())
	}
	c.incarnation = incarnation
	c.dropAll()
}

func (c *Client) download(ctx context.Context, s *rpc.Session, q Query) (Program, error) {
	d, err := getMethod.CallOrUndo(ctx, s, q, func(s *rpc.Session, late description) {
		late.release()
		remoteLease{s, late.lease}.release()
	})
	if err != nil {
		return Program{}, err
	}
	defer d.release()
	lease := remoteLease{s, d.lease}
	defer lease.release()

	p := Program{MayModifyVariables: d.mayModifyVariables, present: d.present, codeBytes: int(d.codeBytes)}
	size := int(d.codeBytes + d.metadataBytes)
	if len(d.buffers) == 1 && d.buffers[0].Len() == size {
		p.data = d.buffers[0].Retain()
		if d.lease != 0 {
			c.meters.lentBytes.Add(size)
		}
	} else {
		if p.data, err = memory.Alloc(size); err == nil {
			err = lease.read(ctx, p.data.Bytes())
		}
		if err != nil {
			p.Release()
			return Program{}, err
		}
	}
	c.meters.fetches.Add(1)
	c.meters.fetchedBytes.Add(size)
	return p, nil
}

// ClientStats describes the copies that a client keeps.
type ClientStats struct {
	BudgetBytes int64 `json:"budget_bytes"`
	Programs    int   `json:"programs"`
	Bytes       int64 `json:"bytes"`
	Fetching    int   `json:"fetching"`
}

// Stats returns the current figures.
func (c *Client) Stats() ClientStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return ClientStats{BudgetBytes: c.budget, Programs: c.recency.Len(), Bytes: c.bytes, Fetching: len(c.fetches)}
}

// Close cancels the fetches and drops the copies. It may be repeated.
func (c *Client) Close() {
	c.mu.Lock()
	c.cancel(status.Errorf(status.Cancelled, "the client was closed"))
	release := c.release
	c.release = func() {}
	c.mu.Unlock()
	c.fetchers.Wait()
	c.hangUp()
	release()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropAll()
}
