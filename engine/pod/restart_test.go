package pod

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/rpc/rpctest"
	"podlink/tests/testkit"
)

func TestALookupDuringARestartAsksTheNewHost(t *testing.T) {
	l := newLookups(t, "tcp", 0)
	put(t, l.server.cache, "a", "old")
	codeOf(l.get("a"))
	session := l.current()
	address := rpctest.Crash(t, l.host.hub, session)
	lookup := start(func() (Program, error) { return l.get("b") })
	testkit.Eventually(t, func() bool { return session.Stats().CallsInFlight > 0 })

	reborn := newNode(t, "tcp")
	testkit.Must(reborn.Host([]int32{1}, 1<<40))
	put(t, reborn.server.Load().cache, "b", "new")
	require.NoError(t, reborn.hub.StopListening())
	require.NoError(t, reborn.hub.Listen(address))
	assert.Equal(t, "new", codeOf(lookup()))
}
