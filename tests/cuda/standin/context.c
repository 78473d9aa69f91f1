/* Devices, their primary contexts, and each thread's stack of them. */
#include "standin.h"

#include <stdio.h>
#include <stdlib.h>

enum { STACK = 16 };

bool initialized, forked;

static struct CUctx_st {
  bool retained;
} contexts[DEVICES];

static _Thread_local CUcontext stack[STACK];
static _Thread_local int depth;

int current_device(void) { return depth ? (int)(stack[depth - 1] - contexts) : -1; }

CUcontext context_of(int device) { return &contexts[device]; }

static bool is_device(int device) { return device >= 0 && device < DEVICES; }

static bool is_context(CUcontext context) {
  for (int device = 0; device < DEVICES; device++) {
    if (context == &contexts[device]) return context->retained;
  }
  return false;
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
  forked = initialized;
  pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(before_fork, in_parent, in_child);
}

CUresult cuInit(unsigned flags) {
  ENTER(NOTHING);
  REQUIRE(flags == 0, INVALID_VALUE);
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  REQUIRE(!visible || *visible, NO_DEVICE);
  initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  ENTER(NOTHING);
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  ENTER(INIT);
  *count = DEVICES;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  ENTER(INIT);
  REQUIRE(is_device(ordinal), INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  ENTER(INIT);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(size > 0, INVALID_VALUE);
  snprintf(name, size, "Stand-in GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER(INIT);
  REQUIRE(is_device(device), INVALID_DEVICE);
  contexts[device].retained = true;
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER(INIT);
  REQUIRE(is_context(context), INVALID_CONTEXT);
  if (depth == STACK) violation("a thread has pushed %d contexts and popped none", STACK);
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  ENTER(CONTEXT);
  depth--;
  if (context) *context = stack[depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER(INIT);
  REQUIRE(!context || is_context(context), INVALID_CONTEXT);
  if (depth) depth--;
  if (context) stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  ENTER(CONTEXT | NO_CAPTURE);
  await_device(current_device());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  ENTER(CONTEXT);
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return CUDA_SUCCESS;
}
