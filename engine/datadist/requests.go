package datadist

import (
	"math"
	"net/netip"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/kvcache"
	"podlink/engine/link"
	"podlink/engine/wire"
)

const (
	// MaxRank is the most axes that a cache's tensors have.
	MaxRank = 32
	// MaxTensors is the most tensors in one cache.
	MaxTensors = kvcache.MaxTensors

	defaultTimeout = timers.DataDistTransfer
)

// The sizes of packed requests, without their lists. They are little-endian.
const (
	allocateBytes    = 298
	deallocateBytes  = 8
	getBytes         = 16
	removeIndexBytes = 24
	copyBytes        = 44
	switchRoleBytes  = 12
	pullBytes        = 116
	pushBytes        = 104
)

// checkLength compares a request with a fixed part and the 8-byte items that it announces.
func checkLength(request []byte, fixed int, items uint64) error {
	lists := len(request) - fixed
	if lists < 0 || lists%8 != 0 || uint64(lists/8) != items {
		return invalid("the request has %d bytes, but needs %d and 8 for each of %d list items", len(request), fixed, items)
	}
	return nil
}

// readList needs n to have been checked against the record's length.
func readList(r *wire.Reader, n uint64) []uint64 {
	list := make([]uint64, n)
	for i := range list {
		list[i] = r.U64()
	}
	return list
}

type allocateRequest struct {
	id       int64
	kind     keyKind
	tensors  uint32
	dataType DataType
	rank     uint32
	dims     [MaxRank]int64
	model    uint64
	ids      []uint64
}

func parseAllocate(request []byte) (a allocateRequest, err error) {
	r := wire.NewReader(request)
	a.id = r.I64()
	switch isPrefix, isBlocks := r.Bool(), r.Bool(); {
	case isBlocks:
		a.kind = blocksKey
	case isPrefix:
		a.kind = prefixKey
	}
	a.tensors, a.dataType = r.U32(), DataType(r.U32())
	r.U32() // the sequence axis has no effect
	a.rank = r.U32()
	for i := range a.dims {
		a.dims[i] = r.I64()
	}
	a.model = r.U64()
	ids := r.U64()
	if err := checkLength(request, allocateBytes, ids); err != nil {
		return a, err
	}
	a.ids = readList(r, ids)
	return a, nil
}

func parseDeallocate(request []byte) (id int64, err error) {
	return wire.NewReader(request).I64(), checkLength(request, deallocateBytes, 0)
}

func parseGet(request []byte) (id, index int64, err error) {
	r := wire.NewReader(request)
	return r.I64(), r.I64(), checkLength(request, getBytes, 0)
}

// names is how a request refers to a key.
type names struct{ request, prefix, model uint64 }

func readNames(r *wire.Reader) names { return names{r.U64(), r.U64(), r.U64()} }

func parseRemoveIndex(request []byte) (names, error) {
	return readNames(wire.NewReader(request)), checkLength(request, removeIndexBytes, 0)
}

type copyRequest struct {
	sourceID, destinationID   int64
	sourceRow, destinationRow uint64
	offset                    uint64
	size                      int64
	// rows alternates between a row to read and a row to write.
	rows []uint64
}

func parseCopy(request []byte) (c copyRequest, err error) {
	r := wire.NewReader(request)
	c.sourceID, c.destinationID = r.I64(), r.I64()
	c.sourceRow, c.destinationRow = uint64(r.U32()), uint64(r.U32())
	c.offset, c.size = r.U64(), r.I64()
	rows := 2 * uint64(r.U32())
	if err := checkLength(request, copyBytes, rows); err != nil {
		return c, err
	}
	c.rows = readList(r, rows)
	return c, nil
}

func parseSwitchRole(request []byte) (role Role, address netip.AddrPort, err error) {
	if err := checkLength(request, switchRoleBytes, 0); err != nil {
		return role, address, err
	}
	r := wire.NewReader(request)
	role = Role(r.U32())
	ip, port := netip.AddrFrom4([4]byte(r.Raw(4))), r.U32()
	switch {
	case role < Prompt || role > Mix:
		err = invalid("role %d is none of 0 (prompt), 1 (decoder) and 2 (mix)", role)
	case role == Prompt && port > math.MaxUint16:
		err = invalid("port %d is above %d", port, math.MaxUint16)
	}
	return role, netip.AddrPortFrom(ip, uint16(port)), err
}

// blockPairs is empty unless a transfer is paged.
type blockPairs struct{ destination, source []uint64 }

func (b blockPairs) paged() bool { return len(b.destination) > 0 }

type pullRequest struct {
	source             pullSource
	peer               uint64
	destinationID      int64
	destinationRow     uint64
	timeout            time.Duration
	length             uint64
	destinationOffset  uint64
	blocks             blockPairs
	destinationTensors []uint64
}

func parsePull(request []byte) (p pullRequest, err error) {
	r := wire.NewReader(request)
	p.source.names, p.peer = readNames(r), r.U64()
	p.source.id, p.source.row = r.I64(), r.U64()
	p.destinationID, p.destinationRow = r.I64(), r.U64()
	p.timeout, p.length = link.Timeout(r.U64(), defaultTimeout), r.U64()
	a, b, c, d := uint64(r.U32()), uint64(r.U32()), uint64(r.U32()), uint64(r.U32())
	p.source.withOffset, p.source.offset, p.destinationOffset = r.U32(), r.U64(), r.U64()
	if err := checkLength(request, pullBytes, a+b+c+d); err != nil {
		return p, err
	}
	p.blocks = blockPairs{readList(r, a), readList(r, b)}
	p.destinationTensors, p.source.tensors = readList(r, c), readList(r, d)
	p.source.paged = p.blocks.paged()
	return p, nil
}

type pushRequest struct {
	sourceID               int64
	sourceRow, sourceLayer uint64
	peer                   uint64
	timeout                time.Duration
	length                 uint64
	target                 pushTarget
	blocks                 blockPairs
}

func parsePush(request []byte) (p pushRequest, err error) {
	r := wire.NewReader(request)
	p.sourceID, p.sourceRow, p.sourceLayer = r.I64(), r.U64(), r.U64()
	p.peer, p.timeout = r.U64(), link.Timeout(r.U64(), defaultTimeout)
	p.target.addresses, p.length = [2]uint64{r.U64(), r.U64()}, r.U64()
	a, b := uint64(r.U32()), uint64(r.U32())
	p.target.readLayer(r)
	if err := checkLength(request, pushBytes, a+b); err != nil {
		return p, err
	}
	p.blocks = blockPairs{readList(r, a), readList(r, b)}
	return p, nil
}
