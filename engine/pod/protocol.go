package pod

import (
	"fmt"

	"podlink/engine/status"
	"podlink/engine/wire"
)

// The calls that a server answers. A lease is something that the server keeps
// for the caller until it is released or their session ends: a pinned entry, a
// program that is being read, the duty to compile, or room for an upload.
const (
	methodGet     = "pod.get"     // Query → description, and the program if it is small or can be lent
	methodRead    = "pod.read"    // piece → its bytes
	methodRelease = "pod.release" // lease

	// A server that is only for look-ups refuses the rest.
	methodJoin    = "pod.join"    // → the host configuration
	methodBegin   = "pod.begin"   // key → verdict
	methodFail    = "pod.fail"    // the duty's lease, status
	methodReserve = "pod.reserve" // the duty's lease, size → an upload's lease, which replaces it
	methodWrite   = "pod.write"   // piece and its bytes
	methodCommit  = "pod.commit"  // the upload's lease, which ends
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

func (q Query) encode() (w wire.Writer) {
	w.Text(q.ProtoKey)
	w.Bool(q.ByUID)
	w.I64(q.UID)
	w.U32(uint32(q.Core))
	w.U32(uint32(q.Target))
	return w
}

func parseQuery(body []byte) (Query, error) {
	r := wire.NewReader(body)
	q := Query{ProtoKey: r.Text(), ByUID: r.Bool(), UID: r.I64(), Core: int32(r.U32()), Target: Target(r.U32())}
	if err := r.Finish(); err != nil {
		return q, err
	}
	return q, q.check()
}

// description is a Program without its bytes.
type description struct {
	present, mayModifyVariables bool
	codeBytes, metadataBytes    uint64
	// lease is 0 if the program is small, and so came with the reply.
	lease uint64
}

func (d description) encode() (w wire.Writer) {
	w.Bool(d.present)
	w.Bool(d.mayModifyVariables)
	w.U64(d.codeBytes)
	w.U64(d.metadataBytes)
	w.U64(d.lease)
	return w
}

func (d description) fits() bool { return max(d.codeBytes, d.metadataBytes) <= MaxProgramBytes }

func parseDescription(body []byte) (description, error) {
	r := wire.NewReader(body)
	d := description{present: r.Bool(), mayModifyVariables: r.Bool(), codeBytes: r.U64(), metadataBytes: r.U64(), lease: r.U64()}
	if !d.fits() {
		r.Failf("a program has %d bytes and %d of metadata", d.codeBytes, d.metadataBytes)
	}
	return d, r.Finish()
}

// verdict answers methodBegin. A compiler's error travels inside it, where its
// code cannot be taken for a fault of the link.
type verdict struct {
	err error
	// lease is the duty to compile, or else pins the entry uid.
	lease       uint64
	mustCompile bool
	uid         int64
}

func (v verdict) encode() (w wire.Writer) {
	w.Status(v.err)
	w.U64(v.lease)
	w.Bool(v.mustCompile)
	w.I64(v.uid)
	return w
}

func parseVerdict(body []byte) (verdict, error) {
	r := wire.NewReader(body)
	return verdict{err: r.Status(), lease: r.U64(), mustCompile: r.Bool(), uid: r.I64()}, r.Finish()
}

// leaseRecord is the body of every call about a lease. number is the index of a
// piece or the size of an upload, and err is for methodFail.
type leaseRecord struct {
	lease, number uint64
	err           error
}

func (l leaseRecord) encode() (w wire.Writer) {
	w.U64(l.lease)
	w.U64(l.number)
	w.Status(l.err)
	return w
}

func parseLeaseRecord(body []byte) (leaseRecord, error) {
	r := wire.NewReader(body)
	return leaseRecord{lease: r.U64(), number: r.U64(), err: r.Status()}, r.Finish()
}
