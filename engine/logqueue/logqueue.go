// Package logqueue turns a log into lines of text that wait for a reader, so
// that whoever logs never waits for the host or runs the host's code.
package logqueue

import (
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"

	"podlink/engine/status"
)

// Record is one line, in which all that is not printable is escaped.
type Record struct {
	Level slog.Level
	Text  string
}

// Queue holds a bounded number of records, and drops those that do not fit.
type Queue struct {
	least   slog.Level
	records chan Record
	dropped atomic.Int64
	closed  context.Context
	close   context.CancelFunc
}

// New returns a queue for records from level least up.
func New(least slog.Level, capacity int) *Queue {
	q := &Queue{least: least, records: make(chan Record, capacity)}
	q.closed, q.close = context.WithCancel(context.Background())
	return q
}

// Logger returns a logger that writes to the queue.
func (q *Queue) Logger() *slog.Logger { return slog.New(handler{queue: q}) }

// Close takes no more records. Those that are queued can still be read.
func (q *Queue) Close() { q.close() }

// Next returns the oldest record. Only if there is none does it wait, until ctx
// ends or the queue is closed.
func (q *Queue) Next(ctx context.Context) (Record, error) {
	for {
		// Read first, so that a record which was logged before the end is not missed.
		ended, closed := ctx.Err() != nil, q.closed.Err() != nil
		select {
		case record := <-q.records:
			return record, nil
		default:
		}
		switch dropped := q.dropped.Swap(0); {
		case dropped > 0:
			return Record{slog.LevelWarn, fmt.Sprintf("the log was read too slowly dropped=%d", dropped)}, nil
		case closed:
			return Record{}, status.Errorf(status.Cancelled, "the log is closed")
		case ended:
			return Record{}, status.FromContext(ctx)
		}
		select {
		case record := <-q.records:
			return record, nil
		case <-ctx.Done():
		case <-q.closed.Done():
		}
	}
}

type handler struct {
	queue *Queue
	attrs string // those of With, as text
	group string // empty, or ends in a dot
}

func (h handler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= h.queue.least && h.queue.closed.Err() == nil
}

func (h handler) Handle(_ context.Context, r slog.Record) error {
	text := escape(r.Message) + h.attrs
	for attr := range r.Attrs {
		text += h.format(attr)
	}
	select {
	case h.queue.records <- Record{r.Level, text}:
	default:
		h.queue.dropped.Add(1)
	}
	return nil
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	for _, attr := range attrs {
		h.attrs += h.format(attr)
	}
	return h
}

func (h handler) WithGroup(name string) slog.Handler {
	h.group += name + "."
	return h
}

func (h handler) format(attr slog.Attr) string {
	value := attr.Value.Resolve().String()
	if value == "" || strings.ContainsAny(value, " =") || escape(value) != value {
		value = strconv.Quote(value)
	}
	return " " + escape(h.group+attr.Key) + "=" + value
}

func escape(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}
