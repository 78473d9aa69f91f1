package stream

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"log/slog"
	"net/netip"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/timers"
	"podlink/engine/metrics"
	"podlink/engine/status"
	"podlink/engine/wire"
)

const (
	// HandshakeTimeout bounds the handshake of one pipe, and the wait for the
	// other pipes of its connection.
	HandshakeTimeout = timers.Handshake
	// MinSilence is the least that Config.Silence may be.
	MinSilence = timers.MinSilence
	// DefaultSilence stands in for a Config.Silence of zero.
	DefaultSilence = timers.DefaultSilence

	maxPipes   = 16
	nonceBytes = 32
)

// Config is one node's side of the protocol. Only Identity is required.
type Config struct {
	Identity fabric.Identity
	// Secret must be the same on both sides, but for white space around it. It never crosses the wire.
	Secret string
	// Checksums are on if either side asks for them.
	Checksums bool
	// Silence is how long a peer may send nothing before its connection is broken.
	Silence time.Duration
	Log     *slog.Logger
	Metrics *metrics.Registry
}

func (c Config) withDefaults() Config {
	c.Silence = max(cmp.Or(c.Silence, DefaultSilence), MinSilence)
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	c.Metrics = cmp.Or(c.Metrics, new(metrics.Registry))
	return c
}

// Terms is the outcome of a handshake. The fabric completes Info with its name
// and what it knows of the two addresses.
type Terms struct {
	Info fabric.Info

	config       Config
	checksums    bool
	parts        bool
	beatInterval time.Duration
}

// place says which connection a pipe belongs to. A count of 0 marks an inquiry,
// which only asks who is there.
type place struct {
	connection   uint64
	index, count int
}

// greeting opens the handshake on each side.
type greeting struct {
	identity  fabric.Identity
	hasSecret bool
	checksums bool
	silence   time.Duration
	// parts is true if the sender knows of payloads in parts.
	parts bool
	// trimsSecret is true if the sender ignores white space around the secret.
	trimsSecret bool
	// The rest matters only from the dialer.
	linkToken uint64
	place     place
	from      netip.AddrPort
}

func (c Config) greeting() greeting {
	return greeting{identity: c.Identity, hasSecret: c.Secret != "", checksums: c.Checksums, silence: c.Silence, parts: true, trimsSecret: true}
}

func (g greeting) encode() []byte {
	var w wire.Writer
	w.U64(g.identity.Life)
	w.U64(g.identity.ClusterID)
	w.Bool(g.hasSecret)
	w.Bool(g.checksums)
	w.I64(int64(g.silence))
	w.U64(g.linkToken)
	w.U64(g.place.connection)
	w.U8(uint8(g.place.index))
	w.U8(uint8(g.place.count))
	from, _ := g.from.MarshalBinary() // cannot fail
	w.Bytes(from)
	nonce := make([]byte, nonceBytes)
	_, _ = rand.Read(nonce) // cannot fail
	w.Raw(nonce)
	w.Bool(g.parts)
	w.Bool(g.trimsSecret)
	return w
}

// parseGreeting ignores bytes after the last field, which later releases may add.
func parseGreeting(record []byte) (greeting, error) {
	r := wire.NewReader(record)
	g := greeting{
		identity:  fabric.Identity{Life: r.U64(), ClusterID: r.U64()},
		hasSecret: r.Bool(),
		checksums: r.Bool(),
		silence:   time.Duration(r.I64()),
		linkToken: r.U64(),
		place:     place{connection: r.U64(), index: int(r.U8()), count: int(r.U8())},
	}
	from := r.Bytes()
	r.Raw(nonceBytes)
	g.parts = r.Len() > 0 && r.Bool()
	g.trimsSecret = r.Len() > 0 && r.Bool()
	switch {
	case g.from.UnmarshalBinary(from) != nil:
		r.Failf("the sender's address is unreadable")
	case g.place.count > maxPipes || g.place.index >= max(g.place.count, 1):
		r.Failf("pipe %d of %d", g.place.index, g.place.count)
	case g.silence < MinSilence:
		r.Failf("a silence limit of %v", g.silence)
	}
	return g, r.Err()
}

func (c Config) agree(peer greeting, linkToken uint64) Terms {
	return Terms{
		Info: fabric.Info{
			Native: true, Life: peer.identity.Life, ClusterID: peer.identity.ClusterID,
			LinkToken: linkToken, Remote: peer.from,
		},
		config:       c,
		checksums:    c.Checksums || peer.checksums,
		parts:        peer.parts,
		beatInterval: min(c.Silence, peer.silence) / timers.BeatsPerSilence,
	}
}

// proof shows that its maker knows the secret. It covers both greetings, and so
// both nonces, and the role keeps one side's proof from serving as the other's.
func (c Config) proof(role string, peer greeting, dialerGreeting, acceptorGreeting []byte) []byte {
	var transcript wire.Writer
	transcript.Text(role)
	transcript.Bytes(dialerGreeting)
	transcript.Bytes(acceptorGreeting)
	mac := hmac.New(sha256.New, []byte(c.secretWith(peer)))
	mac.Write(transcript)
	return mac.Sum(nil)
}

// greet is the dialer's half of the handshake.
func (c Config) greet(pipe Pipe, route fabric.Route, at place) (Terms, error) {
	own := c.greeting()
	own.linkToken, own.place, own.from = route.LinkToken, at, route.Local
	sent := own.encode()
	received, err := exchange(pipe, sent)
	if err != nil {
		return Terms{}, err
	}
	peer, err := parseGreeting(received)
	if err != nil {
		return Terms{}, err
	}
	proof, err := exchange(pipe, c.proof("dialer", peer, sent, received))
	if err != nil {
		return Terms{}, explainSecrets(peer, err)
	}
	if !hmac.Equal(proof, c.proof("acceptor", peer, sent, received)) {
		return Terms{}, c.wrongProof(peer)
	}
	return c.agree(peer, route.LinkToken), nil
}

// answer is the acceptor's half. The dialer proves itself first, so a stranger
// gets nothing to guess the secret from.
func (c Config) answer(pipe Pipe, admit func(place) error) (Terms, place, error) {
	received, err := readRecord(pipe)
	if err != nil {
		return Terms{}, place{}, err
	}
	peer, err := parseGreeting(received)
	switch {
	case err != nil:
	case peer.hasSecret && c.Secret == "":
		err = status.Errorf(status.Unauthenticated, "the dialing node has a secret, but the listening node has none")
	case !peer.hasSecret && c.Secret != "":
		err = status.Errorf(status.Unauthenticated, "the listening node needs a secret, but the dialing node has none")
	default:
		err = admit(peer.place)
	}
	if err != nil {
		return Terms{}, place{}, err
	}
	sent := c.greeting().encode()
	proof, err := exchange(pipe, sent)
	if err != nil {
		return Terms{}, place{}, err
	}
	if !hmac.Equal(proof, c.proof("dialer", peer, received, sent)) {
		return Terms{}, place{}, c.wrongProof(peer)
	}
	return c.agree(peer, peer.linkToken), peer.place, writeRecord(pipe, nil, c.proof("acceptor", peer, received, sent))
}

// withinDeadline runs one side of a handshake, and closes the pipe to end it early.
func withinDeadline(ctx context.Context, pipe Pipe, handshake func() error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, HandshakeTimeout, status.Errorf(status.Unavailable, "%v passed", HandshakeTimeout))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = pipe.Close() })
	err := handshake()
	if !stop() {
		return status.Annotate(status.FromContext(ctx), "the other end is frozen or not a podlink node: it did not finish the handshake")
	}
	return err
}
