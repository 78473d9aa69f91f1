package fabric

import "sync"

// Backlog hands connections from whoever makes them to a listener's Accept.
type Backlog struct {
	conns  chan Conn
	closed chan struct{}
	once   sync.Once
}

// NewBacklog returns an open backlog.
func NewBacklog() *Backlog {
	return &Backlog{conns: make(chan Conn), closed: make(chan struct{})}
}

// Offer waits until conn is accepted, or drops it if the backlog closes first.
func (b *Backlog) Offer(conn Conn) {
	select {
	case b.conns <- conn:
	case <-b.closed:
		_ = conn.ForceClose()
	}
}

// Accept implements Listener.
func (b *Backlog) Accept() (Conn, error) {
	select {
	case conn := <-b.conns:
		return conn, nil
	case <-b.closed:
		return nil, ErrClosed
	}
}

// Close ends Offer and Accept. It may be repeated.
func (b *Backlog) Close() { b.once.Do(func() { close(b.closed) }) }
