package feed

import (
	"podlink/engine/status"
	"podlink/engine/wire"
)

// A reader calls these methods.
const (
	methodOpen     = "feed.open"     // opening → identity
	methodReport   = "feed.report"   // report
	methodLeave    = "feed.leave"    // nothing; answered once every delivery is settled
	methodAgree    = "feed.agree"    // ballot → verdict
	methodIdentify = "feed.identify" // a feed's name → identity
	methodHoldup   = "feed.holdup"   // nothing → text that names the consumers which are waited for
)

// A worker calls these.
const (
	methodPing    = "feed.ping"    // needs no subscription
	methodDeliver = "feed.deliver" // label and batches → receipt
	methodRecall  = "feed.recall"  // recall
	methodEnd     = "feed.end"     // ending; answered once every delivery has arrived
)

const (
	// MaxNameBytes bounds the name of a feed and the id of a trainer.
	MaxNameBytes = 1024
	// MaxConsumers bounds the consumers of a coordinated feed.
	MaxConsumers = 1 << 16
	// MaxTrainers bounds the trainer ids that a cross-trainer feed remembers.
	MaxTrainers = 1 << 16

	// A delivery is one batch of any size, or several within both of these.
	maxDeliveryBatches = 1024
	maxDeliveryWeight  = 1 << 20
	// A reader has up to windowDeliveries unsettled. It has more than two only while
	// they weigh less than the feed's window, which is at most maxWindowWeight.
	windowDeliveries = 4
	maxWindowWeight  = 16 << 20
	// On one host there is no network to keep full, and fewer batches stay in the processor's cache.
	nearbyWindowWeight = 8 << 20
	// maxSkip is the most turns that one delivery gives up.
	maxSkip = 1024
)

// mode is how a feed shares its batches out.
type mode uint8

const (
	firstCome mode = iota
	coordinated
	crossTrainer
)

func (m mode) String() string {
	return [...]string{"first come, first served", "coordinated", "cross-trainer"}[m]
}

func (m mode) howToRead() string {
	return [...]string{"with neither a consumer nor a trainer", "with a consumer index", "with a trainer id"}[m]
}

func checkName(what, name string) error {
	if name == "" || len(name) > MaxNameBytes {
		return status.Errorf(status.InvalidArgument, "%s has %d bytes, but must have 1 to %d", what, len(name), MaxNameBytes)
	}
	return nil
}

type message interface {
	write(w *wire.Writer)
	read(r *wire.Reader)
}

func encode(m message) []byte {
	w := make(wire.Writer, 0, 32)
	m.write(&w)
	return w
}

// decode reads the rest of a record.
func decode(r *wire.Reader, into message) error {
	into.read(r)
	return r.Finish()
}

func readBounded(r *wire.Reader, what string, least, most int) int {
	n := int(r.U32())
	if n < least || n > most {
		r.Failf("%s is %d, but must be from %d to %d", what, n, least, most)
		return least
	}
	return n
}

type nothing struct{}

func (nothing) write(*wire.Writer) {}
func (nothing) read(*wire.Reader)  {}

type text string

func (m *text) write(w *wire.Writer) { w.Text(string(*m)) }
func (m *text) read(r *wire.Reader)  { *m = text(r.Text()) }

// opening asks for a subscription.
type opening struct {
	id       uint64
	name     string
	mode     mode
	consumer int
	trainer  string
}

func (m *opening) write(w *wire.Writer) {
	w.U64(m.id)
	w.Text(m.name)
	w.Count(int(m.mode))
	w.Count(m.consumer)
	w.Text(m.trainer)
}

func (m *opening) read(r *wire.Reader) {
	m.id, m.name = r.U64(), r.Text()
	m.mode = mode(readBounded(r, "a feed's mode", 0, int(crossTrainer)))
	m.consumer, m.trainer = readBounded(r, "a consumer's index", 0, MaxConsumers-1), r.Text()
	if len(m.name) > MaxNameBytes || len(m.trainer) > MaxNameBytes || (m.trainer != "") != (m.mode == crossTrainer) {
		r.Failf("a feed's name or a trainer's id is too long or out of place")
	}
}

// identity is random, and differs each time that a feed is served.
type identity uint64

func (m *identity) write(w *wire.Writer) { w.U64(uint64(*m)) }
func (m *identity) read(r *wire.Reader)  { *m = identity(r.U64()) }

