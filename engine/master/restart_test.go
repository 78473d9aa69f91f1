package master_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/master"
	"podlink/engine/rpc/rpctest"
)

func TestCallsThatWereNeverSentGoToARestartedMaster(t *testing.T) {
	f, reborn := newFixture(t, "tcp", options{}), newFixture(t, "tcp", options{})
	client, err := f.caller.Connect(f.ctx, "grpc://"+f.serverHub.Address())
	require.NoError(t, err)
	defer client.Close()
	session := f.peer().Current()
	address := rpctest.Crash(t, f.serverHub, session)
	outcomes := make(chan error, 2)
	go func() { outcomes <- errOf(client.CreateSession(f.ctx, 0, master.CreateSessionRequest{})) }()
	go func() { outcomes <- client.Reset(f.ctx, 0, master.ResetRequest{Containers: names("other")}) }()
	eventually(t, func() bool { return session.Stats().CallsInFlight == 2 }, "the calls wait")

	require.NoError(t, reborn.serverHub.StopListening())
	require.NoError(t, reborn.serverHub.Listen(address))
	require.NoError(t, receive(t, outcomes))
	require.NoError(t, receive(t, outcomes))
}
