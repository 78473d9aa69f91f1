package kvcache_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/kvcache"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestTransfersThatTimedOutDoNotCrossTheLink(t *testing.T) {
	const blocks, blockBytes = 32, 1 << 20
	for _, tt := range []struct {
		name          string
		count, blocks int
		start         func(*kvcache.Remote, kvcache.Request) (*kvcache.Transfer, error)
	}{
		{"pulls", 6, blocks, (*kvcache.Remote).Pull},
		{"pulls of one step", 100, 1, (*kvcache.Remote).Pull},
		{"pushes", 6, blocks, (*kvcache.Remote).Push},
	} {
		t.Run(tt.name, func(t *testing.T) {
			p, valve := newValvedPair(t)
			near, far, remote := p.caches(t, bytesLayout(1, blocks, blockBytes))
			_, err := remote.Describe(t.Context())
			require.NoError(t, err)
			request := near.everything()
			request.LocalBlocks, request.RemoteBlocks, request.Timeout = firstBlocks(tt.blocks), firstBlocks(tt.blocks), time.Second/time.Duration(tt.count)
			open := valve.Shut()
			defer open()
			for range tt.count {
				testkit.RequireCode(t, status.DeadlineExceeded, outcome(tt.start(remote, request)))
			}
			open()

			near.scramble(1)
			require.NoError(t, outcome(tt.start(remote, near.everything())))
			require.True(t, near.equals(far.data))
			require.Less(t, valve.Bytes(), 2*near.size())
		})
	}
}
