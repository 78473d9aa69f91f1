package mover

import (
	"errors"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// ErrExited is in the error of a job whose peer, on this host, has exited.
var ErrExited = errors.New("has exited")

// Peer is what the movers keep for one session. Its methods may be called from any goroutine.
type Peer struct {
	session *rpc.Session
	meters  *Meters
	// Each peer has its own room for staging, so one that stalls holds up no other.
	// So has each direction, or two peers that read from each other could deadlock.
	stagingIn, stagingOut *semaphore.Weighted

	// gate guards process, and is the parent of each source's gate.
	gate    memory.Gate
	process int // a pidfd, or -1
}

// NewPeer returns a peer that must be closed once, after its session has ended or its service has.
func NewPeer(session *rpc.Session, meters *Meters) *Peer {
	return &Peer{
		session: session, meters: meters, process: watchProcess(session.Info()),
		stagingIn: semaphore.NewWeighted(maxStagedBytes), stagingOut: semaphore.NewWeighted(maxStagedBytes),
	}
}

// watchProcess returns a descriptor that becomes readable when the peer exits.
// Any later answer on the session proves that the pid was still the peer's.
func watchProcess(info fabric.Info) int {
	if info.PID == 0 || info.PID == unix.Getpid() {
		return -1
	}
	fd, err := unix.PidfdOpen(info.PID, 0)
	if err != nil {
		return -1 // the end of the session will tell
	}
	return fd
}

// Close stops all copying from the peer's memory. Its sources must still be closed.
func (p *Peer) Close() {
	p.gate.Close()
	if p.process >= 0 {
		_ = unix.Close(p.process)
	}
}

// WhyGone explains why the peer, or one of its sources, is closed.
func (p *Peer) WhyGone() error {
	if err := p.session.Err(); err != nil {
		return err
	}
	return ErrRevoked
}

// CheckAlive notices a peer's death before its session does. Its memory would
// otherwise stay readable until then.
func (p *Peer) CheckAlive() error {
	if !p.gate.Enter() {
		return p.WhyGone()
	}
	defer p.gate.Leave()
	if p.process >= 0 {
		process := [1]unix.PollFd{{Fd: int32(p.process), Events: unix.POLLIN}}
		if n, _ := unix.Poll(process[:], 0); n > 0 {
			return status.Errorf(status.Unavailable, "peer %s %w", p.session, ErrExited)
		}
	}
	return p.session.Err()
}
