package link

import (
	"encoding/binary"
	"math"
	"net/netip"
	"time"

	"podlink/engine/status"
)

// Sizes in LLM-DataDist's packed requests, which are little-endian.
const (
	// MaxEntries is the most peers that one request names.
	MaxEntries = 16

	headerBytes       = 20
	entryBytes        = 20
	pairBytes         = 12
	checkRequestBytes = 16
)

type operator uint32

const (
	opUnlink operator = iota
	opLink
	opServerUnlink
)

var operatorNames = [...]string{opUnlink: "unlink from", opLink: "link to", opServerUnlink: "drop the link from"}

type requestHeader struct {
	operator      operator
	count         uint32
	timeoutMicros uint64
	force         bool
}

// entry is one peer of a request, with the addresses of one device.
type entry struct {
	localID, remoteID uint64
	local, remote     netip.AddrPort
}

var le = binary.LittleEndian

func parseHeader(request []byte) (header requestHeader, ok bool) {
	if len(request) < headerBytes {
		return header, false
	}
	return requestHeader{
		operator:      operator(le.Uint32(request)),
		count:         le.Uint32(request[4:]),
		timeoutMicros: le.Uint64(request[8:]),
		force:         le.Uint32(request[16:]) != 0,
	}, true
}

// parseEntry reads entry i, where i is below MaxEntries. The first entry's number
// of address pairs sets the stride for all.
func parseEntry(request []byte, i int, deviceIndex int64) (e entry, err error) {
	if len(request) < headerBytes+entryBytes {
		return e, invalid("the request has %d bytes, and so no whole entry", len(request))
	}
	pairs := pairCount(request[headerBytes:])
	stride := entryBytes + pairBytes*pairs
	start := headerBytes + int64(i)*stride
	fields := request[min(start, int64(len(request))):]
	switch {
	case len(fields) >= entryBytes && pairCount(fields) != pairs:
		return e, invalid("it has %d address pairs, but the first entry has %d", pairCount(fields), pairs)
	case int64(len(fields)) < stride:
		return e, invalid("with %d address pairs in each entry it ends at byte %d, but the request has %d", pairs, start+stride, len(request))
	case deviceIndex < 0 || deviceIndex >= pairs:
		return e, invalid("the device index is %d, but the entry has %d address pairs", deviceIndex, pairs)
	}
	pair := fields[entryBytes+pairBytes*deviceIndex:]
	return entry{le.Uint64(fields), le.Uint64(fields[8:]), parseAddress(pair), parseAddress(pair[pairBytes/2:])}, nil
}

func pairCount(fields []byte) int64 { return int64(le.Uint32(fields[16:])) }

func invalid(format string, args ...any) error {
	return status.Errorf(status.InvalidArgument, format, args...)
}

func parseAddress(field []byte) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(field)), le.Uint16(field[4:]))
}

// Timeout converts the time-out of a packed request, in which 0 means the fallback.
func Timeout(micros uint64, fallback time.Duration) time.Duration {
	if micros == 0 {
		return fallback
	}
	return time.Duration(min(micros, math.MaxInt64/2/uint64(time.Microsecond))) * time.Microsecond
}
