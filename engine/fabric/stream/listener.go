package stream

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"podlink/engine/fabric"
	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// MaxHandshakes is the most pipes that may be shaking hands at a listener, or
// waiting there for the rest of their connection.
const MaxHandshakes = 1024

// Arrival is a pipe that has just been accepted.
type Arrival struct {
	// From names the dialer in the log.
	From string
	// Open prepares the pipe, on a goroutine of its own. On failure it has closed it.
	Open func(context.Context) (Pipe, error)
	// Refuse turns the pipe away, in place of Open, without waiting.
	Refuse func(why error)
}

// Source is a fabric's part of a listener.
type Source struct {
	Address string
	// Accept waits for a pipe. It fails after Close.
	Accept func() (Arrival, error)
	Close  func() error
	// Assemble makes a connection of pipes that have finished their handshakes.
	Assemble func(Terms, []Pipe) (fabric.Conn, error)
	// Refusal, if set, is the answer to everything but an inquiry.
	Refusal error
}

type listener struct {
	*fabric.Backlog
	config  Config
	source  Source
	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	room    *semaphore.Weighted // counts the handshakes

	mu      sync.Mutex
	partial map[uint64]*assembly
}

// assembly collects the pipes of one connection.
type assembly struct {
	pipes    []Pipe
	missing  int
	complete chan struct{}
}

// Listen shakes hands with the source's pipes and offers the connections they make.
func Listen(config Config, source Source) fabric.Listener {
	l := &listener{
		Backlog: fabric.NewBacklog(), config: config.withDefaults(), source: source,
		room: semaphore.NewWeighted(MaxHandshakes), partial: map[uint64]*assembly{},
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.workers.Go(l.acceptPipes)
	return l
}

func (l *listener) Address() string { return l.source.Address }

func (l *listener) Close() error {
	l.cancel()
	l.Backlog.Close()
	err := l.source.Close()
	l.workers.Wait()
	return err
}

func (l *listener) acceptPipes() {
	defer status.Recover(l.logFailure)
	for {
		arrival, err := l.source.Accept()
		if err != nil && l.ctx.Err() != nil {
			return
		}
		if err != nil {
			// Most likely the process is out of descriptors, which may pass.
			l.logFailure(err)
			select {
			case <-time.After(timers.AcceptPause):
				continue
			case <-l.ctx.Done():
				return
			}
		}
		if !l.room.TryAcquire(1) {
			err := status.Errorf(status.Unavailable, "%d handshakes are unfinished, which is the limit", MaxHandshakes)
			arrival.Refuse(err)
			l.logRefusal(arrival, err)
			continue
		}
		l.workers.Go(func() {
			defer l.room.Release(1)
			defer status.Recover(l.logFailure)
			l.logRefusal(arrival, l.shakeHands(arrival))
		})
	}
}

func (l *listener) logFailure(err error) {
	l.config.Log.Error("cannot accept connections", "address", l.source.Address, "error", err)
}

func (l *listener) logRefusal(arrival Arrival, err error) {
	if err != nil && l.ctx.Err() == nil {
		l.config.Metrics.Counter("fabric_handshakes_refused_total").Add(1)
		l.config.Log.Warn("refused a connection", "from", arrival.From, "error", err)
	}
}

func (l *listener) shakeHands(arrival Arrival) error {
	ctx, cancel := context.WithTimeout(l.ctx, HandshakeTimeout)
	defer cancel()
	pipe, err := arrival.Open(ctx)
	if err != nil {
		return err
	}
	var (
		terms Terms
		at    place
	)
	err = withinDeadline(ctx, pipe, func() (err error) {
		if terms, at, err = l.config.answer(pipe, l.admit); err != nil {
			Refuse(pipe, err)
		}
		return err
	})
	if err != nil || at.count == 0 {
		_ = pipe.Close()
		return err
	}
	pipes, err := l.gather(ctx, pipe, at)
	if pipes == nil {
		return err
	}
	conn, err := l.source.Assemble(terms, pipes)
	if err != nil {
		CloseAll(pipes)
		return err
	}
	l.Offer(conn)
	return nil
}

func (l *listener) admit(at place) error {
	if at.count == 0 {
		return nil
	}
	return l.source.Refusal
}

// gather files a pipe with the others of its connection. The caller that brought
// the first waits for the rest, and alone gets them back.
func (l *listener) gather(ctx context.Context, pipe Pipe, at place) ([]Pipe, error) {
	l.mu.Lock()
	a, started := l.partial[at.connection]
	if !started {
		a = &assembly{pipes: make([]Pipe, at.count), missing: at.count, complete: make(chan struct{})}
		l.partial[at.connection] = a
	}
	if len(a.pipes) != at.count || a.pipes[at.index] != nil {
		l.mu.Unlock()
		_ = pipe.Close()
		return nil, status.Errorf(status.InvalidArgument, "pipe %d of %d does not fit its connection", at.index, at.count)
	}
	a.pipes[at.index] = pipe
	if a.missing--; a.missing == 0 {
		close(a.complete)
	}
	l.mu.Unlock()
	if started {
		return nil, nil
	}

	select {
	case <-a.complete:
	case <-ctx.Done():
	}
	l.mu.Lock()
	delete(l.partial, at.connection)
	missing := a.missing
	l.mu.Unlock()
	if missing > 0 {
		CloseAll(a.pipes)
		return nil, status.Errorf(status.Unavailable, "%d of a connection's %d pipes never came", missing, at.count)
	}
	return a.pipes, nil
}

// SocketArrival is the arrival of a socket that needs no preparation.
func SocketArrival(pipe *SocketPipe, from string) Arrival {
	return Arrival{
		From:   from,
		Open:   func(context.Context) (Pipe, error) { return pipe, nil },
		Refuse: func(why error) { Refuse(pipe, why) },
	}
}

// CloseListener closes a listening socket so that it stops taking connections
// even if a forked child holds it too.
func CloseListener(socket Socket) error {
	pipe, err := NewSocketPipe(socket)
	if err != nil {
		return err
	}
	return pipe.Close()
}
