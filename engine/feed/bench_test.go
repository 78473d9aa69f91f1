package feed

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/shm"
	"podlink/engine/memory"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
)

// repeating yields one batch for ever, so that the source costs next to nothing.
type repeating struct{ batch tensor.Batch }

func (r repeating) Next(context.Context) (tensor.Batch, error) { return r.batch.Retain(), nil }

func (r repeating) Close() { r.batch.Release() }

// BenchmarkFeed reads as a binding does. An operation is 1 MiB, which is about one delivery.
func BenchmarkFeed(b *testing.B) {
	for name, size := range map[string]int{"1KiB": 1 << 10, "1MiB": 1 << 20} {
		b.Run(name, func(b *testing.B) {
			worker, trainer := NewService(rpctest.NewHub(b, shm.Name, rpctest.Options{})), NewService(rpctest.NewHub(b, shm.Name, rpctest.Options{}))
			defer worker.Close()
			defer trainer.Close()
			pool := memory.NewSharedPool()
			_, err := worker.Serve("f", taskrunner.Pull(repeating{numbered(pool, 0, size)}, taskrunner.InfiniteCardinality), ServeOptions{Pool: pool})
			require.NoError(b, err)
			r, err := trainer.Read("f", []string{worker.hub.Address()}, plain)
			require.NoError(b, err)
			b.SetBytes(1 << 20)
			b.ReportAllocs()
			for owed := 0; b.Loop(); {
				for owed += 1 << 20; owed > 0; {
					batches, err := r.Peek(b.Context())
					if err != nil {
						b.Fatal(err)
					}
					for _, batch := range batches {
						if r.Take() {
							owed -= size
						}
						batch.Release()
					}
				}
			}
		})
	}
}
