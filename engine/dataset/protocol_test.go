package dataset

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/inproc"
	"podlink/engine/internal/call"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestAnOrderThatDoesNotFitNeverReachesTheHost(t *testing.T) {
	w := serve(t, source{length: 10})
	session := rpctest.Connect(t, newNode(t, inproc.Name).hub, w.hub)
	own := target{served: w.id}
	for name, m := range map[string]order{
		"past the end":        {target: own, index: 8, stride: 1, count: 3},
		"a stride that wraps": {target: own, index: 1, stride: MaxNumber, count: 1024},
		"a negative index":    {target: own, index: -1, stride: 1, count: 1},
		"a stream of indexes": {target: target{w.id, 1}, count: 1},
	} {
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(methodOrder.Call(patient(t), session, m)))
		require.Empty(t, w.madeIn(0), name)
	}
}

func decodesOrIsMalformed[T any](t *testing.T, layout call.Layout[T], record []byte) {
	if _, err := layout.Decode(rpc.Message{Body: record}); err != nil {
		require.Equal(t, status.InvalidArgument, status.CodeOf(err))
	}
}

func FuzzMessages(f *testing.F) {
	f.Add(testkit.Must(methodDescribe.Reply.Encode(offer{served: 1, spec: Spec{Count: 3, Version: "v"}, threads: 1})).Body)
	f.Add(testkit.Must(methodDescribe.Reply.Encode(offer{ports: []uint16{1, 2}})).Body)
	f.Add(testkit.Must(methodOrder.Request.Encode(order{count: 1})).Body)
	f.Add(testkit.Must(methodOrder.Reply.Encode(made{failure: errWithdrawn})).Body)
	f.Fuzz(func(t *testing.T, record []byte) {
		decodesOrIsMalformed(t, codeOffer, record)
		decodesOrIsMalformed(t, codeOrder, record)
		decodesOrIsMalformed(t, codeMade, record)
	})
}
