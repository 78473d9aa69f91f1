package datadist

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/link"
)

var fourRows = []int64{4, 8}

func TestRefusedPullsChangeNothing(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, prompt, decoder node) {
		source := prompt.make(allocation{id: 1, tensors: 2, shape: fourRows, ids: list(7)})
		prompt.make(allocation{id: 2, tensors: 2, shape: fourRows, blocks: true, ids: list(none)})
		prompt.make(allocation{id: 3, tensors: 3, shape: []int64{4, 6}})
		prompt.make(allocation{id: 4, tensors: 2, shape: fourRows, dataType: new(int32(30))})
		prompt.make(allocation{id: 5, tensors: 2, shape: []int64{4}, dataType: new(int32(30))})
		prompt.make(allocation{id: 0, tensors: 2, shape: fourRows})
		destination := decoder.make(allocation{id: 1, tensors: 2, shape: fourRows})
		before := destination.snapshot()
		seven, nobody := new(uint64(7)), new(uint64(99))
		for _, tt := range []struct {
			name string
			pulling
			want link.Code
		}{
			{"an unknown destination comes first", pulling{destination: new(int64(9)), row: 9, peer: nobody}, 2},
			{"a row out of range comes before the link", pulling{request: seven, row: 4, peer: nobody}, 5},
			{"destination block", pulling{blocks: list(0, 4), sourceBlocks: list(0, 1)}, 5},
			{"destination tensor", pulling{request: seven, tensors: list(0, 2)}, 5},
			{"unequal lists", pulling{blocks: list(0, 1), sourceBlocks: list(0)}, 5},
			{"length past the row", pulling{request: seven, offset: 1, length: 8}, 5},
			{"offset at the row's end", pulling{request: seven, offset: 8}, 5},
			{"offset that wraps", pulling{request: seven, offset: none, length: 2}, 5},
			{"not linked", pulling{request: seven, peer: nobody}, 7},
			{"unknown request", pulling{request: nobody}, 2},
			{"another model", pulling{request: seven, model: 1}, 2},
			{"a prefix id hides the request id", pulling{request: seven, prefix: seven}, 2},
			{"unknown source", pulling{source: new(int64(9))}, 2},
			{"source row", pulling{source: new(int64(1)), sourceRow: 4}, 2},
			{"paged, source 0 means by key", pulling{source: new(int64(0)), model: 1, blocks: list(0), sourceBlocks: list(0)}, 2},
			{"source tensor", pulling{request: seven, tensors: list(0), sourceTensors: list(2)}, 5},
			{"more source tensors than destinations", pulling{request: seven, tensors: list(0), sourceTensors: list(0, 1)}, 5},
			{"source offset", pulling{request: seven, sourceOffset: 1}, 5},
			{"source offset that wraps", pulling{request: seven, sourceOffset: none}, 5},
			{"a shorter source row", pulling{source: new(int64(4))}, 5},
			{"a run past the source's end", pulling{blocks: list(0, 1), sourceBlocks: list(3, 4)}, 5},
			{"a later message past the end", pulling{source: new(int64(1)), blocks: list(0, 1), sourceBlocks: list(0, 4)}, 5},
			{"a source block that wraps", pulling{blocks: list(0), sourceBlocks: list(1 << 61)}, 5},
			{"part of a source block", pulling{source: new(int64(3)), blocks: list(0), sourceBlocks: list(0)}, 5},
			{"source blocks below a byte", pulling{source: new(int64(5)), blocks: list(0), sourceBlocks: list(0)}, 5},
			{"more tensors arrive, and are dropped", pulling{source: new(int64(3)), length: 6}, 5},
		} {
			err := decoder.pull(tt.pulling)
			assert.Equal(t, tt.want, CodeOf(err), "%s: %v", tt.name, err)
			assert.Equal(t, before, destination.tensors, tt.name)
		}
		requireCode(t, 1000, prompt.pull(pulling{peer: new(decoderID)}))

		require.NoError(t, decoder.pull(pulling{source: new(int64(0))}), "contiguous, source 0 is a cache")
		require.NoError(t, decoder.pull(pulling{request: seven, row: 1}), "the link works, and the key is still there")
		assert.Equal(t, source.tensors[1][:8], destination.tensors[1][8:16])
	})
}

