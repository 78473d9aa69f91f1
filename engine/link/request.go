package link

import (
	"cmp"
	"context"
	"fmt"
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

// Request is a packed link, unlink or server unlink request, and how to run it.
type Request struct {
	Packed []byte
	// DeviceIndex picks the address pair of each entry.
	DeviceIndex int64
	// Elapsed is the part of the time-out that has passed already.
	Elapsed time.Duration
	// Refusal, if set, is why every entry is an InvalidParameter.
	Refusal error
}

// Result is a code and, unless that is OK, the reason for it.
type Result struct {
	Code Code
	Err  error
}

// Answer is the outcome of a Request. Its own Code can be OK though entries failed.
type Answer struct {
	Result
	// Entries is empty if the request has no header, and has MaxEntries if its count is bad.
	Entries []Result
}

// CopyTo writes the codes of the entries, and returns that of the request.
func (a Answer) CopyTo(results *[MaxEntries]int32) Code {
	for i, result := range a.Entries {
		results[i] = int32(result.Code)
	}
	return a.Code
}

func refuseAll(entries uint32, code Code, err error) Answer {
	result := Result{code, status.Annotate(err, "link request")}
	return Answer{result, slices.Repeat([]Result{result}, int(entries))}
}

// task is an entry on its way to a Result.
type task struct {
	entry
	Result
	// name stands for the entry in errors.
	name string
	link *Link       // to unlink
	dial *sharedDial // to make
}

// HandleRequest is Run for a caller that wants only the codes.
func (h *Handler) HandleRequest(request []byte, results *[MaxEntries]int32, deviceIndex int64) Code {
	return h.Run(Request{Packed: request, DeviceIndex: deviceIndex}).CopyTo(results)
}

// Run runs the entries of a request side by side, and waits for all of them.
func (h *Handler) Run(request Request) Answer {
	start := time.Now()
	h.tallies.requests.Add(1)
	header, ok := parseHeader(request.Packed)
	switch {
	case !ok:
		return refuseAll(0, InvalidParameter, invalid("it has %d bytes, but its header alone has %d", len(request.Packed), headerBytes))
	case header.count == 0 || header.count > MaxEntries:
		return refuseAll(MaxEntries, BadEntryCount, invalid("it has %d entries, but must have 1 to %d", header.count, MaxEntries))
	case header.operator > opServerUnlink:
		return refuseAll(header.count, InvalidParameter, invalid("operation %d is none of 0 (unlink), 1 (link) and 2 (server unlink)", header.operator))
	case !h.enter():
		return refuseAll(header.count, Failed, ErrHandlerClosed)
	}
	defer h.workers.Done()
	left := Timeout(header.timeoutMicros, timers.DataDistLink) - max(request.Elapsed, 0)
	ctx, cancel := context.WithDeadline(h.ctx, start.Add(max(left, timers.DataDistLeast)))
	defer cancel()

	tasks := h.readTasks(request, header)
	if err := h.validate(header.operator, tasks); err != nil {
		return refuseAll(header.count, InvalidParameter, err)
	}
	answer := Answer{Entries: make([]Result, len(tasks))}
	started := false
	var running sync.WaitGroup
	for i, t := range tasks {
		settle := func() { answer.Entries[i] = h.settle(header.operator, t, time.Since(start)) }
		if t.Code != OK {
			settle()
			continue
		}
		started = true
		running.Go(func() {
			defer settle()
			defer status.Recover(func(err error) {
				t.Result = Result{Failed, err}
				h.logBug(err)
			})
			t.Result = h.runTask(ctx, header, t)
		})
	}
	running.Wait()
	if late := slices.IndexFunc(answer.Entries, func(r Result) bool { return r.Code == TimedOut }); late >= 0 {
		answer.Result = answer.Entries[late]
	} else if !started {
		answer.Result = Result{InvalidParameter, invalid("every entry was refused; %w", answer.Entries[0].Err)}
	}
	return answer
}

// readTasks parses the entries, and refuses those that are malformed.
func (h *Handler) readTasks(request Request, header requestHeader) []task {
	tasks := make([]task, header.count)
	for i := range tasks {
		t := &tasks[i]
		t.name = fmt.Sprintf("entry %d", i)
		given, err := parseEntry(request.Packed, i, request.DeviceIndex)
		if err = cmp.Or(request.Refusal, err); err != nil {
			t.Result = Result{InvalidParameter, err}
			continue
		}
		t.entry = h.hosts.Load().place(given, header.operator)
		t.name += fmt.Sprintf(", %s cluster %d at %s", operatorNames[header.operator], t.remoteID, given.remote)
		if t.remote != given.remote {
			t.name += fmt.Sprintf(" (a device, looked for at %s; see %s)", t.remote.Addr(), DeviceHostsVariable)
		}
	}
	return tasks
}

// settle counts a task that has its result, and names it in the reason.
func (h *Handler) settle(op operator, t task, took time.Duration) Result {
	if op == opLink {
		h.tallies.links.Record(t.Code == OK, took)
	} else {
		h.tallies.unlinks.Record(t.Code == OK || t.Code == NotLinked, took)
	}
	return Result{t.Code, status.Annotate(t.Err, "%s", t.name)}
}

// validate refuses the tasks that cannot start, or else the whole request. It sees
// the table at one moment, and reserves the ids that are to be linked.
func (h *Handler) validate(op operator, tasks []task) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if links := len(h.links) + len(h.dialing); op == opLink && len(tasks)+links > MaxRequestedLinks {
		return invalid("the node has %d links, and %d more would pass the limit of %d; unlink some", links, len(tasks), MaxRequestedLinks)
	}
	for i := range tasks {
		if t := &tasks[i]; t.Code == OK {
			t.link = h.find(t.remoteID, true)
			t.Result = h.checkTask(op, *t, tasks[:i])
			if t.Code == OK && op == opLink {
				t.dial = h.reserve(t.target())
			}
		}
	}
	return nil
}

