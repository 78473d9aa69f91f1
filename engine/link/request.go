package link

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// MaxRequestedLinks is LLM-DataDist's limit: a request may not take the table past it.
const MaxRequestedLinks = 512

// task is an entry that passed validation.
type task struct {
	entry
	slot int
	link *Link       // to unlink
	dial *sharedDial // to make
}

// HandleRequest runs a packed link, unlink or server unlink request, its entries
// side by side, with the addresses at deviceIndex. It writes one result for each
// entry. The code that it returns can be OK though entries failed.
func (h *Handler) HandleRequest(request []byte, results *[MaxEntries]int32, deviceIndex int64) Code {
	start := time.Now()
	h.tallies.requests.Add(1)
	header, ok := parseHeader(request)
	switch {
	case !ok:
		return InvalidParameter
	case header.count == 0 || header.count > MaxEntries:
		return fill(results[:], BadEntryCount)
	}
	slots := results[:header.count]
	if header.operator > opServerUnlink {
		return fill(slots, InvalidParameter)
	}
	if !h.enter() {
		return fill(slots, Failed)
	}
	defer h.workers.Done()
	ctx, cancel := context.WithDeadline(h.ctx, start.Add(max(Timeout(header.timeoutMicros, timers.DataDistLink), timers.DataDistLeast)))
	defer cancel()

	tasks := h.validate(request, header.operator, slots, deviceIndex)
	if len(tasks) == 0 {
		return InvalidParameter
	}
	var running sync.WaitGroup
	for _, t := range tasks {
		running.Go(func() {
			code := Failed
			defer func() { h.settle(header.operator, &slots[t.slot], code, time.Since(start)) }()
			defer status.Recover(h.logBug)
			code = h.runTask(ctx, header, t)
		})
	}
	running.Wait()
	if slices.Contains(slots, int32(TimedOut)) {
		return TimedOut
	}
	return OK
}

func fill(slots []int32, code Code) Code {
	for i := range slots {
		slots[i] = int32(code)
	}
	return code
}

// settle writes an entry's result, and counts it.
func (h *Handler) settle(op operator, slot *int32, code Code, took time.Duration) {
	*slot = int32(code)
	if op == opLink {
		h.tallies.links.Record(code == OK, took)
	} else {
		h.tallies.unlinks.Record(code == OK || code == NotLinked, took)
	}
}

// validate settles the entries that are refused and returns the rest. It sees the
// table at one moment, and reserves the ids that are to be linked.
func (h *Handler) validate(request []byte, op operator, slots []int32, deviceIndex int64) (tasks []task) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if op == opLink && len(slots)+len(h.links)+len(h.dialing) > MaxRequestedLinks {
		fill(slots, InvalidParameter)
		return nil
	}
	for i := range slots {
		e, ok := parseEntry(request, i, deviceIndex)
		t, code := task{entry: e, slot: i}, InvalidParameter
		if ok {
			t.link = h.find(e.remoteID, true)
			code = checkEntry(op, t)
		}
		if code == OK && slices.ContainsFunc(tasks, func(earlier task) bool { return earlier.remoteID == e.remoteID }) {
			code = Duplicate
		}
		if code == OK && op == opLink {
			if h.dialing[t.target()] != nil {
				code = Busy // another request is making this link
			} else {
				t.dial = h.reserve(t.target())
			}
		}
		if code == OK {
			tasks = append(tasks, t)
		} else {
			h.settle(op, &slots[i], code, 0)
		}
	}
	return tasks
}

func (e entry) target() target { return target{requested: true, clusterID: e.remoteID} }

func checkEntry(op operator, t task) Code {
	switch {
	case op == opLink && t.link != nil:
		return AlreadyLinked
	case op != opUnlink:
		return OK
	case t.link == nil:
		return NotLinked
	case !t.link.dialed || !t.link.runsBetween(t.local.Addr(), t.remote.Addr()):
		return InvalidParameter
	default:
		return OK
	}
}

// runsBetween compares a dialed link's IPs. One that Link made was given no local
// address, and may have been given a host name.
func (l *Link) runsBetween(local, remote netip.Addr) bool {
	if l.route.Local.IsValid() && l.route.Local.Addr() != local {
		return false
	}
	if dialed, err := netip.ParseAddrPort(l.route.Remote); err == nil {
		return dialed.Addr().Unmap() == remote
	}
	return l.connection.comesFrom(remote)
}

// comesFrom reports whether ip is the peer's. On a fabric without IPs, any is.
func (c *connection) comesFrom(ip netip.Addr) bool {
	return !c.info.Remote.IsValid() || c.remoteIP() == ip
}

func (h *Handler) runTask(ctx context.Context, header requestHeader, t task) Code {
	var err error
	code := OK
	switch header.operator {
	case opLink:
		h.dial(ctx, t.dial, t.target(), fabric.Route{Local: t.local, Remote: t.remote.String()}, t.localID)
		if err = t.dial.err; err != nil {
			if code = LinkFailed; CodeOf(err) == TimedOut && ctx.Err() != nil {
				code = TimedOut
			}
		}
	case opUnlink:
		err = t.link.unlink(ctx, header.force)
		code = CodeOf(err)
	case opServerUnlink:
		var l *Link
		if l, code = h.findAccepted(t.remoteID, t.remote.Addr()); code == OK {
			err = l.unlink(ctx, true)
			code = CodeOf(err)
		}
	}
	if err != nil {
		h.log.Warn("an entry of a link request failed", "cluster", t.remoteID, "peer", t.remote, "result", code, "error", err)
	}
	return code
}

// findAccepted returns the accepted link that both the id and the IP name.
func (h *Handler) findAccepted(clusterID uint64, ip netip.Addr) (*Link, Code) {
	h.mu.Lock()
	defer h.mu.Unlock()
	l := h.find(clusterID, false)
	switch {
	case l == nil || l.dialed:
		return nil, NotLinked
	case l.connection.comesFrom(ip):
		return l, OK
	case slices.ContainsFunc(h.links, func(other *Link) bool { return !other.dialed && other.connection.remoteIP() == ip }),
		slices.ContainsFunc(h.pending, func(other *connection) bool { return other.remoteIP() == ip }):
		return nil, InvalidParameter
	default:
		return nil, NotLinked
	}
}

// HandleCheck runs a packed check-link request.
func (h *Handler) HandleCheck(request []byte) Code {
	if len(request) != checkRequestBytes {
		return InvalidParameter
	}
	l := h.Find(le.Uint64(request), true)
	if l == nil {
		return NotLinked
	}
	ctx, cancel := context.WithTimeout(h.ctx, max(Timeout(le.Uint64(request[8:]), timers.DataDistCheck), timers.DataDistLeast))
	defer cancel()
	return CodeOf(l.Check(ctx))
}
