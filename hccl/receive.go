package hccl

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// errNeedsCopy says that the vendor must not be given a destination. The message is still waiting.
var errNeedsCopy = errors.New("the message has to be copied")

// inbound is the receiving half of a connection.
type inbound struct {
	// waiting is true while the probed message, of size bytes, has yet to be posted.
	waiting bool
	size    int
	// err ends receiving. Sending may go on.
	err error
	// frequent is true if the last message came soon, so that the next is worth a spin.
	frequent bool
	// moved is when a message last came or was dealt with. movedBefore is its value
	// before the last message, which a heartbeat restores.
	moved, movedBefore time.Duration
	// heartbeat is true if the last message was one.
	heartbeat bool
	// used is the region whose use the receive gives back when it finishes, or nil.
	used *region

	probes, posted, completed int64
}

// Serve implements fabric.Conn.
func (c *conn) Serve(receive func(fabric.Incoming) error) error {
	in := &incoming{conn: c}
	for {
		var err error
		if in.size, err = c.nextMessage(); err != nil {
			return err
		}
		in.read = false
		if err = receive(in); err == nil && !in.read {
			err = c.drop(in.size)
		}
		if err != nil {
			return err
		}
	}
}

// probe reports whether there is something to tell the receiver.
func (c *conn) probe() bool {
	in := &c.in
	if c.err != nil || in.err != nil || in.waiting {
		return true
	}
	in.probes++
	c.found = 0
	r := c.call(fnImprobe, c.raw, addressOf(&c.found), addressOf(&c.message), addressOf(&c.probed))
	if r != success {
		in.err = callError(fnImprobe, r)
		return true
	}
	if c.found == 0 {
		return false
	}
	in.err = callError(fnGetCount, c.call(fnGetCount, addressOf(&c.probed), typeInt8, addressOf(&c.count)))
	if in.err == nil && c.count < 0 {
		in.err = status.Errorf(status.Internal, "%s gave a count of %d", symbols[fnGetCount], c.count)
	}
	in.waiting, in.size = in.err == nil, int(c.count)
	return true
}

// nextMessage waits for a message and returns its size. It returns the same
// message again until that has been received.
func (c *conn) nextMessage() (size int, err error) {
	c.mu.Lock()
	defer c.unlock()
	if !c.probe() {
		c.waitForMessage()
	}
	if c.in.heartbeat = false; c.err != nil {
		return 0, c.err
	}
	return c.in.size, c.in.err
}

// ignoreHeartbeat marks the last message as a heartbeat, which is no reason to poll faster.
func (c *conn) ignoreHeartbeat() {
	c.mu.Lock()
	defer c.unlock()
	c.in.heartbeat, c.in.moved = true, c.in.movedBefore
}

func (c *conn) waitForMessage() {
	in := &c.in
	if !in.heartbeat {
		in.moved = clock()
	}
	for woke := true; ; woke = false {
		now := clock()
		if c.advanceSends(now); c.probe() {
			in.frequent = c.quiet(now) < longestNap
			in.moved, in.movedBefore = now, in.moved
			c.receiver.Store(away)
			if c.out.awaited > 0 {
				c.poller.poke(false)
			}
			return
		}
		if in.frequent && c.pause(now, true) == 0 {
			c.receiver.Store(driving)
			// A goroutine that a message or the last send woke is next on this processor.
			woke = woke || c.out.justDrained()
			if c.unlock(); woke {
				runtime.Gosched()
			} else {
				rest(0)
			}
		} else {
			c.receiver.Store(parked)
			heartbeat := in.heartbeat
			if c.unlock(); !heartbeat {
				c.poller.poke(true)
			}
			<-c.arrived
		}
		c.mu.Lock()
	}
}

// incoming is the message that Serve has probed.
type incoming struct {
	conn *conn
	size int
	read bool
}

func (in *incoming) Header() []byte { return nil }

func (in *incoming) ScatterLen() int { return in.size }

func (in *incoming) Read(dst fabric.Scatter) ([]memory.Buffer, error) {
	if in.read {
		return nil, status.Errorf(status.Internal, "a message was read twice")
	}
	if err := fabric.CheckDestination(dst, in.size); err != nil {
		return nil, err
	}
	in.read = true
	c := in.conn
	switch {
	case len(dst.Pieces) == 0:
		return nil, c.drop(in.size)
	case in.size <= smallBytes:
		return nil, c.receiveSmall(dst)
	}
	return nil, c.receiveLarge(dst, in.size)
}

// drop receives a message and forgets it. Its sender would wait for ever otherwise.
func (c *conn) drop(size int) error {
	if size <= smallBytes {
		return c.receiveSmall(fabric.Scatter{})
	}
	// The pieces of a scatter may all be the same memory.
	sink, err := c.allocate((size + MaxPieces - 1) / MaxPieces)
	if err != nil {
		return c.stopReceiving(err)
	}
	defer c.free(sink)
	return c.receiveLarge(fabric.Scatter{Pieces: slices.Repeat([][]byte{sink.data}, MaxPieces)}, size)
}

