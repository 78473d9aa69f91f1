package hccl

import (
	"errors"
	"io"
	"sync"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/memory"
	"podlink/engine/status"
)

const (
	// chunkBytes is the most that one message of a pipe carries. An empty message ends the pipe.
	chunkBytes = 128 << 10
	// ringBytes is how far a writer may be ahead of its reader.
	ringBytes = 16 * chunkBytes
)

// pipe is a stream.Pipe on a connection. The vendor reads a message until the peer
// has received it, and a gate may not be held that long, so writes are copied to a
// ring. Reads go straight to their pieces where those can take a whole message and
// lie in a region.
type pipe struct {
	conn    *conn
	memory  block
	closing sync.Once

	// writeMu and readMu keep the memory from being freed under a copy.
	writeMu sync.Mutex
	ring    []byte
	// written only grows, and is the place in the ring modulo its size. starts holds
	// its value at the start of each message in the window.
	written uint64
	starts  [window]uint64
	piece   [1][]byte

	readMu   sync.Mutex
	overflow []byte
	unread   []byte // part of overflow
}

// newPipe takes the connection over.
func newPipe(c *conn) (stream.Pipe, error) {
	b, err := c.allocate(ringBytes + chunkBytes)
	if err != nil {
		_ = c.ForceClose()
		return nil, err
	}
	return &pipe{conn: c, memory: b, ring: b.data[:ringBytes], overflow: b.data[ringBytes:]}, nil
}

func (p *pipe) Write(pieces [][]byte, gate *memory.Gate, wait bool) (int, error) {
	p.writeMu.Lock()
	defer p.writeMu.Unlock()
	room, err := p.reserve(min(fabric.Scatter{Pieces: pieces}.Len(), chunkBytes), wait)
	if len(room) == 0 {
		return 0, err
	}
	if !gate.Enter() {
		return 0, fabric.ErrFenced
	}
	from := fabric.NewCursor(pieces)
	from.Drain(room)
	gate.Leave()

	c := p.conn
	c.mu.Lock()
	defer c.unlock()
	p.starts[c.out.next%window] = p.written
	p.written += uint64(len(room))
	p.piece[0] = room
	c.enqueue(outgoing{scatter: fabric.Scatter{Pieces: p.piece[:]}, size: len(room), heartbeat: stream.ResemblesHeartbeat(room)})
	return len(room), c.err
}

// reserve returns up to size bytes of the ring, once a message could be posted at once.
func (p *pipe) reserve(size int, wait bool) (room []byte, err error) {
	c := p.conn
	c.mu.Lock()
	defer c.unlock()
	c.await(func(time.Duration) bool {
		s := &c.out
		if s.idle() {
			p.written = 0 // a quiet pipe stays within a page or two
		}
		if !s.queued() && s.hasRoom() && (s.idle() || p.written-p.starts[s.first%window]+uint64(size) <= ringBytes) {
			room = p.ring[p.written%ringBytes:]
			room = room[:min(size, len(room))]
		}
		return len(room) > 0 || !wait
	})
	if c.err != nil {
		return nil, c.err
	}
	return room, nil
}

func (p *pipe) Read(pieces [][]byte, gate *memory.Gate) (int, error) {
	p.readMu.Lock()
	defer p.readMu.Unlock()
	if len(p.unread) == 0 {
		size, err := p.conn.nextMessage()
		first := fabric.Scatter{Pieces: pieces[:min(len(pieces), MaxPieces)], Gate: gate}
		switch {
		case err != nil:
			return 0, err
		case size == 0:
			return 0, io.EOF
		case size > chunkBytes:
			return 0, status.Errorf(status.InvalidArgument, "a message has %d bytes, so the peer does not speak podlink's protocol", size)
		case size > smallBytes && first.Len() >= size:
			if err := p.conn.receiveDirect(first); err == nil {
				return size, nil
			} else if !errors.Is(err, errNeedsCopy) {
				return 0, err
			}
		}
		if err := p.conn.receiveDirect(fabric.Scatter{Pieces: [][]byte{p.overflow}}); err != nil {
			return 0, err
		}
		if p.unread = p.overflow[:size]; stream.ResemblesHeartbeat(p.unread) {
			p.conn.ignoreHeartbeat()
		}
	}
	if !gate.Enter() {
		return 0, fabric.ErrFenced
	}
	defer gate.Leave()
	to := fabric.NewCursor(pieces)
	n := to.Fill(p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

// Close lets the peer take what was written, for a short while, and then tells it.
// It could not see the close otherwise.
func (p *pipe) Close() (err error) {
	p.closing.Do(func() {
		c := p.conn
		c.mu.Lock()
		c.flush()
		c.enqueue(outgoing{})
		err = c.shut(fabric.ErrClosed, fnForceClose)
		c.unlock()

		p.writeMu.Lock()
		defer p.writeMu.Unlock()
		p.readMu.Lock()
		defer p.readMu.Unlock()
		p.unread = nil
		c.free(p.memory)
	})
	return err
}
