package fabric_test

import (
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/auto"
	"podlink/engine/fabric/stream"
	"podlink/engine/fabric/tcp"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

// logLines passes on what a text handler writes.
type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

func loggedListener(t *testing.T, config tcp.Config) (fabric.Listener, logLines) {
	log := make(logLines, 1)
	config.Log = slog.New(slog.NewTextHandler(log, nil))
	return listen(t, auto.New(config)), log
}

func TestStrangersAreRefusedAndBothSidesHearWhy(t *testing.T) {
	ours, theirs := newAuthority(t), newAuthority(t)
	nothing := func(*tcp.Config) {}
	secret := func(text string) func(*tcp.Config) { return func(c *tcp.Config) { c.Secret = text } }
	certified := func(by *authority) func(*tcp.Config) { return func(c *tcp.Config) { c.TLS = by.issue(t, ours) } }
	tests := []struct {
		name             string
		dialer, listener func(*tcp.Config)
		why              string
	}{
		{"wrong secret", secret("a"), secret("b"), "different secrets"},
		{"no secret", nothing, secret("b"), "needs a secret"},
		{"a listener that cannot prove itself", secret("a"), nothing, "listening node has none"},
		{"no TLS", nothing, certified(ours), "needs TLS"},
		{"TLS to a plain listener", certified(ours), nothing, "uses TLS"},
		{"a dialer from another authority", certified(theirs), certified(ours), "certificate"},
		{"a listener from another authority", certified(ours), certified(theirs), "certificate"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			dialer, acceptor := newConfig(), newConfig()
			tt.dialer(&dialer)
			tt.listener(&acceptor)
			listener, log := loggedListener(t, acceptor)
			_, err := auto.New(dialer).Dial(t.Context(), fabric.Route{Remote: listener.Address()})
			assert.Equal(t, status.Unauthenticated, status.CodeOf(err), "%v", err)
			assert.ErrorContains(t, err, tt.why)
			assert.Contains(t, <-log, tt.why)
		})
	}
}

func TestListeningBeyondLoopbackNeedsProtection(t *testing.T) {
	for _, address := range []string{"0.0.0.0:0", "[::]:0"} {
		_, err := auto.New(newConfig()).Listen(address)
		assert.Equal(t, status.FailedPrecondition, status.CodeOf(err), address)
		assert.ErrorContains(t, err, "secret")
	}
}

func TestAnAddressInUseIsNamed(t *testing.T) {
	taken := listen(t, tcp.New(newConfig())).Address()
	_, err := auto.New(newConfig()).Listen(taken)
	assert.Equal(t, status.AlreadyExists, status.CodeOf(err))
	assert.ErrorContains(t, err, taken)
}

func TestAnotherProtocolOrVersionGetsAClearAnswer(t *testing.T) {
	listener, log := loggedListener(t, newConfig())
	for greeting, why := range map[string]string{
		"GET / HTTP/1.0\r\n\r\n":                              "does not speak podlink's protocol",
		"PODLINK\x00\r\n\r\n\x02\x00\x00\x00\x00\x00\x00\x00": "versions 1 and 2",
		"PODLINK\x00\r\n\r\n\x01\x00\x00\x00\xff\xff\xff\xff": "the limit is 4096",
	} {
		conn, err := net.Dial("tcp", listener.Address())
		require.NoError(t, err)
		_, err = io.WriteString(conn, greeting)
		require.NoError(t, err)
		answer, _ := io.ReadAll(conn)
		assert.Contains(t, string(answer), why)
		assert.Contains(t, <-log, why)
		require.NoError(t, conn.Close())
	}

	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	_, err := auto.New(newConfig()).Dial(t.Context(), fabric.Route{Remote: web.Listener.Addr().String()})
	assert.Equal(t, status.FailedPrecondition, status.CodeOf(err))
	assert.ErrorContains(t, err, "HTTP/1.1 400")
}

func TestUnfinishedHandshakesAreLimited(t *testing.T) {
	listener := listen(t, tcp.New(newConfig()))
	var idle []net.Conn
	for range stream.MaxHandshakes {
		conn, err := net.Dial("tcp", listener.Address())
		require.NoError(t, err)
		idle = append(idle, conn)
	}
	dialer, route := tcp.New(newConfig()), fabric.Route{Remote: listener.Address()}
	_, err := dialer.Inquire(t.Context(), route)
	assert.ErrorContains(t, err, "1024 handshakes are unfinished")
	for _, conn := range idle {
		require.NoError(t, conn.Close())
	}
	testkit.Eventually(t, func() bool {
		_, err := dialer.Inquire(t.Context(), route)
		return err == nil
	})
}