func TestWhatConsumesAKey(t *testing.T) {
	seven, byID := new(uint64(7)), new(int64(1))
	part := func(tensors ...uint64) pulling {
		return pulling{request: seven, tensors: tensors, sourceTensors: tensors}
	}
	for _, tt := range []struct {
		name     string
		prefix   bool
		pulls    []pulling
		consumed bool
	}{
		{"a pull by key", false, []pulling{{request: seven}}, true},
		{"a pull by id and row", false, []pulling{{source: byID, sourceRow: 1}}, true},
		{"a pull of part of the row", false, []pulling{{request: seven, length: 2}}, true},
		{"pulls that cover all tensors", false, []pulling{part(2), part(2, 0), part(1)}, true},
		{"not pulls that leave a tensor out", false, []pulling{part(0, 1), part(1, 0), part(0, 0, 0)}, false},
		{"not a pull of another row", false, []pulling{{source: byID}}, false},
		{"not a pull with an offset", false, []pulling{{request: seven, withOffset: 1}}, false},
		{"not a pull with a prefix id", false, []pulling{{source: byID, sourceRow: 1, prefix: seven}}, false},
		{"not a paged pull", false, []pulling{{request: seven, blocks: list(0), sourceBlocks: list(1)}}, false},
		{"not a pull by prefix", true, []pulling{{prefix: seven}, {prefix: seven}}, false},
		{"not a pull by id of a prefix's row", true, []pulling{{source: byID, sourceRow: 1}}, false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			prompt, decoder := linkedPair(t, "inproc")
			prompt.make(allocation{id: 1, tensors: 3, shape: fourRows, prefix: tt.prefix, ids: list(none, 7)})
			require.NoError(t, prompt.Deallocate(pack(int64(1))))
			decoder.make(allocation{id: 1, tensors: 3, shape: fourRows})
			for _, p := range tt.pulls {
				require.NoError(t, decoder.pull(p))
			}
			prompt.awaitServed(int64(len(tt.pulls)))
			assert.Equal(t, tt.consumed, !prompt.has(1))
		})
	}
}

func TestRefusedPushesChangeNothing(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, prompt, decoder node) {
		source := prompt.make(allocation{id: 1, tensors: 4, shape: fourRows})
		destination := decoder.make(allocation{id: 1, tensors: 2, shape: fourRows})
		freed := decoder.make(allocation{id: 2, tensors: 2, shape: fourRows})
		require.NoError(t, decoder.Deallocate(pack(int64(2))))
		before, at, nobody := destination.snapshot(), [2]uint64(destination.addresses), new(uint64(99))
		for _, tt := range []struct {
			name string
			pushing
			want link.Code
		}{
			{"an unknown source comes first", pushing{source: new(int64(9)), sourceRow: 9, peer: nobody}, 2},
			{"no tensors in a layer", pushing{perLayer: new(uint64(0)), peer: nobody}, 5},
			{"layers that do not divide the source", pushing{perLayer: new(uint64(3))}, 5},
			{"source layer", pushing{sourceLayer: 2}, 5},
			{"source layer that wraps", pushing{sourceLayer: 1 << 63}, 5},
			{"source row", pushing{sourceRow: 4}, 5},
			{"length past the row", pushing{length: 9}, 5},
			{"unequal lists", pushing{blocks: list(0), sourceBlocks: list(0, 1)}, 5},
			{"source block", pushing{blocks: list(0, 1), sourceBlocks: list(3, 4)}, 5},
			{"part of a block", pushing{blocks: list(0), sourceBlocks: list(0), length: 4}, 5},
			{"destination block that wraps", pushing{blocks: list(1 << 61), sourceBlocks: list(0)}, 5},
			{"one tensor by address", pushing{destination: byAddress, addresses: at, perLayer: new(uint64(1))}, 5},
			{"not linked", pushing{peer: nobody}, 7},
			{"unknown destination", pushing{destination: new(int64(9))}, 2},
			{"destination row", pushing{row: 4}, 2},
			{"destination layer", pushing{layer: 1}, 5},
			{"layers that do not divide the destination", pushing{perLayer: new(uint64(4))}, 5},
			{"destination block", pushing{blocks: list(4), sourceBlocks: list(0)}, 5},
			{"a block that the row pushes past the end", pushing{row: 1, blocks: list(3), sourceBlocks: list(0)}, 5},
			{"null addresses", pushing{destination: byAddress}, 5},
			{"an address just before a tensor", pushing{destination: byAddress, addresses: [2]uint64{at[0], at[1] - 1}}, 5},
			{"an address too near the end", pushing{destination: byAddress, addresses: [2]uint64{at[0] + 25, at[1]}}, 5},
			{"the addresses of a freed cache", pushing{destination: byAddress, addresses: [2]uint64(freed.addresses)}, 5},
		} {
			err := prompt.push(tt.pushing)
			assert.Equal(t, tt.want, CodeOf(err), "%s: %v", tt.name, err)
			assert.Equal(t, before, destination.tensors, tt.name)
		}
		requireCode(t, 1000, decoder.push(pushing{peer: new(promptID)}))

		require.NoError(t, prompt.push(pushing{sourceLayer: 1, destination: byAddress, addresses: [2]uint64{at[0] + 24, at[1]}}))
		decoder.awaitServed(11)
		assert.Equal(t, source.tensors[2][:8], destination.tensors[0][24:])
		assert.Equal(t, source.tensors[3][:8], destination.tensors[1][:8])
		require.NoError(t, decoder.Deallocate(pack(int64(1))))
		assert.Zero(t, decoder.Stats().Caches, "no refusal kept a cache")
	})
}

