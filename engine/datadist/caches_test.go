package datadist

import (
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func TestAllocateChecksInOrder(t *testing.T) {
	n := loneNode(t)
	n.make(allocation{id: 1, tensors: 2, shape: []int64{2, 4}, ids: list(7)})
	n.make(allocation{id: 2, tensors: 2, shape: []int64{2, 4}, blocks: true, ids: list(none)})
	small, unknownType := []int64{2, 4}, new(int32(5))
	for _, tt := range []struct {
		name string
		allocation
		want link.Code
	}{
		{"no tensors come before an id in use", allocation{id: 1, shape: small}, 5},
		{"an id in use comes before a key in use", allocation{id: 1, tensors: 1, shape: small, ids: list(7)}, 23},
		{"a key in use comes before a bad type", allocation{id: 9, tensors: 1, dataType: unknownType, shape: small, ids: list(7)}, 21},
		{"a blocks key in use", allocation{id: 9, tensors: 1, shape: small, blocks: true, ids: list(none)}, 21},
		{"an unknown type", allocation{id: 9, tensors: 1, dataType: unknownType, shape: small}, 5},
		{"an empty axis", allocation{id: 9, tensors: 1, shape: []int64{2, 0}}, 5},
		{"two negative axes", allocation{id: 9, tensors: 1, shape: []int64{-2, -2}}, 5},
		{"a size that wraps", allocation{id: 9, tensors: 1, shape: []int64{1 << 32, 1 << 32}}, 5},
		{"a tensor beyond all memory", allocation{id: 9, tensors: 1, shape: []int64{1 << 50}}, 14},
		{"tensors beyond all memory", allocation{id: 9, tensors: 1024, shape: []int64{1 << 45}}, 14},
		{"too many tensors", allocation{id: 9, tensors: math.MaxUint32, shape: small}, 5},
		{"33 axes", allocation{id: 9, tensors: 1, shape: slices.Repeat([]int64{1}, 33)}, 5},
		{"more ids than rows", allocation{id: 9, tensors: 1, shape: small, ids: list(1, 2, none)}, 5},
		{"a repeated id", allocation{id: 9, tensors: 1, shape: small, ids: list(1, 1)}, 5},
		{"two keys on a paged cache", allocation{id: 9, tensors: 1, shape: small, blocks: true, ids: list(1, 2)}, 5},
		{"32 axes", allocation{id: 3, tensors: 1, shape: slices.Repeat([]int64{1}, 32)}, 0},
		{"the same id under another model", allocation{id: 4, tensors: 1, shape: small, model: 1, ids: list(7)}, 0},
		{"the same id as a prefix", allocation{id: 5, tensors: 1, shape: small, prefix: true, ids: list(7)}, 0},
		{"rows that are skipped", allocation{id: 6, tensors: 1, shape: small, ids: list(none, none)}, 0},
		{"a refusal leaves no id or key behind", allocation{id: 9, tensors: 1, shape: small, ids: list(1, 2)}, 0},
	} {
		_, err := n.Allocate(tt.pack(), nil)
		assert.Equal(t, tt.want, CodeOf(err), "%s: %v", tt.name, err)
	}
}

func TestTensorsAreSizedAlignedAndZeroed(t *testing.T) {
	n := loneNode(t)
	bytesOfNine := map[int32]int{
		0: 36, 1: 18, 2: 9, 3: 36, 4: 9, 6: 18, 7: 18, 8: 36, 9: 72, 10: 72, 11: 72, 12: 9,
		18: 9, 19: 18, 20: 36, 21: 9, 22: 18, 25: 45, 27: 18, 29: 5, 30: 2, 31: 3, 32: 3,
	}
	for dataType := int32(-1); dataType < 40; dataType++ {
		addresses, err := n.Allocate(allocation{id: 1, tensors: 3, dataType: &dataType, shape: []int64{3, 3}}.pack(), nil)
		size, known := bytesOfNine[dataType]
		if !known {
			requireCode(t, 5, err)
			continue
		}
		require.Len(t, addresses, 3)
		for i, address := range addresses {
			got, err := n.Get(pack(int64(1), int64(i)))
			require.NoError(t, err)
			assert.Equal(t, make([]byte, size), got.Data.Bytes(), "type %d", dataType)
			assert.Equal(t, address, addressOf(got.Data.Bytes()))
			assert.Zero(t, address%512)
			_, err = tensor.New(got.DType, got.Shape, got.Data)
			assert.NoError(t, err)
			testkit.Scramble(got.Data.Bytes()) // the next cache reuses this memory
			got.Release()
		}
		require.NoError(t, n.Deallocate(pack(int64(1))))
	}
	assert.Len(t, n.make(allocation{id: 1, tensors: 1, dataType: new(int32(11))}).tensors[0], 8, "a scalar")

	large, err := n.Allocate(allocation{id: 2, tensors: 2, shape: []int64{pooledBytes + 1}}.pack(), nil)
	require.NoError(t, err)
	assert.Zero(t, (large[0]|large[1])%512)
}

func TestRequestsOfTheWrongLength(t *testing.T) {
	n := loneNode(t)
	n.make(allocation{id: 1, tensors: 2, shape: []int64{2, 4}})
	valid := validRequests()
	for i, run := range n.operations() {
		request := valid[i]
		for _, wrong := range [][]byte{nil, request[:len(request)-1], request[:len(request)-8], append(request, 0), pack(request, uint64(0))} {
			assert.Equal(t, link.InvalidParameter, CodeOf(run(wrong)), "operation %d with %d bytes", i, len(wrong))
		}
		assert.NotEqual(t, link.InvalidParameter, CodeOf(run(request)), "operation %d", i)
	}
	stats := n.Stats()
	assert.Equal(t, []int64{6, 6}, []int64{stats.Pulls.Failed, stats.Pushes.Failed}, "a failed push counts as a push")
}

func TestGet(t *testing.T) {
	n := loneNode(t)
	c := n.make(allocation{id: 1, tensors: 2, dataType: new(int32(27)), shape: []int64{2, 4}})
	for request, want := range map[[2]int64]link.Code{{2, 0}: 2, {1, 2}: 5, {1, -1}: 5} {
		_, err := n.Get(pack(request))
		requireCode(t, want, err)
	}
	got, err := n.Get(pack(int64(1), int64(1)))
	require.NoError(t, err)
	defer got.Release()
	assert.Equal(t, "bfloat16 [2 4]", fmt.Sprint(got.DType, got.Shape))

	want := c.snapshot()[1]
	n.Close()
	assert.Equal(t, want, got.Data.Bytes(), "a tensor outlives the service")
	_, err = n.Allocate(allocation{id: 2, tensors: 1}.pack(), nil)
	requireCode(t, 1000, err)
}

// hostMemory is an allocator that counts what is out.
type hostMemory struct{ out, limit int }

func (h *hostMemory) allocate(layout Layout) (memory.Buffer, error) {
	if h.out == h.limit {
		return memory.Buffer{}, errors.New("the pool is empty")
	}
	data, err := allocateZeros(layout.Bytes)
	h.out++
	return memory.Wrap(data.Bytes(), func() { h.out--; data.Release() }), err
}

func TestKeysKeepACache(t *testing.T) {
	n := loneNode(t)
	host := &hostMemory{limit: 100}
	allocate := func(a allocation) error {
		a.tensors, a.shape, a.model = 2, []int64{2, 4}, 3
		_, err := n.Allocate(a.pack(), host.allocate)
		return err
	}
	remove := func(request, prefix, model uint64) { require.NoError(t, n.RemoveIndex(pack(request, prefix, model))) }

	require.NoError(t, allocate(allocation{id: 1, ids: list(7, 8)}))
	require.NoError(t, n.Deallocate(pack(int64(1))))
	require.NoError(t, n.Deallocate(pack(int64(1))), "the id is still valid")
	requireCode(t, 23, allocate(allocation{id: 1}))
	remove(7, none, 3)
	remove(8, none, 4)
	remove(8, 8, 3)
	assert.Equal(t, 2, host.out, "request 8 of model 3 is left")
	remove(8, none, 3)
	assert.Zero(t, host.out)
	requireCode(t, 2, n.Deallocate(pack(int64(1))))

	require.NoError(t, allocate(allocation{id: 1, prefix: true, ids: list(7)}))
	remove(none, 7, 3)
	assert.Equal(t, 2, host.out, "it is not yet deallocated")
	require.NoError(t, n.Deallocate(pack(int64(1))))
	assert.Zero(t, host.out)

	require.NoError(t, allocate(allocation{id: 1, blocks: true, ids: list(none)}))
	remove(none, none, 3)
	require.NoError(t, allocate(allocation{id: 2, blocks: true, ids: list(none)}), "the blocks key is free again")
	require.NoError(t, n.Deallocate(pack(int64(1))))
	assert.Equal(t, 1, n.Stats().Keys, "the key is cache 2's now")
	require.NoError(t, n.Deallocate(pack(int64(2))))
	assert.Zero(t, host.out+n.Stats().Keys, "a blocks key keeps nothing")

	require.NoError(t, allocate(allocation{id: 1, ids: list(7)}))
	assert.Equal(t, int64(16), n.Stats().CacheBytes)
	n.Close()
	assert.Zero(t, host.out)
}

func TestAFailingAllocatorGetsItsMemoryBack(t *testing.T) {
	n := loneNode(t)
	host := &hostMemory{limit: 2}
	request := allocation{id: 1, tensors: 3, shape: []int64{8}, ids: list(7)}.pack()
	_, err := n.Allocate(request, host.allocate)
	requireCode(t, 14, err)
	assert.ErrorContains(t, err, "allocate cache 1: the pool is empty")

	_, err = n.Allocate(request, func(layout Layout) (memory.Buffer, error) {
		layout.Bytes++
		data, err := host.allocate(layout)
		return data.Slice(1, 8), err
	})
	assert.ErrorContains(t, err, "not aligned to 512")
	assert.Zero(t, host.out+n.Stats().Caches+n.Stats().Keys)
}

func copying(source, destination int64, sourceRow, row uint32, offset uint64, size int64, pairs ...uint64) []byte {
	return pack(source, destination, sourceRow, row, offset, size, count(pairs)/2, pairs)
}

func TestCopy(t *testing.T) {
	n := loneNode(t)
	source := n.make(allocation{id: 1, tensors: 2, shape: []int64{2, 4}})
	destination := n.make(allocation{id: 2, tensors: 2, shape: []int64{3, 6}})
	n.make(allocation{id: 3, tensors: 1, shape: []int64{2, 4}})
	want := destination.snapshot()
	for _, tt := range []struct {
		name    string
		request []byte
		want    link.Code
	}{
		{"unknown source", copying(9, 2, 0, 0, 0, -1), 2},
		{"unknown destination", copying(1, 9, 0, 0, 0, -1), 2},
		{"unequal tensor counts", copying(3, 2, 0, 0, 0, -1), 5},
		{"source row", copying(1, 2, 2, 0, 0, -1), 5},
		{"destination row", copying(1, 2, 0, 3, 0, -1), 5},
		{"offset at the end", copying(1, 2, 0, 0, 4, -1), 5},
		{"offset that wraps", copying(1, 2, 0, 0, none, 2), 5},
		{"size past the source row", copying(1, 2, 0, 0, 1, 4), 5},
		{"rest that is longer than the destination row", copying(2, 1, 0, 0, 0, -1), 5},
		{"negative size", copying(1, 2, 0, 0, 0, -2), 5},
		{"blocks of an unknown cache", copying(1, 9, 0, 0, 0, 0, 0, 1), 2},
		{"a later block out of range", copying(1, 2, 0, 0, 0, 0, 0, 1, 1, 3), 5},
		{"a row onto itself", copying(2, 2, 1, 1, 0, -1), 0},
	} {
		assert.Equal(t, tt.want, CodeOf(n.Copy(tt.request)), tt.name)
		assert.Equal(t, want, destination.tensors, tt.name)
	}

	require.NoError(t, n.Copy(copying(1, 2, 1, 2, 1, -1)))
	require.NoError(t, n.Copy(copying(1, 2, 0, 0, 2, 1)))
	for i := range want {
		copy(want[i][13:], source.tensors[i][5:8])
		want[i][2] = source.tensors[i][2]
	}
	assert.Equal(t, want, destination.tensors)

	require.NoError(t, n.Copy(copying(99, 2, 99, 99, 99, -9, 0, 1, 1, 2)), "the other fields are ignored")
	for i := range want {
		assert.Equal(t, slices.Repeat(want[i][:6], 3), destination.tensors[i], "rows are copied in list order")
	}
}

func TestSwitchRole(t *testing.T) {
	prompt, decoder := linkedPair(t, "tcp")
	prompt.make(allocation{id: 1, tensors: 1})
	port := prompt.port()
	to := func(role Role) []byte { return pack(role, promptIP, uint32(0)) }

	requireCode(t, 5, prompt.SwitchRole(to(3)))
	requireCode(t, 5, prompt.SwitchRole(to(-1)))
	requireCode(t, 5, prompt.SwitchRole(pack(Prompt, promptIP, uint32(1<<16))))
	requireCode(t, 24, prompt.SwitchRole(to(Decoder)))
	requireCode(t, 24, decoder.SwitchRole(to(Prompt)))
	require.Equal(t, link.OK, decoder.linkRequest(unlinkOperator, port))

	require.NoError(t, prompt.SwitchRole(to(Mix)))
	assert.Empty(t, prompt.hub.Address())
	require.NoError(t, decoder.SwitchRole(to(Prompt)))
	assert.Equal(t, link.InvalidParameter, prompt.linkRequest(linkOperator, decoder.port()), "mix does not link")

	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	err = prompt.SwitchRole(pack(Prompt, promptIP, uint32(taken.Addr().(*net.TCPAddr).Port)))
	requireCode(t, 1001, err)
	assert.Equal(t, status.AlreadyExists, status.CodeOf(err))

	require.NoError(t, prompt.SwitchRole(to(Decoder)))
	assert.Equal(t, link.OK, prompt.linkRequest(linkOperator, decoder.port()))
	assert.True(t, prompt.has(1), "caches stay")
}
