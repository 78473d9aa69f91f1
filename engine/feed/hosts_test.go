package feed

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

// workersOnOnePort starts a node at each IP.
func workersOnOnePort(t *testing.T, ips ...string) (workers []*node, port string) {
	port = "0"
	for _, ip := range ips {
		workers = append(workers, newNodeWith(t, nodeOptions{listen: net.JoinHostPort(ip, port)}))
		_, port, _ = net.SplitHostPort(workers[0].hub.Address())
	}
	return workers, port
}

// readName reads from a name that stands for the IPs. The name itself is never dialed.
func readName(t *testing.T, options ReadOptions, port string, ips ...string) testReader {
	n := newNode(t)
	n.resolve = func(context.Context, string) (found []netip.AddrPort, _ error) {
		for _, ip := range ips {
			found = append(found, netip.MustParseAddrPort(net.JoinHostPort(ip, port)))
		}
		return found, nil
	}
	r, err := n.Read("f", []string{net.JoinHostPort("workers.invalid", port)}, options)
	require.NoError(t, err)
	return testReader{Reader: r, t: t}
}

var threeIPs = []string{"127.0.0.11", "127.0.0.12", "127.0.0.13"}

func TestANameStandsForAllItsWorkers(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		workers, port := workersOnOnePort(t, threeIPs...)
		for i, w := range workers {
			w.serve(counting{next: 10 * i, end: 10*i + 10}, ServeOptions{})
		}
		r := readName(t, plain, port, append(threeIPs, threeIPs[0], "::1")...)
		assert.Equal(t, testkit.Range(0, 30), sorted(r.rest()))
		assert.Len(t, r.Stats().Workers, 3)
		assert.Zero(t, r.Losses())
	})
}

func TestConsumersKeepInStepOverTheWorkersOfAName(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		workers, port := workersOnOnePort(t, threeIPs[:2]...)
		for i, w := range workers {
			w.serve(counting{next: 10 * i, end: 10*i + 10}, ServeOptions{Consumers: 2})
		}
		steps := restOfAll(readName(t, consumer(0), port, threeIPs[0], threeIPs[1]), readName(t, consumer(1), port, threeIPs[1], threeIPs[0]))
		requireInStep(t, steps...)
		assert.Equal(t, testkit.Range(0, 20), sorted(steps...))
	})
}

func TestAMissingWorkerOfANameIsAnError(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		workers, port := workersOnOnePort(t, threeIPs[:2]...)
		for _, w := range workers {
			w.serve(counting{end: 1}, ServeOptions{})
		}
		_, err := readName(t, ReadOptions{ConnectTimeout: 2 * time.Second}, port, threeIPs...).readUpTo(-1)
		testkit.RequireCode(t, status.Unavailable, err, threeIPs[2])
	})
}

func TestANameAtWhichNobodyAnswersIsAnError(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		workers, port := workersOnOnePort(t, threeIPs[0])
		workers[0].vanish()
		_, err := readName(t, shortConnect, port, threeIPs...).readUpTo(-1)
		testkit.RequireCode(t, status.Unavailable, err, "none of the name's 3 addresses answered")
	})
}
