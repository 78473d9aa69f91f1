package master_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/master"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestCallsThatWereNeverSentGoToARestartedMaster(t *testing.T) {
	f, reborn := newFixture(t, "tcp", options{}), newFixture(t, "tcp", options{})
	client, err := f.caller.Connect(f.ctx, "grpc://"+f.serverHub.Address())
	require.NoError(t, err)
	defer client.Close()
	session := f.peer().Current()
	address := rpctest.Crash(t, f.serverHub, session)
	outcomes := make(chan error, 2)
	go func() { outcomes <- testkit.ErrOf(client.CreateSession(f.ctx, 0, master.CreateSessionRequest{})) }()
	go func() { outcomes <- client.Reset(f.ctx, 0, master.ResetRequest{Containers: names("other")}) }()
	testkit.Eventually(t, func() bool { return session.Stats().CallsInFlight == 2 }, "the calls wait")

	require.NoError(t, reborn.serverHub.StopListening())
	require.NoError(t, reborn.serverHub.Listen(address))
	require.NoError(t, testkit.Receive(t, outcomes))
	require.NoError(t, testkit.Receive(t, outcomes))
}

func TestACallWaitsForALostMasterAsLongAsItIsToldTo(t *testing.T) {
	const peerTimeout = 200 * time.Millisecond
	server := rpctest.NewHub(t, "inproc", rpctest.Options{})
	caller := rpctest.NewHub(t, "inproc", rpctest.Options{PeerTimeout: peerTimeout})
	session := rpctest.Connect(t, caller, server)
	server.Close()
	testkit.Eventually(t, func() bool { return session.Peer().Current() == nil }, "the caller notices")

	start := time.Now()
	_, err := master.Call(t.Context(), session.Peer(), "f", nil)
	testkit.RequireCode(t, status.Unavailable, err, "did not come back within 200ms")
	require.GreaterOrEqual(t, time.Since(start), peerTimeout)

	_, err = master.Call(testkit.Within(t, 2*peerTimeout), session.Peer(), "f", nil)
	testkit.RequireCode(t, status.DeadlineExceeded, err) // a deadline replaces the peer time-out
}