func (c *conn) stopReceiving(err error) error {
	c.mu.Lock()
	defer c.unlock()
	c.in.err = err
	return err
}

func copyInto(dst fabric.Scatter, data []byte) error {
	if !dst.Gate.Enter() {
		return fabric.ErrFenced
	}
	defer dst.Gate.Leave()
	pieces := fabric.NewCursor(dst.Pieces)
	pieces.Fill(data)
	return nil
}

// receiveSmall goes through the inbox, so a failure leaves the handle open for its owner to close.
func (c *conn) receiveSmall(dst fabric.Scatter) error {
	c.mu.Lock()
	defer c.unlock()
	if c.err != nil {
		return c.err
	}
	size := c.in.size
	c.pieces[0], c.counts[0] = startOf(c.inbox[:size]), int32(size)
	c.in.used = c.library.regions.use(c.pieces[0], size)
	if c.in.err = c.transfer(1, nil); c.in.err != nil {
		return c.in.err
	}
	return copyInto(dst, c.inbox[:size])
}

func (c *conn) receiveLarge(dst fabric.Scatter, size int) error {
	err := c.receiveDirect(dst)
	switch {
	case errors.Is(err, errNeedsCopy):
		return c.receiveByCopy(dst, size)
	case errors.Is(err, fabric.ErrFenced):
		return cmp.Or(c.drop(size), err)
	default:
		return err
	}
}

func (c *conn) receiveByCopy(dst fabric.Scatter, size int) error {
	whole, err := c.allocate(size)
	if err != nil {
		return c.stopReceiving(err)
	}
	defer c.free(whole)
	if err := c.receiveDirect(fabric.Scatter{Pieces: [][]byte{whole.data}}); err != nil {
		return err
	}
	return copyInto(dst, whole.data)
}

// receiveDirect receives into pieces that hold the message or more. After ErrFenced or
// errNeedsCopy the message is still waiting.
func (c *conn) receiveDirect(dst fabric.Scatter) error {
	c.mu.Lock()
	defer c.unlock()
	if c.err != nil {
		return c.err
	}
	if !dst.Gate.Enter() {
		return fabric.ErrFenced
	}
	defer dst.Gate.Leave()
	n, left := 0, c.in.size
	for _, piece := range dst.Pieces {
		if size := min(len(piece), left); size > 0 {
			if n == MaxPieces {
				return errNeedsCopy
			}
			c.pieces[n], c.counts[n] = startOf(piece), int32(size)
			n, left = n+1, left-size
		}
	}
	if !c.usePieces(n) {
		return errNeedsCopy
	}
	if err := c.transfer(n, dst.Gate); err != nil {
		c.fail(err) // only closing makes sure that nothing is written later
		return c.err
	}
	return nil
}

// usePieces reports whether the vendor may be given the first n of pieces.
func (c *conn) usePieces(n int) bool {
	if n > 1 {
		c.in.used = nil
		return c.library.regions.useForScatter(c.pieces[:n], c.counts[:n])
	}
	c.in.used = c.library.regions.use(c.pieces[0], int(c.counts[0]))
	return c.in.used != nil
}

// transfer receives the probed message into the first n of pieces.
func (c *conn) transfer(n int, gate *memory.Gate) error {
	finished, err := c.advanceReceive(n)
	if finished {
		return err
	}
	var (
		attempts retry
		fence    fence
	)
	c.in.moved = clock()
	attempts.postpone(c.in.moved)
	c.await(func(now time.Duration) bool {
		if !c.in.waiting || now >= attempts.due {
			finished, err = c.advanceReceive(n)
			attempts.postpone(now)
		}
		if !finished && fence.expired(gate, now) {
			finished, err = true, errFenceBroke
		}
		return finished
	})
	if !finished {
		return c.err
	}
	return err
}

// advanceReceive posts the receive if it has yet to be, and tests it.
func (c *conn) advanceReceive(n int) (finished bool, err error) {
	if c.in.waiting {
		fn, r := c.postReceive(n)
		if r != success {
			c.in.used = nil // the vendor keeps this use, however the next attempt goes
			return r != again, callError(fn, r)
		}
		c.in.waiting = false
		c.in.posted++
	}
	listed, err := c.test(c.receive[:], 1)
	if listed == 1 && err == nil {
		c.in.completed++
		c.in.used.giveBack()
	}
	return listed == 1 || err != nil, err
}

func (c *conn) postReceive(n int) (function, result) {
	message, request := addressOf(&c.message), addressOf(&c.receive)
	if n == 1 {
		return fnImrecv, c.call(fnImrecv, c.pieces[0], uintptr(c.counts[0]), typeInt8, message, request)
	}
	return fnImrecvScatter, c.call(fnImrecvScatter, addressOf(&c.pieces), addressOf(&c.counts), uintptr(n), typeInt8, message, request)
}
