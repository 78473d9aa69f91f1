package taskrunner

// deque is a ring that grows. The zero value is empty.
type deque[T any] struct {
	items       []T // its length is a power of two
	head, count int
}

func (d *deque[T]) at(i int) *T { return &d.items[(d.head+i)&(len(d.items)-1)] }

// addBack returns a new last item, which is zero.
func (d *deque[T]) addBack() *T {
	d.makeRoom()
	d.count++
	return d.at(d.count - 1)
}

func (d *deque[T]) pushFront(item T) {
	d.makeRoom()
	d.head = (d.head - 1) & (len(d.items) - 1)
	d.items[d.head] = item
	d.count++
}

func (d *deque[T]) dropFront() {
	var zero T
	d.items[d.head] = zero
	d.head = (d.head + 1) & (len(d.items) - 1)
	d.count--
}

func (d *deque[T]) popBack() (item T) {
	d.count--
	item, *d.at(d.count) = *d.at(d.count), item
	return item
}

func (d *deque[T]) makeRoom() {
	if d.count < len(d.items) {
		return
	}
	items := make([]T, max(8, 2*d.count))
	n := copy(items, d.items[d.head:])
	copy(items[n:], d.items[:d.head])
	d.items, d.head = items, 0
}