func TestALinkRunsOneOperation(t *testing.T) {
	prompt, decoder := linkedPair(t, "tcp")
	for _, n := range []node{prompt, decoder} {
		n.make(allocation{id: 1, tensors: 2, shape: fourRows})
		op, err := n.hub.Links().Links()[0].Hold(t.Context())
		require.NoError(t, err)
		defer op.Release()
	}
	requireCode(t, 27, decoder.pull(pulling{}))
	requireCode(t, 27, prompt.push(pushing{}))
}

func TestMoreMessagesThanOneWindow(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, prompt, decoder node) {
		const blocks = messagesAtOnce/2 + 5
		paged := allocation{id: 1, tensors: 2, shape: []int64{2 * blocks, 1}, blocks: true, ids: list(none)}
		source, destination := prompt.make(paged), decoder.make(paged)
		require.NoError(t, decoder.pull(pulling{blocks: steps(0, 2, blocks), sourceBlocks: steps(0, 2, blocks)}))
		require.NoError(t, prompt.push(pushing{blocks: steps(1, 2, blocks), sourceBlocks: steps(1, 2, blocks)}))
		decoder.awaitServed(1)
		assert.Equal(t, source.tensors, destination.tensors)

		stats := decoder.Stats()
		assert.Equal(t, []int64{1, 1, 4 * blocks}, []int64{stats.Pulls.Time.Count, stats.PushesTaken.Succeeded, stats.BytesReceived})
		assert.Equal(t, int64(4*blocks), prompt.Stats().BytesSent)
		assert.Len(t, decoder.hub.Links().Links()[0].Stats().Phases, 3)
	})
}

// trial makes random transfers, and repeats each on plain slices.
type trial struct {
	*rand.Rand
	prompt, decoder     node
	id                  *int64
	source, destination testCache
	want                [][]byte
	stride              uint64
}

const trialRows, trialTensors = 300, 6

func (r *trial) blocks() (source, destination []uint64) {
	n := 1 + r.IntN(trialRows)
	if r.IntN(2) == 0 { // one long run, scattered into many pieces
		source = steps(r.Uint64N(uint64(trialRows-n+1)), 1, n)
		for _, block := range r.Perm(trialRows)[:n] {
			destination = append(destination, uint64(block))
		}
		return source, destination
	}
	runs := func() (blocks []uint64) {
		for len(blocks) < n {
			first := r.IntN(trialRows)
			blocks = append(blocks, steps(uint64(first), 1, 1+r.IntN(min(8, trialRows-first)))...)
		}
		return blocks[:n]
	}
	return runs(), runs()
}

func (r *trial) move(to, from, offset, sourceOffset, length uint64) {
	copy(r.want[to][offset:offset+length], r.source.tensors[from][sourceOffset:])
}

func (r *trial) moveBlocks(to, from uint64, blocks, sourceBlocks []uint64) {
	for i := range blocks {
		r.move(to, from, blocks[i]*r.stride, sourceBlocks[i]*r.stride, r.stride)
	}
}

