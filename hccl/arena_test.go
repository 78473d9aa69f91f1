package hccl

import (
	"bytes"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/memory"
	"podlink/engine/status"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

func (s side) registeredBytes() (total int) {
	state := s.device.State()
	for _, size := range slices.Concat(state["registered"], state["used"], state["leftover"]) {
		total += testkit.Must(strconv.Atoi(size))
	}
	return total
}

func TestAllocationsAreAlignedZeroedAndApart(t *testing.T) {
	s := newSide(t, hccltest.Solo, Config{})
	rapid.Check(t, func(t *rapid.T) {
		held := map[byte]memory.Buffer{}
		free := func(id byte) {
			require.Equal(t, held[id].Len(), bytes.Count(held[id].Bytes(), []byte{id}))
			held[id].Release()
			delete(held, id)
		}
		for _, id := range rapid.SliceOfN(rapid.ByteRange(1, 12), 0, 60).Draw(t, "ids") {
			if _, taken := held[id]; taken {
				free(id)
				continue
			}
			held[id] = testkit.Must(s.Allocate(rapid.IntRange(1, leastAreaBytes/4).Draw(t, "size")))
			data := held[id].Bytes()
			require.Zero(t, startOf(data)%Alignment)
			require.Equal(t, len(data), bytes.Count(data, []byte{0}))
			copy(data, bytes.Repeat([]byte{id}, len(data)))
		}
		for id := range held {
			free(id)
		}
	})
	for _, size := range []int{-1, 0, memory.MaxBytes + 1} {
		testkit.RequireCode(t, status.ResourceExhausted, testkit.ErrOf(s.Allocate(size)))
	}
}

func TestMemoryThatWasScatteredIntoIsReusedAndStaysBounded(t *testing.T) {
	m := newMover(t, connect(t, Config{}))
	const largest = 16 << 20
	for size := leastAreaBytes; size <= largest; size += leastAreaBytes {
		buffer := testkit.Must(m.server.Allocate(size))
		m.move(testkit.RandomBytes(1000), buffer.Bytes()[:1000], 2)
		buffer.Release()
	}
	assert.EqualValues(t, largest/leastAreaBytes, m.server.Stats()["HcclRawImrecvScatter"].Count)
	assert.Less(t, m.server.registeredBytes(), 7*largest)
	m.server.Close()
	assert.Empty(t, m.server.device.State()["leftover"], "it stays registered")
}

func TestAreaThatIsJustTooSmallIsFollowedByOneWithRoomToGrow(t *testing.T) {
	const size = 4 << 30
	outgrown := arena{areas: []*area{{gaps: []gap{{0, size}}}}}
	_, areaBytes := outgrown.take(size + 1)
	assert.Equal(t, 5<<30, areaBytes)
}

func TestMemoryThatTheVendorHasLetGoIsUnmapped(t *testing.T) {
	m := newMover(t, connect(t, Config{}))
	buffer := testkit.Must(m.server.Allocate(maxIdleBytes + 1))
	m.move(testkit.RandomBytes(1000), buffer.Bytes()[:1000], 1)
	mapped := memory.CurrentUsage().MappedBytes
	buffer.Release()
	assert.Less(t, m.server.registeredBytes(), maxIdleBytes)
	assert.Less(t, memory.CurrentUsage().MappedBytes, mapped-maxIdleBytes/2)
}
