package main

/*
#include "bridge.h"
#include "podlink/source.h"

// The outputs of get_next, in memory that the collector does not look into.
typedef struct {
  PodlinkBatch element;
  bool end_of_sequence;
  PodlinkError error;
} Pull;

// ThreadSanitizer counts malloc and free as writes, so they too must be ordered with the host.
static inline Pull *newPull(void) {
  Pull *pull;
  CALL_HOST(pull = malloc(sizeof *pull));
  return pull;
}

static inline void freePull(Pull *pull) { CALL_HOST(free(pull)); }

static inline PodlinkCode callGetNext(PodlinkCode (*get_next)(void *, PodlinkBatch *, bool *, PodlinkError *), uintptr_t context, Pull *pull) {
  PodlinkCode code;
  pull->element = (PodlinkBatch){0};
  pull->end_of_sequence = false;
  pull->error.type[0] = pull->error.message[0] = '\0';
  CALL_HOST(code = get_next((void *)context, &pull->element, &pull->end_of_sequence, &pull->error));
  if (code != PODLINK_OK && !pull->error.message[0]) PodlinkErrorSet(&pull->error, code, "the source's get_next failed");
  return pull->error.code = code;
}

static inline void callWithContext(void (*function)(void *), uintptr_t context) {
  if (function) CALL_HOST(function((void *)context));
}
*/
import "C"

import (
	"context"
	"unsafe"

	"podlink/engine/cores"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
)

// hostIterator is a PodlinkIterator as a taskrunner.Iterator.
type hostIterator struct {
	getNext, cancel, destroy *[0]byte
	context                  C.uintptr_t
	source                   *taskrunner.Source // the one that pulls from it
	room                     tensorRoom

	// Set by the first Next.
	pull       *C.Pull
	stopCancel func() bool
	cancelled  chan struct{}
}

func importIterator(table *C.PodlinkIterator) *hostIterator {
	sizedInput(&table, "iterator")
	return &hostIterator{
		getNext: required(table.get_next, "the iterator's get_next"), cancel: table.cancel, destroy: table.destroy,
		context: hostContext(&table.context), room: tensorRoom{spare: maxSpareTensors},
	}
}

func (it *hostIterator) Next(ctx context.Context) (element tensor.Batch, err error) {
	if it.pull == nil {
		if it.pull = C.newPull(); it.pull == nil {
			return element, status.Errorf(status.ResourceExhausted, "call the source's get_next: out of memory")
		}
		it.forwardCancellation(ctx)
	}
	if err := cores.BorrowThread(ctx); err != nil {
		return element, status.Annotate(err, "call the source's get_next")
	}
	code := C.callGetNext(it.getNext, it.context, it.pull)
	cores.ReturnThread()
	switch {
	case code != C.PODLINK_OK:
		return element, importError(&it.pull.error)
	case bool(it.pull.end_of_sequence):
		return element, taskrunner.ErrEnd
	}
	err = attempt(func() error {
		takeBatches(unsafe.Slice(&element, 1), unsafe.Slice(&it.pull.element, 1), it.source.Pool(), &it.room)
		return nil
	})
	if err != nil {
		return tensor.Batch{}, status.Annotate(err, "take an element from the source's get_next")
	}
	return element, nil
}

func (it *hostIterator) forwardCancellation(ctx context.Context) {
	it.cancelled = make(chan struct{})
	it.stopCancel = context.AfterFunc(ctx, func() {
		defer close(it.cancelled)
		callWithContext(it.cancel, it.context)
	})
}

func (it *hostIterator) Close() {
	if it.pull != nil {
		if !it.stopCancel() {
			<-it.cancelled
		}
		C.freePull(it.pull)
	}
	callWithContext(it.destroy, it.context)
}

// callWithContext calls one of the host's functions, unless it is NULL.
func callWithContext(function *[0]byte, context C.uintptr_t) { C.callWithContext(function, context) }
