package respcache

import (
	"math/bits"

	"podlink/engine/internal/random"
)

const minSlots = 16

// table maps ids to pointers by linear probing. An entry is inserted and
// deleted for every call, and a built-in map would double the cost of that.
// Unlike one, it also shrinks after a burst.
type table[T any] struct {
	slots []slot[T] // a power of two, at most half full
	count int
	seed  uint64 // random, because peers choose the ids
}

type slot[T any] struct {
	id    int64
	value *T // nil in a free slot
}

func newTable[T any]() table[T] {
	return table[T]{slots: make([]slot[T], minSlots), seed: random.Uint64()}
}

func (t *table[T]) home(id int64) int {
	high, low := bits.Mul64(uint64(id)^t.seed, 0x9e3779b97f4a7c15)
	return int((high^low)>>24) & (len(t.slots) - 1)
}

// find returns the position of id, or the free one where it belongs.
func (t *table[T]) find(id int64) (position int, value *T) {
	position = t.home(id)
	for t.slots[position].value != nil && t.slots[position].id != id {
		position = (position + 1) & (len(t.slots) - 1)
	}
	return position, t.slots[position].value
}

// set stores value at the position that find has just returned for id.
func (t *table[T]) set(position int, id int64, value *T) {
	if t.slots[position].value == nil {
		t.count++
	}
	t.slots[position] = slot[T]{id, value}
	if t.count*2 > len(t.slots) {
		t.resize(len(t.slots) * 2)
	}
}

// delete frees the occupied position that find has just returned.
func (t *table[T]) delete(hole int) {
	mask := len(t.slots) - 1
	// Move back whatever probed past the hole, so that look-ups still reach it.
	for next := (hole + 1) & mask; t.slots[next].value != nil; next = (next + 1) & mask {
		if (next-t.home(t.slots[next].id))&mask >= (next-hole)&mask {
			t.slots[hole], hole = t.slots[next], next
		}
	}
	t.slots[hole] = slot[T]{}
	t.count--
	if len(t.slots) > shrinkAbove && t.count*16 < len(t.slots) {
		t.resize(len(t.slots) / 4)
	}
}

// shrinkAbove keeps ordinary swings in load from resizing a table back and forth.
const shrinkAbove = 4 * maxSpareEntries

func (t *table[T]) resize(slots int) {
	old := t.slots
	t.slots = make([]slot[T], slots)
	for _, s := range old {
		if s.value != nil {
			position, _ := t.find(s.id)
			t.slots[position] = s
		}
	}
}
