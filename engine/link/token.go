package link

import "hash/maphash"

// target is what a handler dials at most one link to: an address for Link, and
// a cluster id for a packed request.
type target struct {
	requested bool
	address   string
	clusterID uint64
}

// token is a Route.LinkToken. Its high half stands for the target and its low
// half counts the handler's links. So an acceptor can tell a link that came back
// from one that replaces it, as after a forced unlink, and both from a second
// link of the same peer.
type token uint64

const requestedBit token = 1 << 63

// newToken needs the handler's lock.
func (h *Handler) newToken(to target) token {
	h.generation++
	t := token(maphash.Comparable(h.seed, to))<<32&^requestedBit | token(h.generation)
	if to.requested {
		t |= requestedBit
	}
	return t
}

func (t token) requested() bool { return t&requestedBit != 0 }

// follows reports whether t is a later link to the same target as earlier.
func (t token) follows(earlier token) bool {
	return t>>32 == earlier>>32 && int32(t-earlier) > 0
}

// identity names one link of one incarnation of a native peer.
type identity struct {
	incarnation uint64
	token       token
}

func (c *connection) identity() identity { return identity{c.info.Life, token(c.info.LinkToken)} }
