package kvcache_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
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
				request.RemoteBlocks = firstBlocks(poolBytes / blockBytes)
				for _, list := range [][]int64{request.LocalBlocks, request.RemoteBlocks} {
					rand.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
				}
				require.NoError(b, outcome(remote.Pull(request)))
				b.SetBytes(poolBytes)
				before := cpuSeconds()
				for b.Loop() {
					require.NoError(b, outcome(remote.Pull(request)))
				}
				b.ReportMetric((cpuSeconds()-before)/(float64(b.N)*poolBytes/1e9), "CPU-s/GB")
			})
		}
	}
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
