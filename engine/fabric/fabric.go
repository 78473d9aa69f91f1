// Package fabric is the one interface for moving messages between nodes.
//
// A connection is reliable until it breaks, and keeps message boundaries. A
// message with no header is bare: it is all that LLM-DataDist's protocol has,
// and every fabric carries bare messages in order. Messages with a header are
// podlink's own. They need a native peer, and may overtake one another, so that
// a small one is not stuck behind a large one.
package fabric

import (
	"context"
	"net/netip"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// Limits on one message. A fabric refuses more, on both ends.
const (
	MaxHeaderBytes  = 16 << 20
	MaxBuffers      = 1 << 16
	MaxPayloadBytes = 64 << 30
)

var (
	// ErrPeerClosed ends Serve when a native peer closed the connection on purpose.
	ErrPeerClosed = status.Errorf(status.Unavailable, "the peer closed the link")
	// ErrClosed ends work on a connection that was closed on this side.
	ErrClosed = status.Errorf(status.Unavailable, "the connection is closed")
	// ErrWithdrawn says that the sender's gate closed, or its message became unwanted,
	// before it had sent the whole payload. What was written to the destination is
	// not to be trusted.
	ErrWithdrawn = status.Errorf(status.Aborted, "the sender took its memory back during the transfer")
	// ErrFenced says that the gate on this side closed before the scatter had moved.
	ErrFenced = status.Errorf(status.Cancelled, "the memory was taken back during the transfer")
	// ErrDropped is the outcome of an unwanted message of which no byte was sent.
	ErrDropped = status.Errorf(status.Cancelled, "the message was dropped, since nobody waits for it")
)

// Fabric makes connections.
type Fabric interface {
	// Dial makes one attempt. UNAVAILABLE means that a later one may succeed.
	Dial(ctx context.Context, route Route) (Conn, error)
	// Listen binds "host:port". Port 0 lets the system choose.
	Listen(address string) (Listener, error)
}

// Identity is what a node tells native peers about itself.
type Identity struct {
	// Life is the node's incarnation: a random number that differs each time it starts.
	Life      uint64
	ClusterID uint64
}

// Route says where to dial.
type Route struct {
	// Local is the address to dial from, if it is valid. Only HCCL looks at its port.
	Local netip.AddrPort
	// Remote is "host:port".
	Remote string
	// LinkToken is the same for every connection of one link. A native peer
	// finds it in Info, and so tells a link that came back from a new one.
	LinkToken uint64
}

// Listener accepts connections.
type Listener interface {
	// Accept waits for a connection. It fails only once the listener is closed.
	Accept() (Conn, error)
	// Address returns the bound "host:port".
	Address() string
	// Close stops listening. Connections that Accept returned live on.
	Close() error
}

// Info describes a connection.
type Info struct {
	// Fabric is "tcp", "shm", "inproc" or "hccl".
	Fabric        string
	Local, Remote netip.AddrPort
	// Native is true if the peer speaks podlink's protocol. If not, only bare
	// messages pass, peers are told apart by IP, and the fields below are zero.
	Native bool
	// Life is the peer's incarnation; see Identity.
	Life      uint64
	ClusterID uint64
	LinkToken uint64
	// Lends is true if shareable buffers reach the peer without a copy.
	Lends bool
	// PID is the peer's process id, if it is on this host and visible from here.
	PID int
}

// Conn is a connection to one peer.
type Conn interface {
	Info() Info
	// Send queues a message and never waits for the peer. It takes over one
	// reference to each buffer. Any goroutine may call it.
	Send(m Message)
	// Serve passes each message to receive until the connection ends, and says
	// why it ended. Call it once: without it, confirmations and heartbeats go
	// unread. When it returns, so has every call of receive.
	//
	// receive runs on several goroutines at once, but for bare messages on one
	// at a time. While it runs it holds up other messages. What it leaves
	// unread is dropped, and an error from it ends the connection.
	Serve(receive func(Incoming) error) error
	// Close lets queued messages leave for a short while, and tells a native
	// peer that the end is meant. ForceClose drops the connection at once.
	// Whichever comes first counts, and one is needed even after Serve has
	// returned. Both may be called from receive.
	Close() error
	ForceClose() error
}

// Scatter is memory that its owner keeps: a message is read from it, or written
// to it, piece by piece and only from inside the gate.
type Scatter struct {
	Pieces [][]byte
	Gate   *memory.Gate
}

// Len returns the size of all pieces together.
func (s Scatter) Len() int {
	total := 0
	for _, piece := range s.Pieces {
		total += len(piece)
	}
	return total
}

// Message is what Send takes. Its slices must not change until Done is called.
// A bare message has only a scatter.
type Message struct {
	Header []byte
	// Buffers arrive as buffers: lent where the fabric can, and else copied.
	Buffers []memory.Buffer
	// LendOnly makes a buffer that cannot be lent arrive empty, not as a copy.
	LendOnly bool
	// Kept promises that the buffers stay as they are until the peer has answered, and
	// are abandoned if it never does. The kernel may then read them after Done.
	Kept bool
	// Scatter arrives in memory that the receiver chooses.
	Scatter Scatter
	// Confirm delays Done until the peer's receive function has read the message.
	Confirm bool
	// Wanted, if set, lets the fabric give the message up once it ends. Done then gets
	// ErrDropped, or ErrFenced if the peer reads ErrWithdrawn. It is not for
	// bare messages, nor for those that want confirmation.
	Wanted context.Context
	// Done, if set, is called once, when the fabric has let go of the message.
	// It may run before Send returns, and must not block.
	Done func(error)
}

// Incoming is a message that has begun to arrive. It is valid until the receive
// function returns.
type Incoming interface {
	// Header is empty for a bare message.
	Header() []byte
	// ScatterLen returns the size of the scatter.
	ScatterLen() int
	// Read takes the rest of the message, once. The scatter goes into dst, which
	// is as long as ScatterLen, or has no pieces to drop it. The caller owns the
	// buffers. UNAVAILABLE means that the connection broke; after any other
	// error, such as ErrWithdrawn or ErrFenced, it is still sound.
	//
	// A lent buffer follows what its owner writes, unless it could not be mapped
	// and is a copy; see Follower. Between processes, writes to it stay in the
	// borrower; within one process it is the very same memory.
	Read(dst Scatter) ([]memory.Buffer, error)
}

// Follower is an Incoming whose lent buffers may arrive as copies, which would not show
// what their owner writes later.
type Follower interface {
	// Follow comes before Read. Each buffer then arrives as a read-only mapping, or else empty.
	Follow()
}

// Overtaker is an Incoming of a fabric whose messages can overtake one another.
type Overtaker interface {
	// Ended is closed when the connection ends. A receive function that waits for
	// an earlier message must then give up, or it keeps Serve from returning.
	Ended() <-chan struct{}
}

// Registrar is a Fabric that moves memory faster once it has been told of it.
type Registrar interface {
	// Register announces data, which must stay mapped until unregister has been called.
	Register(data []byte) (unregister func() error, err error)
}

// Allocator is a Fabric that moves memory of its own faster than any other.
type Allocator interface {
	// Allocate returns zeros, aligned to 512 bytes or more. They may outlive the fabric.
	Allocate(size int) (memory.Buffer, error)
}

// Closer is a Fabric that has resources of its own.
type Closer interface {
	// Close frees them. It comes after the fabric's listeners and connections are closed.
	Close()
}

// TrafficCounter is a Conn that counts its work.
type TrafficCounter interface {
	// Traffic returns the counters by name.
	Traffic() map[string]int64
}
