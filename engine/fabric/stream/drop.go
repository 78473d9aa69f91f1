package stream

import (
	"context"
	"encoding/binary"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

// A frame that nobody wants any more is dropped whole while it waits. Once it has
// begun, it is cut short at the next mark between two parts of its payload.

// The states of a frame. It leaves the first only once.
const (
	waiting uint32 = iota
	begun
	dropped
)

func (f *outgoing) unwanted() bool { return f.wanted != nil && f.wanted.Err() != nil }

// droppable is false for a frame with loans, since only the peer can give those back.
func (f *outgoing) droppable() bool { return f.wanted != nil && !f.lends }

// watch drops a frame as soon as it is unwanted, so that its memory does not wait
// for the frames ahead of it.
func (l *lane) watch(f *outgoing) {
	if f.droppable() {
		f.unwatch = context.AfterFunc(f.wanted, func() {
			defer status.Recover(l.conn.abort)
			l.drop(f)
		})
	}
}

// drop leaves the frame in its list, for the writer to step over.
func (l *lane) drop(f *outgoing) {
	if !f.state.CompareAndSwap(waiting, dropped) {
		return
	}
	l.out.queuedFrames.Add(-1)
	l.out.queuedBytes.Add(-int64(f.left))
	l.conn.noteDropped(f.left)
	f.rest, f.fewPieces = fabric.Cursor{}, [3][]byte{}
	f.err.Store(&fabric.ErrDropped)
	f.release()
	f.message = fabric.Message{}
}

// take makes the frame the caller's to write or to fail, unless it was dropped.
func (f *outgoing) take() bool {
	if f.state.CompareAndSwap(waiting, begun) && f.unwatch != nil {
		f.unwatch()
	}
	return f.state.Load() == begun
}

// begin reports whether the frame is to be written.
func (l *lane) begin(f *outgoing) bool {
	if f.droppable() && f.unwanted() {
		l.drop(f)
	}
	return f.take()
}

// nextMark returns what is unsent of the mark after the current part. Until its
// first byte has left, it can still change.
func (f *outgoing) nextMark() []byte {
	if f.markSent == 0 {
		mark := uint32(markWhole)
		if f.withdrawn || f.unwanted() {
			mark = markWithdrawn
		}
		binary.LittleEndian.PutUint32(f.mark[:], mark)
	}
	return f.mark[f.markSent:]
}

// passMark accounts for up to n written bytes of the mark, and returns how many.
func (l *lane) passMark(f *outgoing, n int) int {
	n = min(n, markBytes-f.markSent)
	if f.markSent += n; f.markSent < markBytes {
		return n
	}
	f.markSent, f.marks, f.untilMark = 0, f.marks-1, partBytes
	if binary.LittleEndian.Uint32(f.mark[:]) == markWithdrawn {
		l.out.queuedBytes.Add(-int64(f.left))
		l.conn.noteDropped(f.left)
		f.left = 0
		f.err.CompareAndSwap(nil, &fabric.ErrFenced)
	}
	return n
}

// maxUnsentBytes is what may wait in the kernel, where it cannot be called back.
// The limit costs a fast link a little, so it starts with the first drop.
const maxUnsentBytes = 512 << 10

func (c *conn) noteDropped(bytes int) {
	c.terms.config.Metrics.Counter("fabric_dropped_bytes_total").Add(bytes)
	if c.hasDropped.Swap(true) {
		return
	}
	for _, l := range c.lanes {
		if socket, ok := l.pipe.(unsentLimiter); ok {
			socket.LimitUnsent(maxUnsentBytes)
		}
	}
}