func (r *trial) pull() error {
	p := pulling{source: r.id, destination: r.id}
	to, from := steps(0, 1, trialTensors), steps(0, 1, trialTensors)
	if n := r.IntN(trialTensors + 1); n > 0 {
		for i := range n {
			to[i], from[i] = r.Uint64N(trialTensors), r.Uint64N(trialTensors)
		}
		to, from = to[:n], from[:n]
		p.tensors, p.sourceTensors = to, from
	}
	if r.IntN(3) > 0 {
		p.sourceBlocks, p.blocks = r.blocks()
	} else {
		p.row, p.sourceRow, p.length = r.Uint64N(trialRows), r.Uint64N(trialRows), 1+r.Uint64N(r.stride)
		p.withOffset, p.offset, p.sourceOffset = 1, r.Uint64N(r.stride-p.length+1), r.Uint64N(r.stride-p.length+1)
	}
	for i := range to {
		r.moveBlocks(to[i], from[i], p.blocks, p.sourceBlocks)
		r.move(to[i], from[i], p.row*r.stride+p.offset, p.sourceRow*r.stride+p.sourceOffset, p.length)
	}
	return r.decoder.pull(p)
}

func (r *trial) push() error {
	perLayer := list(1, 2, 2, 3)[r.IntN(4)]
	layers := trialTensors / perLayer
	p := pushing{source: r.id, destination: r.id, perLayer: &perLayer, layer: r.Uint64N(layers), sourceLayer: r.Uint64N(layers)}
	if r.IntN(3) > 0 {
		p.sourceBlocks, p.blocks = r.blocks()
	} else {
		p.row, p.sourceRow, p.length = r.Uint64N(trialRows), r.Uint64N(trialRows), 1+r.Uint64N(r.stride)
	}
	for i := range perLayer {
		to, from := p.layer*perLayer+i, p.sourceLayer*perLayer+i
		r.moveBlocks(to, from, p.blocks, p.sourceBlocks)
		r.move(to, from, p.row*r.stride, p.sourceRow*r.stride, p.length)
	}
	if perLayer == 2 && r.IntN(2) == 0 {
		at := r.destination.addresses[2*p.layer:]
		p.destination, p.addresses = byAddress, [2]uint64{at[0] + p.row*r.stride, at[1] + p.row*r.stride}
	}
	return r.prompt.push(p)
}

func TestRandomTransfersMatchAReference(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, prompt, decoder node) {
		var pushes int64
		for seed, stride := range list(1, 7, 64, 1000) {
			r := &trial{Rand: rand.New(rand.NewPCG(uint64(seed), 0)), prompt: prompt, decoder: decoder, id: new(int64(seed + 1)), stride: stride}
			cache := allocation{id: *r.id, tensors: trialTensors, shape: []int64{trialRows, int64(stride)}}
			r.source, r.destination = prompt.make(cache), decoder.make(cache)
			r.want = r.destination.snapshot()
			for step := range 25 {
				where := fmt.Sprintf("seed %d, step %d", seed, step)
				if r.IntN(2) == 0 {
					require.NoError(t, r.pull(), where)
				} else {
					require.NoError(t, r.push(), where)
					pushes++
					decoder.awaitServed(pushes) // the race detector does not see an order through a socket
				}
				for i := range r.want {
					require.True(t, string(r.want[i]) == string(r.destination.tensors[i]), "%s: tensor %d differs", where, i)
				}
			}
		}
	})
}

func BenchmarkPullScatteredBlocks(b *testing.B) {
	const tensors, blocks, blockBytes = 16, 512, 32 << 10
	for _, name := range []string{"hccl", "shm", "tcp"} {
		b.Run(name, func(b *testing.B) {
			prompt, decoder := linkedPair(b, name)
			paged := allocation{id: 1, tensors: tensors, shape: []int64{blocks, blockBytes}, blocks: true, ids: list(none)}
			prompt.make(paged)
			decoder.make(paged)
			p := pulling{blocks: steps(0, 1, blocks)}
			for _, block := range rand.Perm(blocks) {
				p.sourceBlocks = append(p.sourceBlocks, uint64(block))
			}
			b.SetBytes(tensors * blocks * blockBytes)
			for b.Loop() {
				require.NoError(b, decoder.pull(p))
			}
		})
	}
}
