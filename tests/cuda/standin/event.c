/* Events: places in a stream's queue. */
#include "standin.h"

/* An event is never freed, so that a stale handle is recognized. */
struct CUevent_st {
  CUevent self; /* NULL once destroyed */
  int device;
  bool blocking, captured;
  CUstream stream; /* NULL until recorded */
  uint64_t place;
};

static int64_t events, spinning_waits;

static void check(CUevent event) {
  if (!event || event->self != event) violation("%p is not an event", (void *)event);
}

CUresult cuEventCreate(CUevent *result, unsigned flags) {
  ENTER(CONTEXT);
  REQUIRE(!(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)), INVALID_VALUE);
  CUevent event = zeroed(sizeof *event);
  event->self = event;
  event->device = current_device();
  event->blocking = flags & CU_EVENT_BLOCKING_SYNC;
  events++;
  *result = event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  ENTER(CONTEXT);
  check(event);
  CUstream stream = stream_of(handle);
  REQUIRE(stream->device == event->device, INVALID_HANDLE);
  enqueue(stream, (Work){0});
  event->stream = stream;
  event->place = stream->queued;
  event->captured = stream->capture;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  ENTER(NO_CAPTURE);
  check(event);
  REQUIRE(!event->captured, CAPTURED_EVENT);
  REQUIRE(!event->stream || event->stream->done >= event->place, NOT_READY);
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER(CONTEXT | NO_CAPTURE);
  check(event);
  REQUIRE(!event->captured, CAPTURED_EVENT);
  if (!event->blocking) spinning_waits++;
  if (event->stream) await(event->stream, event->place);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER(CONTEXT);
  check(event);
  event->self = NULL;
  events--;
  return CUDA_SUCCESS;
}

int64_t standin_events(void) {
  LOCKED;
  return events;
}

int64_t standin_spinning_waits(void) {
  LOCKED;
  return spinning_waits;
}
