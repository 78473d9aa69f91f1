package cuda

import (
	"sync"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// markLists has the marks that each of the host's streams has yet to reach, in order. One
// goroutine for each stream waits for them, so that a thousand holds take one thread.
type markLists struct {
	mu       sync.Mutex
	byStream map[memory.DeviceStream][]pendingMark
}

type pendingMark struct {
	event uintptr
	reach func(error)
}

// Mark is as in memory.OrderedDevice. The stream is a CUstream of this GPU.
func (d *Device) Mark(stream memory.DeviceStream) (*memory.Mark, error) {
	var event uintptr
	err := d.inContext(func() (err error) {
		event, err = recordIfBusy(uintptr(stream))
		return err
	})
	if event == 0 {
		return nil, status.Annotate(err, "stream %#x of %s", stream, d)
	}
	mark, reach := memory.NewMark()
	if d.marks.add(stream, pendingMark{event, reach}) {
		go d.watch(stream)
	}
	return mark, nil
}

// recordIfBusy needs the context. It returns no event for a stream that is idle.
func recordIfBusy(stream uintptr) (event uintptr, _ error) {
	var capture int32
	if err := call(cuStreamIsCapturing, stream, uintptr(unsafe.Pointer(&capture))); err != nil {
		return 0, err
	}
	if capture != captureStatusNone {
		return 0, status.Errorf(status.FailedPrecondition, "it is capturing a CUDA graph, which podlink's copies cannot be part of")
	}
	if r := try(cuStreamQuery, stream); r != errorNotReady {
		return 0, r.of(cuStreamQuery)
	}
	event, err := newEvent()
	if err != nil {
		return 0, err
	}
	r := try(cuEventRecord, event, stream)
	if r == success {
		return event, nil
	}
	_ = try(cuEventDestroy, event)
	if r == errorInvalidHandle {
		return 0, status.Errorf(status.InvalidArgument, "it is a stream of another GPU or context")
	}
	return 0, r.of(cuEventRecord)
}

// newEvent needs the context. A thread that waits for this kind of event sleeps.
func newEvent() (event uintptr, _ error) {
	err := call(cuEventCreate, uintptr(unsafe.Pointer(&event)), eventBlockingSync|eventDisableTiming)
	return event, err
}

func (d *Device) watch(stream memory.DeviceStream) {
	for marks := d.marks.take(stream); len(marks) > 0; marks = d.marks.take(stream) {
		for _, m := range marks {
			d.await(m)
		}
	}
}

func (d *Device) await(m pendingMark) {
	defer status.Recover(m.reach)
	err := d.blocking(func() error {
		defer func() { _ = try(cuEventDestroy, m.event) }()
		return call(cuEventSynchronize, m.event)
	})
	m.reach(status.Annotate(err, "wait for earlier work on %s", d))
}

// add reports whether the stream needs a goroutine to watch it.
func (l *markLists) add(stream memory.DeviceStream, m pendingMark) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byStream == nil {
		l.byStream = map[memory.DeviceStream][]pendingMark{}
	}
	marks, watched := l.byStream[stream]
	l.byStream[stream] = append(marks, m)
	return !watched
}

// take returns the stream's marks. If there are none, its goroutine must end.
func (l *markLists) take(stream memory.DeviceStream) []pendingMark {
	l.mu.Lock()
	defer l.mu.Unlock()
	marks := l.byStream[stream]
	if l.byStream[stream] = nil; len(marks) == 0 {
		delete(l.byStream, stream)
	}
	return marks
}
