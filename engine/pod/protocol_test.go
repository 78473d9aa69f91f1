package pod

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/internal/call"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func bodyOf[T any](l call.Layout[T], value T) []byte { return testkit.Must(l.Encode(value)).Body }

// checkRoundTrip checks that what a layout accepts survives being written and read
// again. It returns the zero value for a body that is refused.
func checkRoundTrip[T any](t *testing.T, l call.Layout[T], body []byte) T {
	value, err := l.Decode(rpc.Message{Body: body})
	if err == nil {
		require.Equal(t, value, testkit.Must(l.Decode(rpc.Message{Body: bodyOf(l, value)})))
	}
	return value
}

func FuzzRecords(f *testing.F) {
	failure := &status.Error{Code: status.Unknown, Message: "bad op", Type: "ValueError"}
	f.Add(bodyOf(codeQuery, Query{ProtoKey: "k:0", Target: Sharding}))
	f.Add(bodyOf(codeQuery, Query{ByUID: true, UID: 7, Core: 1, Target: Main}))
	f.Add(bodyOf(codeDescription, description{present: true, codeBytes: MaxProgramBytes, metadataBytes: 3, lease: 9}))
	f.Add(bodyOf(codeDescription, description{codeBytes: 1 << 63, metadataBytes: 1 << 63}))
	f.Add(bodyOf(codeBeginReply, beginReply{lease: 1, uid: 2}))
	f.Add(bodyOf(codeLeaseRecord, leaseRecord{lease: 1, number: 2, err: failure}))
	f.Add(testkit.Must(HostConfig{"127.0.0.1:1", []int32{8, 8}}.encode()))
	f.Add([]byte("a|b|c:12"))
	f.Fuzz(func(t *testing.T, body []byte) {
		checkRoundTrip(t, codeQuery, body)
		d := checkRoundTrip(t, codeDescription, body)
		require.LessOrEqual(t, max(d.codeBytes, d.metadataBytes), uint64(MaxProgramBytes))
		checkRoundTrip(t, codeBeginReply, body)
		checkRoundTrip(t, codeWriteRequest, body)
		if config, err := ParseHostConfig(body); err == nil {
			require.Equal(t, config, testkit.Must(ParseHostConfig(testkit.Must(config.encode()))))
		}
		if name, core, ok := splitProtoKey(string(body)); ok {
			require.Equal(t, string(body), protoKey(name, core))
		}
	})
}
