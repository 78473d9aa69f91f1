package datadist

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

func TestCacheGetsItsBytesAtTheAddressOfOneThatWasFreed(t *testing.T) {
	const blockBytes = 4096
	for _, tt := range []struct {
		name, rule string
		hosts      bool
		blocks     []uint64
		// want is the size and the number of pieces of the vendor's last receive.
		want string
	}{
		{"podlink's memory is scattered into", "imrecv * 0 0", false, list(0, 2), "8192 2"},
		{"a host's memory is not", "imrecv * 0 0", true, list(0, 2), "8192 1"},
		{"a host's memory that a refused receive has named", "imrecv * 0 0 20 0", true, list(0, 1), "8192 1"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			host := hccltest.Map(t, 3*blockBytes)
			var allocator Allocator
			if tt.hosts {
				allocator = func(Layout) (memory.Buffer, error) { return memory.Wrap(host, func() { hccltest.Remap(t, host) }), nil }
			}
			prompt, decoder, device := originalPrompt(t)
			device.Script(tt.rule)
			addresses := map[uint64]bool{}
			for range 3 {
				made, err := decoder.Allocate(allocation{id: 1, tensors: 1, shape: []int64{3, blockBytes}}.pack(), allocator)
				require.NoError(t, err)
				addresses[made[0]] = true
				pulled := testkit.Start(func() error { return decoder.pull(pulling{sourceBlocks: list(0, 1), blocks: tt.blocks}) })
				data, want := testkit.RandomBytes(2*blockBytes), make([]byte, 3*blockBytes)
				prompt.receive()
				prompt.send(answerOnWire(none, 0, 1), data)
				require.NoError(t, <-pulled)

				for i, block := range tt.blocks {
					copy(want[block*blockBytes:], data[i*blockBytes:][:blockBytes])
				}
				got := testkit.Must(decoder.Get(pack(int64(1), int64(0))))
				assert.True(t, string(want) == string(got.Data.Bytes()), "the cache has other bytes")
				got.Release()
				assert.Contains(t, device.Events()["received"], "127.0.0.1 "+tt.want)
				require.NoError(t, decoder.Deallocate(pack(int64(1))))
			}
			assert.Len(t, addresses, 1)
		})
	}
}

func TestCacheTooLargeForTheFabricsMemoryIsRefused(t *testing.T) {
	n := hcclNode(t, hccltest.New(t, hccltest.Solo))
	for _, tensors := range []uint32{1, MaxTensors} {
		_, err := n.Allocate(allocation{id: 1, tensors: tensors, shape: []int64{memory.MaxBytes}}.pack(), nil)
		requireCode(t, 14, err)
	}
}
