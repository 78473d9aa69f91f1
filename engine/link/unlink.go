package link

import (
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

// Unlink removes the link. Unless it is forced, it first tells the peer, and waits
// for that until ctx ends. After any error but ErrBusy the link is gone all the
// same. Unlinking a link that is gone does nothing.
func (l *Link) Unlink(ctx context.Context, force bool) error {
	start := time.Now()
	err := l.unlink(ctx, force)
	if errors.Is(err, ErrUnlinked) {
		return nil
	}
	l.handler.tallies.unlinks.Record(err == nil, time.Since(start))
	return status.Annotate(err, "unlink from %s", l)
}

func (l *Link) unlink(ctx context.Context, force bool) error {
	h := l.handler
	c, err := l.beginUnlink()
	if err != nil {
		return err
	}
	how := fabric.Conn.ForceClose
	switch {
	case force:
	case l.dialed:
		err = sayGoodbye(ctx, c)
	default:
		how = fabric.Conn.Close
	}

	h.mu.Lock()
	c = h.remove(l, ErrUnlinked)
	if c != nil && !l.dialed && c.identity().token.requested() {
		// The dialer keeps its half, as LLM-DataDist's does, and must not redial its way back in.
		h.banned = append(slices.Delete(h.banned, 0, max(0, len(h.banned)+1-MaxLinks)), c.identity())
	}
	h.mu.Unlock()
	if c == nil {
		return err
	}
	if closeErr := c.close(ErrUnlinked, how); closeErr != nil && err == nil {
		err = status.Errorf(status.Internal, "%w: %w", errClose, closeErr)
	}
	return err
}

// beginUnlink keeps new operations off the link.
func (l *Link) beginUnlink() (*connection, error) {
	l.handler.mu.Lock()
	defer l.handler.mu.Unlock()
	switch {
	case l.ctx.Err() != nil:
		return nil, ErrUnlinked
	case l.unlinking || l.use.local:
		return nil, ErrBusy
	}
	l.unlinking = true
	return l.connection, nil
}

func sayGoodbye(ctx context.Context, c *connection) error {
	err := c.goodbye(ctx)
	if err != nil && c.info.Native {
		// The peer closes on a goodbye, which can overtake the confirmation.
		select {
		case <-c.ctx.Done():
		case <-ctx.Done():
		}
		if errors.Is(c.err(), fabric.ErrPeerClosed) {
			return nil
		}
	}
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return status.FromContext(ctx)
	default:
		return status.Errorf(status.Unavailable, "%w: %w", errGoodbye, err)
	}
}
