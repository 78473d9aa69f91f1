package kvcache_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"podlink/engine/kvcache"
	"podlink/engine/tensor"
)

func cpuSeconds() float64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now)
	return float64(now.Nano()) / 1e9
}

// BenchmarkPull is for profiles. `make bench` has the comparisons.
func BenchmarkPull(b *testing.B) {
	const poolBytes = 256 << 20
	for _, path := range []string{"mapped", "cross_process", "streamed"} {
		for _, blockBytes := range []int{4 << 10, 32 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("%s/%dKiB", path, blockBytes>>10), func(b *testing.B) {
				p := newPair(b, map[bool]string{false: "shm", true: "tcp"}[path == "streamed"], path != "mapped")
				near, _, remote := p.caches(b, bytesLayout(1, poolBytes/blockBytes, blockBytes))
				request := near.everything()
				request.LocalBlocks, request.RemoteBlocks = shuffledBlocks(poolBytes/blockBytes), shuffledBlocks(poolBytes/blockBytes)
				measure(b, poolBytes, func() error { return outcome(remote.Pull(request)) })
			})
		}
	}
}

// BenchmarkPullHalfTheHeads has runs of 256 bytes in the source. Compare it with 4KiB above.
func BenchmarkPullHalfTheHeads(b *testing.B) {
	const blocks, tokens, runBytes = 1 << 15, 16, 256
	for _, path := range []string{"mapped", "cross_process", "streamed"} {
		b.Run(path, func(b *testing.B) {
			p := newPair(b, map[bool]string{false: "shm", true: "tcp"}[path == "streamed"], path != "mapped")
			withHeads := func(heads int64) kvcache.Layout {
				return kvcache.Layout{Tensors: 1, DType: tensor.Uint8, Shape: []int64{blocks, tokens, heads, runBytes}}
			}
			p.addCache(b, p.far, "kv", withHeads(2), kvcache.ReadWrite)
			part := kvcache.Part{
				Local: p.addCache(b, p.near, "", withHeads(1), kvcache.ReadWrite).Cache, Remote: p.remote(b, "kv"),
				LocalBlocks: shuffledBlocks(blocks), RemoteBlocks: shuffledBlocks(blocks), RemoteSlice: []kvcache.Slice{kvcache.WholeAxis, {Stop: 1}},
			}
			measure(b, blocks*tokens*runBytes, func() error { return outcome(p.near.Caches().PullParts([]kvcache.Part{part}, kvcache.Options{})) })
		})
	}
}

func shuffledBlocks(n int) []int64 {
	list := firstBlocks(n)
	rand.Shuffle(n, func(i, j int) { list[i], list[j] = list[j], list[i] })
	return list
}

func measure(b *testing.B, bytes int64, pull func() error) {
	require.NoError(b, pull())
	b.SetBytes(bytes)
	before := cpuSeconds()
	for b.Loop() {
		require.NoError(b, pull())
	}
	b.ReportMetric((cpuSeconds()-before)/(float64(b.N)*float64(bytes)/1e9), "CPU-s/GB")
}

func BenchmarkPullOneBlock(b *testing.B) {
	for _, fabric := range []string{"shm", "tcp"} {
		b.Run(fabric, func(b *testing.B) {
			near, _, remote := newPair(b, fabric, false).caches(b, bytesLayout(1, 1, 4<<10))
			request, before := near.everything(), cpuSeconds()
			b.ReportAllocs()
			for b.Loop() {
				if err := outcome(remote.Pull(request)); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric((cpuSeconds()-before)*1e9/float64(b.N), "CPU-ns/op")
		})
	}
}
