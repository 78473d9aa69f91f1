package datadist

import (
	"podlink/engine/link"
	"podlink/engine/wire"
)

// The sizes of the messages on a link, without their lists. A request from a peer
// has at most link.MaxRequestBytes.
const (
	pullMessageBytes = 64
	pullItemBytes    = 16
	pullAnswerBytes  = 24
	pushMessageBytes = 72
	pushItemBytes    = 24
	pushAnswerBytes  = 4
)

// pullSource is what a decoder asks a prompt node for.
type pullSource struct {
	id    int64
	row   uint64
	names names
	paged bool
	// withOffset, unless 0, keeps the key. The offset counts in any case.
	withOffset uint32
	offset     uint64
	// tensors is empty for all of them.
	tensors []uint64
}

// pullMessage opens a pull. Its messages have no pieces once it has been sent.
type pullMessage struct {
	pullSource
	messages []message
}

func (p pullMessage) encode() []byte {
	w := make(wire.Writer, 0, pullMessageBytes+pullItemBytes*(len(p.messages)+len(p.tensors)))
	w.I64(p.id)
	w.U64(p.row)
	w.U64(p.names.request)
	w.U64(p.names.prefix)
	w.U64(p.names.model)
	if p.paged {
		w.U32(1)
	} else {
		w.U32(0)
	}
	w.Count(len(p.messages))
	w.Count(len(p.tensors))
	w.U64(p.offset)
	w.U32(p.withOffset)
	for _, m := range p.messages {
		w.U64(m.firstBlock)
		w.U64(m.size)
	}
	for _, index := range p.tensors {
		w.U64(index)
		w.U64(0)
	}
	return w
}

// parsePullMessage fails only for a request that gets no answer.
func parsePullMessage(data []byte) (p pullMessage, err error) {
	r := wire.NewReader(data)
	p.id, p.row, p.names, p.paged = r.I64(), r.U64(), readNames(r), r.U32() != 0
	messages, tensors := uint64(r.U32()), uint64(r.U32())
	p.offset, p.withOffset = r.U64(), r.U32()
	if messages == 0 || messages+tensors > uint64(r.Len()/pullItemBytes) {
		return p, invalid("a pull request of %d bytes announces %d messages and %d tensors", len(data), messages, tensors)
	}
	p.messages, p.tensors = make([]message, messages), make([]uint64, tensors)
	for i := range p.messages {
		p.messages[i] = message{firstBlock: r.U64(), size: r.U64()}
	}
	for i := range p.tensors {
		p.tensors[i] = r.U64()
		r.U64() // unused
	}
	return p, nil
}

type pullAnswer struct {
	request, model uint64
	code           link.Code
	// total counts the data messages that follow.
	total uint32
}

func (a pullAnswer) encode() []byte {
	w := make(wire.Writer, 0, pullAnswerBytes)
	w.U64(a.request)
	w.U64(a.model)
	w.U32(uint32(a.code))
	w.U32(a.total)
	return w
}

func readPullAnswer(r *wire.Reader) pullAnswer {
	return pullAnswer{r.U64(), r.U64(), link.Code(r.U32()), r.U32()}
}

// pushTarget is where a prompt node wants a layer to land.
type pushTarget struct {
	// addresses are those of the key and value tensors, and count if id is negative.
	addresses  [2]uint64
	id         int64
	row, layer uint64
	// perLayer is the number of tensors in a layer.
	perLayer uint64
}

func (t *pushTarget) readLayer(r *wire.Reader) {
	t.id, t.row, t.layer, t.perLayer = r.I64(), r.U64(), r.U64(), r.U64()
}

func (t *pushTarget) byAddress() bool { return t.id < 0 }

// pushMessage opens a push.
type pushMessage struct {
	pushTarget
	// extent claims to be where the last piece ends. LLM-DataDist gets it wrong.
	extent   uint64
	messages []message
}

func (p pushMessage) encode() []byte {
	pieces := 0
	for _, m := range p.messages {
		pieces += len(m.pieces)
	}
	w := make(wire.Writer, 0, pushMessageBytes+pushItemBytes*pieces)
	for _, field := range [...]uint64{
		p.addresses[0], p.addresses[1], p.extent, uint64(len(p.messages)), uint64(pieces),
		uint64(p.id), p.row, p.layer, p.perLayer,
	} {
		w.U64(field)
	}
	for _, m := range p.messages {
		for _, piece := range m.pieces {
			w.U64(uint64(len(m.pieces)))
			w.U64(piece.offset)
			w.U64(piece.size)
		}
	}
	return w
}

// errNotAPush is for a message that gets no answer, since it may be left-over pull data.
var errNotAPush = invalid("the message's length does not match its number of pieces")

func parsePushMessage(data []byte) (p pushMessage, err error) {
	r := wire.NewReader(data)
	p.addresses, p.extent = [2]uint64{r.U64(), r.U64()}, r.U64()
	messages, pieceCount := r.U64(), r.U64()
	p.readLayer(r)
	if r.Err() != nil || r.Len()%pushItemBytes != 0 || uint64(r.Len()/pushItemBytes) != pieceCount {
		return p, errNotAPush
	}
	for pieces := make([]span, pieceCount); len(pieces) > 0; {
		m, err := readPushedMessage(r, pieces)
		if err != nil {
			return p, err
		}
		p.messages, pieces = append(p.messages, m), pieces[len(m.pieces):]
	}
	if messages == 0 || messages != uint64(len(p.messages)) {
		return p, invalid("the request announces %d messages, but its pieces make %d", messages, len(p.messages))
	}
	return p, nil
}

// readPushedMessage reads the pieces of one message into the start of room, which
// has a place for each piece that is left.
func readPushedMessage(r *wire.Reader, room []span) (m message, err error) {
	count := r.U64()
	if count == 0 || count > uint64(min(maxPieces, len(room))) {
		return m, invalid("a message has %d pieces, but may have 1 to %d, and %d are left", count, maxPieces, len(room))
	}
	m.pieces = room[:count]
	for i := range m.pieces {
		if i > 0 && r.U64() != count {
			return m, invalid("the pieces of a message disagree on their number")
		}
		m.pieces[i] = span{r.U64(), r.U64()}
		if m.pieces[i].size > maxMessageBytes-m.size {
			return m, invalid("a message has more than %d bytes", maxMessageBytes)
		}
		m.size += m.pieces[i].size
	}
	return m, nil
}

func encodePushAnswer(code link.Code) []byte {
	var w wire.Writer
	w.U32(uint32(code))
	return w
}
