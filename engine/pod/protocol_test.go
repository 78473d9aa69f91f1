package pod

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/status"
)

// reparses checks that what a parser accepts survives being written and read again.
func reparses[T any](t *testing.T, body []byte, parse func([]byte) (T, error), encode func(T) []byte) {
	if value, err := parse(body); err == nil {
		require.Equal(t, value, must(parse(encode(value))))
	}
}

func FuzzRecords(f *testing.F) {
	failure := &status.Error{Code: status.Unknown, Message: "bad op", Type: "ValueError"}
	f.Add([]byte(Query{ProtoKey: "k:0", Target: Sharding}.encode()))
	f.Add([]byte(Query{ByUID: true, UID: 7, Core: 1, Target: Main}.encode()))
	f.Add([]byte(description{present: true, codeBytes: MaxProgramBytes, metadataBytes: 3, lease: 9}.encode()))
	f.Add([]byte(description{codeBytes: 1 << 63, metadataBytes: 1 << 63}.encode()))
	f.Add([]byte(verdict{lease: 1, uid: 2}.encode()))
	f.Add([]byte(leaseRecord{lease: 1, number: 2, err: failure}.encode()))
	f.Add(must(HostConfig{"127.0.0.1:1", []int32{8, 8}}.encode()))
	f.Add([]byte("a|b|c:12"))
	f.Fuzz(func(t *testing.T, body []byte) {
		reparses(t, body, parseQuery, func(q Query) []byte { return q.encode() })
		reparses(t, body, parseDescription, func(d description) []byte {
			require.LessOrEqual(t, max(d.codeBytes, d.metadataBytes), uint64(MaxProgramBytes))
			return d.encode()
		})
		reparses(t, body, parseVerdict, func(v verdict) []byte { return v.encode() })
		reparses(t, body, parseLeaseRecord, func(l leaseRecord) []byte { return l.encode() })
		reparses(t, body, ParseHostConfig, func(c HostConfig) []byte { return must(c.encode()) })
		if name, core, ok := splitProtoKey(string(body)); ok {
			require.Equal(t, string(body), protoKey(name, core))
		}
	})
}
