package fabric_test

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"podlink/engine/fabric"
	"podlink/tests/fakeclock"
)

func TestDialAny(t *testing.T) {
	type host func(ctx context.Context, now time.Duration) error
	refusal := errors.New("refused")
	silent := func(ctx context.Context, _ time.Duration) error { <-ctx.Done(); return ctx.Err() }
	startsAt := func(start time.Duration) host {
		return func(_ context.Context, now time.Duration) error {
			if now < start {
				return refusal
			}
			return nil
		}
	}
	takes := func(delay time.Duration) host {
		return func(context.Context, time.Duration) error { time.Sleep(delay); return nil }
	}
	const ms, never = time.Millisecond, time.Hour
	tests := []struct {
		name      string
		hosts     []host
		winner    uint16
		err       error
		took      time.Duration
		discarded []uint16
	}{
		{name: "the first is preferred", hosts: []host{takes(200 * ms), takes(0)}, took: 200 * ms},
		{name: "a silent one is passed", hosts: []host{silent, takes(0)}, winner: 1, took: 250 * ms},
		{name: "a refusal costs no time", hosts: []host{startsAt(never), takes(0)}, winner: 1},
		{name: "many share one second", hosts: []host{silent, silent, silent, silent, takes(0)}, winner: 4, took: 800 * ms},
		{name: "a slow one is waited for", hosts: []host{startsAt(never), takes(2100 * ms)}, winner: 1, took: 2100 * ms},
		{name: "a node starts late behind a silent one", hosts: []host{silent, startsAt(time.Second)}, winner: 1, took: 1250 * ms},
		{name: "the loser is closed", hosts: []host{takes(400 * ms), takes(0)}, winner: 1, took: 400 * ms, discarded: []uint16{0}},
		{name: "all refuse", hosts: []host{startsAt(never), startsAt(never)}, err: refusal},
		{name: "all are silent", hosts: []host{silent, silent}, err: context.DeadlineExceeded, took: 3100 * ms},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			fakeclock.Run(t, func(t *testing.T) {
				var addresses []netip.AddrPort
				for i := range tt.hosts {
					addresses = append(addresses, netip.AddrPortFrom(netip.IPv6Loopback(), uint16(i)))
				}
				ctx, cancel := context.WithTimeout(t.Context(), 3100*ms)
				defer cancel()
				start := time.Now()
				var discarded []uint16
				winner, err := fabric.DialAny(ctx, addresses, func(ctx context.Context, address netip.AddrPort) (uint16, error) {
					return address.Port(), tt.hosts[address.Port()](ctx, time.Since(start))
				}, func(late uint16) { discarded = append(discarded, late) })
				if assert.Equal(t, tt.err, err) && err == nil {
					assert.Equal(t, tt.winner, winner)
				}
				assert.Equal(t, tt.took, time.Since(start))
				assert.Equal(t, tt.discarded, discarded)
			})
		})
	}
}