func (e entry) target() target { return target{requested: true, clusterID: e.remoteID} }

var notLinked = Result{NotLinked, status.Errorf(status.FailedPrecondition, "there is no such link")}

// checkTask needs the lock.
func (h *Handler) checkTask(op operator, t task, earlier []task) Result {
	twin := slices.IndexFunc(earlier, func(other task) bool { return other.Code == OK && other.remoteID == t.remoteID })
	switch {
	case op == opLink && t.link != nil:
		return Result{AlreadyLinked, status.Errorf(status.AlreadyExists, "that id is linked already, at %s", t.link.Address())}
	case op == opUnlink && t.link == nil:
		return notLinked
	case op == opUnlink && !t.link.dialed:
		return Result{InvalidParameter, invalid("the peer made that link, so it takes a server unlink")}
	case op == opUnlink && !t.link.runsBetween(t.local.Addr(), t.remote.Addr()):
		return Result{InvalidParameter, invalid("the link to that id, at %s, does not run from %s to %s", t.link.Address(), t.local.Addr(), t.remote.Addr())}
	case twin >= 0:
		return Result{Duplicate, invalid("entry %d has the same id", twin)}
	case op == opLink && h.dialing[t.target()] != nil:
		return Result{Busy, status.Errorf(status.FailedPrecondition, "another request is linking that id")}
	default:
		return Result{}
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

func (h *Handler) runTask(ctx context.Context, header requestHeader, t task) (result Result) {
	if header.operator == opServerUnlink {
		if t.link, result = h.findAccepted(t.remoteID, t.remote.Addr()); result.Code != OK {
			return result
		}
	}
	if header.operator == opLink {
		h.dial(ctx, t.dial, t.target(), fabric.Route{Local: t.local, Remote: t.remote.String()}, t.localID)
		result = Result{CodeOf(t.dial.err), t.dial.err}
		if late := result.Code == TimedOut && ctx.Err() != nil; result.Code != OK && !late {
			result.Code = LinkFailed
		}
	} else {
		err := t.link.unlink(ctx, header.force || header.operator == opServerUnlink)
		result = Result{CodeOf(err), err}
	}
	if result.Err != nil {
		h.log.Warn("an entry of a link request failed", "cluster", t.remoteID, "peer", t.remote, "result", result.Code, "error", result.Err)
	}
	return result
}

// findAccepted returns the accepted link that both the id and the IP name.
func (h *Handler) findAccepted(clusterID uint64, ip netip.Addr) (*Link, Result) {
	h.mu.Lock()
	defer h.mu.Unlock()
	l := h.find(clusterID, false)
	switch {
	case l == nil || l.dialed:
		return nil, notLinked
	case l.connection.comesFrom(ip):
		return l, Result{}
	case slices.ContainsFunc(h.links, func(other *Link) bool { return !other.dialed && other.connection.remoteIP() == ip }),
		slices.ContainsFunc(h.pending, func(other *connection) bool { return other.remoteIP() == ip }):
		return nil, Result{InvalidParameter, invalid("that id has linked from %s, and another from %s", l.connection.remoteIP(), ip)}
	default:
		return nil, Result{NotLinked, status.Annotate(notLinked.Err, "that id has linked from %s", l.connection.remoteIP())}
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
