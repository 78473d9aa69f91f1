package rpc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestEachSideLearnsTheOthersFeatures(t *testing.T) {
	const ofALaterRelease rpc.Feature = 63
	client, server := inprocHub(t, 1, 0), inprocHub(t, 2, 0)
	client.TakeColumns()
	client.Offer(ofALaterRelease)
	require.NoError(t, server.Listen("127.0.0.1:0"))
	toServer := rpctest.Connect(t, client, server)
	testkit.Eventually(t, func() bool { return acceptedSession(server) != nil })
	toClient := acceptedSession(server)

	assert.True(t, toClient.TakesColumns())
	assert.NoError(t, toClient.Require(ofALaterRelease, "a new request"))
	assert.Equal(t, "columns,bit 63", toClient.Stats().Features)

	assert.False(t, toServer.TakesColumns())
	assert.Empty(t, toServer.Stats().Features)
	err := toServer.Require(ofALaterRelease, "a new request")
	assert.Equal(t, status.Unimplemented, status.CodeOf(err))
	assert.ErrorContains(t, err, `peer "`+server.Address()+`" cannot serve a new request: it runs an older release`)
}

func TestOnlyAnUnknownMethodIsBlamedOnAnOlderRelease(t *testing.T) {
	client, server := pair(t, "inproc")
	server.Handle("stub", rpc.Handler{Serve: func(r *rpc.Incoming) { r.Fail(status.Errorf(status.Unimplemented, "not here")) }})
	session := rpctest.Connect(t, client, server)

	_, err := session.Call(t.Context(), rpc.Request{Method: "missing"})
	assert.ErrorContains(t, err, `peer "`+server.Address()+`" cannot serve "missing": it runs an older release`)
	_, err = session.Call(t.Context(), rpc.Request{Method: "stub"})
	assert.EqualError(t, err, "not here")
}
