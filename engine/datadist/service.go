// Package datadist is the cache service of LLM-DataDist: its packed requests, and
// its messages on a link. Those are bare messages, so they run on every fabric.
//
// Each method takes a packed request, and CodeOf turns its error into the number
// that LLM-DataDist answers with. Peers are served in the background. They reach
// the caches of this package and no others, and nothing that they send is used
// as an address: it is looked up among the live tensors.
package datadist

import (
	"context"
	"log/slog"
	"math"
	"net/netip"
	"sync"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/link"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// None stands for no request id, prefix id or block.
const None = math.MaxUint64

// Role says whether a node listens or dials.
type Role int32

// The roles, numbered as in a switch-role request.
const (
	Prompt Role = iota
	Decoder
	Mix
)

var errClosed = fail(link.Failed, "%w", link.ErrHandlerClosed)

// Service is a node's part in this package. Its methods may be called from any goroutine.
type Service struct {
	hub     *rpc.Hub
	log     *slog.Logger
	tallies tallies
	// ctx ends when Close begins.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// serveTimeout is how long a peer may delay the serving of its own request.
	serveTimeout time.Duration

	table table

	// roleMu keeps a switch of role apart from link requests.
	roleMu sync.RWMutex
	mixed  bool
}

// NewService starts to answer the pulls and pushes that reach a hub.
func NewService(hub *rpc.Hub) *Service {
	s := &Service{hub: hub, log: hub.Log(), serveTimeout: timers.DataDistServe}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.table.init()
	s.tallies.register(hub.Metrics())
	hub.Links().SetService(s.serve)
	return s
}

// Close ends all transfers and frees every cache. Tensors from Get stay valid.
func (s *Service) Close() {
	s.cancel(errClosed)
	s.table.close()
}

// HandleLinkRequest is RunLinkRequest for a caller that wants only the codes.
func (s *Service) HandleLinkRequest(request []byte, results *[link.MaxEntries]int32, deviceIndex int64) link.Code {
	return s.RunLinkRequest(link.Request{Packed: request, DeviceIndex: deviceIndex}).CopyTo(results)
}

// SwitchRole closes the listener, and listens anew if the role is Prompt. Caches stay.
func (s *Service) SwitchRole(request []byte) error {
	role, address, err := parseSwitchRole(request)
	if err == nil {
		err = s.switchRole(role, address)
	}
	return status.Annotate(err, "switch role")
}

func (s *Service) switchRole(role Role, address netip.AddrPort) error {
	if !s.roleMu.TryLock() {
		return fail(link.LinksExist, "a link request or another switch is running")
	}
	defer s.roleMu.Unlock()
	if s.ctx.Err() != nil {
		return errClosed
	}
	if n := s.hub.Links().Connections(); n > 0 {
		return fail(link.LinksExist, "the node still has %d connections; unlink them first", n)
	}
	if err := s.hub.StopListening(); err != nil {
		s.log.Warn("could not close the listener", "error", err)
	}
	if role == Prompt {
		if err := s.hub.Listen(address.String()); err != nil {
			return recode(link.HCCLFailed, err)
		}
	}
	s.mixed = role == Mix
	return nil
}
