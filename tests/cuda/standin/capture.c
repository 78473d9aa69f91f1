/* The capture of graphs: its states and what it forbids. The graphs themselves are empty. */
#include "standin.h"

#include <stdlib.h>

static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool spoil_capture(CUstream stream) {
  if (stream->capture) stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  return stream->capture;
}

static bool forbids_this_thread(CUstream stream) {
  if (pthread_equal(stream->capturer, pthread_self())) {
    return stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  }
  return stream->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
         thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

bool spoil_captures(void) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  bool any = false;
  for (CUstream stream = streams; stream; stream = stream->next) {
    if (stream->capture && forbids_this_thread(stream)) any = spoil_capture(stream);
  }
  return any;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  ENTER(INIT);
  REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
  CUstreamCaptureMode before = thread_mode;
  thread_mode = *mode;
  *mode = before;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  ENTER(CONTEXT);
  REQUIRE(handle && handle != CU_STREAM_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
  CUstream stream = stream_of(handle);
  REQUIRE(!stream->capture, ILLEGAL_STATE);
  stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  stream->capture_mode = mode;
  stream->capturer = pthread_self();
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  ENTER(CONTEXT);
  CUstream stream = stream_of(handle);
  REQUIRE(stream->capture, ILLEGAL_STATE);
  bool intact = stream->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
  *graph = intact ? zeroed(1) : NULL;
  REQUIRE(intact, STREAM_CAPTURE_INVALIDATED);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
  ENTER(CONTEXT);
  *status = stream_of(handle)->capture;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER(INIT);
  REQUIRE(graph, INVALID_VALUE);
  free(graph);
  return CUDA_SUCCESS;
}
