package datadist

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	"podlink/engine/rpc/rpctest"
	"podlink/tests/testkit"
)

// Transfers are cancelled, or their connection is cut, at random moments. One that
// reports success has moved every byte, one that fails writes nothing later, and
// the link serves the next.
func TestInterruptedTransfers(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		prompt, decoder := linkedPair(t, fabricName)
		const blocks = 64
		paged := func(id int64) allocation { return allocation{id: id, tensors: 2, shape: []int64{blocks, 8 << 10}} }
		source, random := prompt.make(paged(1)), rand.New(rand.NewPCG(1, 0))
		evens := steps(0, 2, blocks/2)
		all := append(evens, steps(1, 2, blocks/2)...)
		pull := func(id int64) []byte {
			return pulling{source: new(int64(1)), destination: &id, blocks: all, sourceBlocks: all}.pack()
		}
		decoder.make(paged(1))
		for id := int64(2); id < 30; id++ {
			destination := decoder.make(paged(id))
			ctx, cancel := context.WithCancel(t.Context())
			fault := []func(){cancel, decoder.hub.Links().Links()[0].Reconnect}[random.IntN(2)]
			struck := make(chan struct{})
			time.AfterFunc(time.Duration(random.IntN(2000))*time.Microsecond, func() { fault(); close(struck) })
			var err error
			var left [][]byte
			if id%2 == 0 {
				err = decoder.Pull(ctx, pull(id))
				left = destination.snapshot()
			} else {
				err = prompt.Push(ctx, pushing{destination: &id, blocks: all, sourceBlocks: all}.pack())
			}
			<-struck
			cancel()
			// 27 is for one that was cancelled while the link still served the one before.
			require.Contains(t, []link.Code{0, 27, 1000, 1001}, CodeOf(err), "transfer %d: %v", id, err)

			testkit.Eventually(t, func() bool { return decoder.Pull(t.Context(), pull(1)) == nil }, "the link is back")
			for i, data := range destination.tensors {
				require.True(t, err != nil || bytes.Equal(source.tensors[i], data), "transfer %d succeeded with wrong bytes", id)
				require.True(t, left == nil || bytes.Equal(left[i], data), "pull %d wrote after it had returned", id)
			}
			require.NoError(t, decoder.Deallocate(pack(id)))
		}
		testkit.Eventually(t, func() bool { return decoder.Stats().Caches == 1 }, "no transfer keeps a cache")
	})
}
