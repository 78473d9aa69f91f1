package feed

import (
	"podlink/engine/memory"
	"podlink/engine/taskrunner"
	"podlink/engine/wire"
)

// A reader that does not take columns gets them expanded. Such a batch travels
// alone, since it may then have all the tensors that a delivery can.

func (s *subscription) fitting(elements []taskrunner.Element, stride, appetite int) int {
	n := fitting(elements, stride, appetite)
	for i := 0; i < n && !s.session.TakesColumns(); i++ {
		if elements[i*stride].HasColumns() {
			return max(i, 1)
		}
	}
	return n
}

func (s *subscription) pack(w *wire.Writer, elements []taskrunner.Element) ([]memory.Buffer, error) {
	if len(elements) == 1 && !s.session.TakesColumns() && elements[0].HasColumns() {
		expanded, err := elements[0].ExpandColumns()
		if err != nil {
			return nil, err
		}
		defer expanded.Release()
		elements = []taskrunner.Element{{Batch: expanded}}
	}
	return pack(w, elements, s.feed.pool)
}