// report is a reader's state. Reports may come late or twice, so its numbers only grow.
type report struct {
	// The user has taken this many batches of that delivery.
	delivery uint64
	taken    int
	// A hungry user waits for this worker, having had all that were received.
	hungry   bool
	received uint64
	// recalled is the latest recall since which the user has asked for a batch.
	recalled uint64
	// roster, once it is not 0, stands for the workers that a consumer reads.
	roster uint64
}

func (m *report) write(w *wire.Writer) {
	w.U64(m.delivery)
	w.Count(m.taken)
	w.Bool(m.hungry)
	w.U64(m.received)
	w.U64(m.recalled)
	w.U64(m.roster)
}

func (m *report) read(r *wire.Reader) {
	m.delivery, m.taken = r.U64(), readBounded(r, "the number of batches taken", 0, maxDeliveryBatches)
	m.hungry, m.received, m.recalled, m.roster = r.Bool(), r.U64(), r.U64(), r.U64()
}

// label comes before the batches of a delivery.
type label struct {
	sequence uint64
	// missed counts what the trainer has missed at this worker so far.
	missed int64
	// skip, in a delivery without batches, is the number of turns that the worker gives up.
	skip int
}

func (m *label) write(w *wire.Writer) {
	w.U64(m.sequence)
	w.I64(m.missed)
	w.Count(m.skip)
}

func (m *label) read(r *wire.Reader) {
	m.sequence, m.missed, m.skip = r.U64(), r.I64(), readBounded(r, "a skip", 0, maxSkip)
}

// receipt settles a delivery. The batches after those taken are the worker's again.
type receipt struct {
	taken int
	// appetite is how many batches the reader wants in one delivery, or 0 if it has left.
	appetite int
}

func (m *receipt) write(w *wire.Writer) {
	w.Count(m.taken)
	w.Count(m.appetite)
}

func (m *receipt) read(r *wire.Reader) {
	m.taken = readBounded(r, "the number of batches taken", 0, maxDeliveryBatches)
	m.appetite = readBounded(r, "a reader's appetite", 0, maxDeliveryBatches)
}

// recall has a reader settle its first deliveries soon, whether taken or not.
type recall struct{ deliveries uint64 }

func (m *recall) write(w *wire.Writer) { w.U64(m.deliveries) }
func (m *recall) read(r *wire.Reader)  { m.deliveries = r.U64() }

type endKind uint8

const (
	// finished is the end of the source.
	finished endKind = iota
	// withdrawn says that the worker closed the feed early. Readers carry on without it.
	withdrawn
	// failed is an error for the user, after the batches that came before it.
	failed
	// split is failed because another consumer is out of this worker's reach. That one
	// may be alive, and waiting for the others' ballots.
	split
	// broken is failed at once, since what the reader waits for may never come.
	broken
)

// ending follows the last delivery.
type ending struct {
	kind       endKind
	deliveries uint64
	missed     int64
	err        error // nil only if finished
}

func (m *ending) write(w *wire.Writer) {
	w.Count(int(m.kind))
	w.U64(m.deliveries)
	w.I64(m.missed)
	w.Status(m.err)
}

func (m *ending) read(r *wire.Reader) {
	m.kind = endKind(readBounded(r, "the kind of an ending", 0, int(broken)))
	m.deliveries, m.missed, m.err = r.U64(), r.I64(), r.Status()
	if (m.err == nil) != (m.kind == finished) {
		r.Failf("an ending of kind %d has the error %v", m.kind, m.err)
	}
}

// ballot is what one consumer has from a lost worker, counted in deliveries.
type ballot struct {
	name          string
	arbiter, lost identity
	consumer      int
	verdict
}

func (m *ballot) write(w *wire.Writer) {
	w.Text(m.name)
	m.arbiter.write(w)
	m.lost.write(w)
	w.Count(m.consumer)
	m.verdict.write(w)
}

func (m *ballot) read(r *wire.Reader) {
	m.name = r.Text()
	m.arbiter.read(r)
	m.lost.read(r)
	m.consumer = readBounded(r, "a consumer's index", 0, MaxConsumers-1)
	m.verdict.read(r)
}

// verdict is the least that any consumer received, and the most that any has begun.
type verdict struct{ received, begun uint64 }

func (m *verdict) write(w *wire.Writer) {
	w.U64(m.received)
	w.U64(m.begun)
}

func (m *verdict) read(r *wire.Reader) { m.received, m.begun = r.U64(), r.U64() }
