/* Streams. Each has a thread that starts late, so that a client which does not wait sees old bytes.
 */
#include "standin.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { LATE_MICROSECONDS = 300 };

/* A stream is never freed, so that events and stale handles can still point at it. */
CUstream streams;

static CUstream defaults[DEVICES];
static _Thread_local CUstream thread_defaults[DEVICES];
static bool stalled[DEVICES];
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

static bool is_stalled(CUstream stream) {
  return stalled[stream->device] && stream != defaults[stream->device];
}

static void run_host_function(const Work *work) {
  pthread_mutex_unlock(&lock);
  work->function(work->argument);
  pthread_mutex_lock(&lock);
}

static void run_first(CUstream stream) {
  Work *work = stream->first;
  stream->first = work->next;
  stream->moving = work->run != run_host_function;
  if (work->run) work->run(work);
  stream->moving = false;
  stream->done++;
  free(work);
  pthread_cond_broadcast(&progress);
}

static void *serve(void *argument) {
  CUstream stream = argument;
  LOCKED;
  while (stream->first || !stream->destroyed) {
    if (!stream->first || is_stalled(stream)) {
      pthread_cond_wait(&stream->wake, &lock);
      continue;
    }
    uint64_t due = stream->queued;
    pthread_mutex_unlock(&lock);
    usleep(LATE_MICROSECONDS);
    pthread_mutex_lock(&lock);
    while (stream->done < due && !is_stalled(stream)) run_first(stream);
  }
  return NULL;
}

static CUstream new_stream(void) {
  CUstream stream = zeroed(sizeof *stream);
  stream->device = current_device();
  pthread_cond_init(&stream->wake, NULL);
  stream->next = streams;
  streams = stream;

  /* A signal would cut short a host function that waits. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  if (pthread_create(&thread, NULL, serve, stream) != 0) violation("no thread for another stream");
  pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return stream;
}

CUstream stream_of(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    CUstream *slot =
        &(handle == CU_STREAM_PER_THREAD ? thread_defaults : defaults)[current_device()];
    if (!*slot) *slot = new_stream();
    return *slot;
  }
  for (CUstream stream = streams; stream; stream = stream->next) {
    if (stream == handle && !stream->destroyed) return stream;
  }
  violation("%p is not a stream", (void *)handle); /* the driver would follow the pointer */
}

void enqueue(CUstream stream, Work work) {
  if (stream->capture) return; /* it would go into the graph */
  Work *added = zeroed(sizeof work);
  *added = work;
  added->device = stream->device;
  *(stream->first ? &stream->last->next : &stream->first) = added;
  stream->last = added;
  stream->queued++;
  pthread_cond_signal(&stream->wake);
}

void await(CUstream stream, uint64_t count) {
  while (stream->done < count) pthread_cond_wait(&progress, &lock);
}

void await_device(int device) {
  for (CUstream stream = streams; stream; stream = stream->next) {
    if (device == ANY_DEVICE || stream->device == device) await(stream, stream->queued);
  }
}

static CUresult create(CUstream *stream, unsigned flags) {
  /* A blocking stream would wait for the default one, which is not imitated. */
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, NOT_SUPPORTED);
  *stream = new_stream();
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  ENTER(CONTEXT);
  return create(stream, flags);
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
  ENTER(CONTEXT);
  return create(stream, flags);
}

CUresult cuStreamDestroy(CUstream handle) {
  ENTER(CONTEXT);
  REQUIRE(stream_of(handle) == handle, INVALID_HANDLE);
  handle->destroyed = true;
  pthread_cond_signal(&handle->wake);
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle) {
  ENTER(CONTEXT | NO_CAPTURE);
  CUstream stream = stream_of(handle);
  REQUIRE(!spoil_capture(stream), STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(stream->done == stream->queued, NOT_READY);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
  ENTER(CONTEXT | NO_CAPTURE);
  CUstream stream = stream_of(handle);
  REQUIRE(!spoil_capture(stream), STREAM_CAPTURE_UNSUPPORTED);
  await(stream, stream->queued);
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  ENTER(CONTEXT);
  REQUIRE(function, INVALID_VALUE);
  enqueue(stream_of(stream),
          (Work){.run = run_host_function, .function = function, .argument = argument});
  return CUDA_SUCCESS;
}

static void set_stalled(int device, bool value) {
  if (device < 0 || device >= DEVICES)
    violation("there is no device %d to stall or resume", device);
  stalled[device] = value;
}

void standin_stall(int device) {
  LOCKED;
  set_stalled(device, true);
  for (CUstream stream = streams; stream; stream = stream->next) {
    while (stream->moving && is_stalled(stream)) pthread_cond_wait(&progress, &lock);
  }
}

void standin_resume(int device) {
  LOCKED;
  set_stalled(device, false);
  for (CUstream stream = streams; stream; stream = stream->next) pthread_cond_signal(&stream->wake);
}
