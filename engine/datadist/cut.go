package datadist

import "math"

// HCCL's limits on one message, which the protocol has on every fabric.
const (
	maxMessageBytes = math.MaxInt32
	maxPieces       = 64
)

// span is a range of bytes in a tensor.
type span struct{ offset, size uint64 }

// within reports whether the span ends at or before limit.
func (s span) within(limit uint64) bool { return s.offset <= limit && s.size <= limit-s.offset }

func (s span) of(data []byte) []byte { return data[s.offset : s.offset+s.size] }

// message is one span of the sender's tensor, which the receiver scatters into
// pieces. Every tensor of a transfer is cut into the same messages.
type message struct {
	// firstBlock is where the span starts, or None if it follows the one before.
	firstBlock uint64
	size       uint64
	pieces     []span
}

// cutContiguous cuts length bytes.
func cutContiguous(length uint64) (messages []message) {
	for offset := uint64(0); offset < length; offset += maxMessageBytes {
		size := min(length-offset, maxMessageBytes)
		messages = append(messages, message{None, size, []span{{offset, size}}})
	}
	return messages
}

// cutPaged cuts blocks of 1 to maxMessageBytes bytes. The caller has made sure that
// the end of every destination block can be counted in 64 bits.
func cutPaged(blocks blockPairs, length uint64) (messages []message) {
	var (
		pieces = make([]span, 0, len(blocks.source))
		run    uint64 // source blocks in a row; a message that ends for want of pieces does not end it
	)
	for i, source := range blocks.source {
		if i > 0 && (source == 0 || source-1 != blocks.source[i-1] || run == maxMessageBytes/length) {
			run = 0
		}
		extendsPiece := run > 0 && blocks.destination[i] == blocks.destination[i-1]+1
		if run == 0 || (!extendsPiece && len(messages[len(messages)-1].pieces) == maxPieces) {
			messages = append(messages, message{firstBlock: source, pieces: pieces[len(pieces):]})
		}
		m := &messages[len(messages)-1]
		if !extendsPiece {
			pieces = append(pieces, span{offset: blocks.destination[i] * length})
			m.pieces = m.pieces[:len(m.pieces)+1]
		}
		pieces[len(pieces)-1].size += length
		m.size += length
		run++
	}
	return messages
}

// cut checks the lists of a transfer of length bytes for each row or block, and cuts it.
func cut(blocks blockPairs, length, stride uint64) ([]message, error) {
	switch {
	case length == 0:
		return nil, invalid("there are no bytes to move")
	case !blocks.paged():
		return cutContiguous(length), nil
	case len(blocks.source) != len(blocks.destination):
		return nil, invalid("there are %d source blocks, but %d destination blocks", len(blocks.source), len(blocks.destination))
	case stride > maxMessageBytes:
		return nil, invalid("a block has %d bytes, but the limit is %d", stride, maxMessageBytes)
	}
	for _, block := range blocks.destination {
		if block >= math.MaxUint64/length {
			return nil, invalid("destination block %d of %d bytes lies past the end of any memory", block, length)
		}
	}
	return cutPaged(blocks, length), nil
}
