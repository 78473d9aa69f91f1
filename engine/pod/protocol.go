package pod

import (
	"fmt"

	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// The calls that a server answers. A lease is something that the server keeps for
// the caller until it is released or their session ends: a pinned entry, a program
// that is being read, the right to compile a key, or room for an upload.
var (
	// A program that is small, or can be lent, comes with the reply.
	getMethod = call.Method[Query, description]{
		Name: "pod.get", Request: codeQuery, Reply: codeDescription, ReleaseReply: description.release,
		LateIfSmall: true, // a reply that carries its program has no lease to release
	}
	readMethod    = call.Method[leaseRecord, fabric.Scatter]{Name: "pod.read", Request: codeLeaseRecord, Reply: codePiece, Repeatable: true}
	releaseMethod = call.Method[leaseRecord, call.None]{Name: "pod.release", Request: codeLeaseRecord, Repeatable: true}
)

// The calls of a pod's members, which a server that is only for look-ups refuses.
var (
	// The reply is the encoded host configuration.
	joinMethod = call.Method[call.None, []byte]{Name: "pod.join", Reply: call.Rest[[]byte], Repeatable: true}
	// The request is a key.
	beginMethod = call.Method[string, beginReply]{Name: "pod.begin", Request: call.Rest[string], Reply: codeBeginReply}
	// This ends a compile lease with the compiler's error.
	failMethod = call.Method[leaseRecord, call.None]{Name: "pod.fail", Request: codeLeaseRecord}
	// This trades a compile lease for the lease of an upload.
	reserveMethod = call.Method[leaseRecord, leaseRecord]{Name: "pod.reserve", Request: codeLeaseRecord, Reply: codeLeaseRecord}
	writeMethod   = call.Method[writeRequest, call.None]{Name: "pod.write", Request: codeWriteRequest, Repeatable: true}
	// This publishes an upload, and ends its lease.
	commitMethod = call.Method[leaseRecord, call.None]{Name: "pod.commit", Request: codeLeaseRecord}
)

// Query names a program: by ProtoKey or, if ByUID is set, by UID and Core.
type Query struct {
	ProtoKey string
	ByUID    bool
	UID      int64
	Core     int32
	Target   Target
}

// MaxProtoKeyBytes has room for the three parts of a key and what joins them.
const MaxProtoKeyBytes = 4 * MaxKeyBytes

func (q Query) String() string {
	if q.ByUID {
		return fmt.Sprintf("program %d of entry %d", q.Core, q.UID)
	}
	return fmt.Sprintf("program %.200q", q.ProtoKey)
}

func (q Query) check() error {
	switch {
	case !q.ByUID && q.ProtoKey == "":
		return status.Errorf(status.Internal, "the request has neither a proto key nor a uid")
	case len(q.ProtoKey) > MaxProtoKeyBytes:
		return status.Errorf(status.InvalidArgument, "the proto key has %d bytes, but the limit is %d", len(q.ProtoKey), MaxProtoKeyBytes)
	}
	return q.Target.check()
}

func codeQuery(c *call.Coder, q *Query) {
	call.Text(c, &q.ProtoKey)
	call.Bool(c, &q.ByUID)
	call.U64(c, &q.UID)
	call.U32(c, &q.Core)
	call.U32(c, &q.Target)
}

// description tells a client about a Program.
type description struct {
	present, mayModifyVariables bool
	codeBytes, metadataBytes    uint64
	// lease is 0 if the program is small.
	lease uint64
	// buffers has the program. A large one arrives only if the link can lend it.
	buffers []memory.Buffer
}

func (d description) fits() bool { return max(d.codeBytes, d.metadataBytes) <= MaxProgramBytes }

func (d description) release() { memory.ReleaseAll(d.buffers) }

func codeDescription(c *call.Coder, d *description) {
	call.Bool(c, &d.present)
	call.Bool(c, &d.mayModifyVariables)
	call.U64(c, &d.codeBytes)
	call.U64(c, &d.metadataBytes)
	call.U64(c, &d.lease)
	call.Buffers(c, &d.buffers)
	c.Message().LendOnly = d.lease != 0
	if !d.fits() {
		c.Failf("a program has %d bytes and %d of metadata", d.codeBytes, d.metadataBytes)
	}
}

// beginReply says who compiles a key. A compiler's error travels inside it, where
// its code cannot be taken for a fault of the link.
type beginReply struct {
	err error
	// lease is a compile lease if mustCompile is set. Otherwise it pins the entry uid.
	lease       uint64
	mustCompile bool
	uid         int64
}

func codeBeginReply(c *call.Coder, r *beginReply) {
	call.Status(c, &r.err)
	call.U64(c, &r.lease)
	call.Bool(c, &r.mustCompile)
	call.U64(c, &r.uid)
}

// leaseRecord is the body of every call about a lease. number is the index of a
// piece or the size of an upload, and err is for failMethod.
type leaseRecord struct {
	lease, number uint64
	err           error
}

func codeLeaseRecord(c *call.Coder, l *leaseRecord) {
	call.U64(c, &l.lease)
	call.U64(c, &l.number)
	call.Status(c, &l.err)
}

// codePiece sends a piece as the message's scatter. The receiver has said beforehand
// where the bytes go, so it has nothing to decode.
func codePiece(c *call.Coder, piece *fabric.Scatter) { c.Message().Scatter = *piece }

type writeRequest struct {
	leaseRecord
	piece fabric.Scatter
}

func codeWriteRequest(c *call.Coder, w *writeRequest) {
	codeLeaseRecord(c, &w.leaseRecord)
	codePiece(c, &w.piece)
}
