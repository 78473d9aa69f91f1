/* The way into every function: look-up, counting, scripted failures and preconditions. */
#include "standin.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* cuda.h defines a plain name as its newest version, so expanding it gives the symbol. */
#define QUOTE(symbol) #symbol
#define FUNCTION(name) {.plain = #name, .symbol = QUOTE(name), .address = (void *)name}

static struct Function {
  const char *plain, *symbol;
  void *address;
  int64_t calls, failures;
  CUresult failure;
} functions[] = {
    FUNCTION(cuCtxGetStreamPriorityRange),
    FUNCTION(cuCtxPopCurrent),
    FUNCTION(cuCtxPushCurrent),
    FUNCTION(cuCtxSetCurrent),
    FUNCTION(cuCtxSynchronize),
    FUNCTION(cuDeviceGet),
    FUNCTION(cuDeviceGetCount),
    FUNCTION(cuDeviceGetName),
    FUNCTION(cuDevicePrimaryCtxRetain),
    FUNCTION(cuDriverGetVersion),
    FUNCTION(cuEventCreate),
    FUNCTION(cuEventDestroy),
    FUNCTION(cuEventQuery),
    FUNCTION(cuEventRecord),
    FUNCTION(cuEventSynchronize),
    FUNCTION(cuGetErrorName),
    FUNCTION(cuGetProcAddress),
    FUNCTION(cuGraphDestroy),
    FUNCTION(cuInit),
    FUNCTION(cuIpcCloseMemHandle),
    FUNCTION(cuIpcGetMemHandle),
    FUNCTION(cuIpcOpenMemHandle),
    FUNCTION(cuLaunchHostFunc),
    FUNCTION(cuLaunchKernel),
    FUNCTION(cuMemAlloc),
    FUNCTION(cuMemAllocAsync),
    FUNCTION(cuMemFree),
    FUNCTION(cuMemFreeAsync),
    FUNCTION(cuMemFreeHost),
    FUNCTION(cuMemGetAddressRange),
    FUNCTION(cuMemHostAlloc),
    FUNCTION(cuMemcpyAsync),
    FUNCTION(cuMemcpyBatchAsync),
    FUNCTION(cuMemcpyDtoH),
    FUNCTION(cuMemcpyHtoD),
    FUNCTION(cuMemsetD8Async),
    FUNCTION(cuModuleGetFunction),
    FUNCTION(cuModuleLoadData),
    FUNCTION(cuPointerGetAttribute),
    FUNCTION(cuStreamBeginCapture),
    FUNCTION(cuStreamCreate),
    FUNCTION(cuStreamCreateWithPriority),
    FUNCTION(cuStreamDestroy),
    FUNCTION(cuStreamEndCapture),
    FUNCTION(cuStreamIsCapturing),
    FUNCTION(cuStreamQuery),
    FUNCTION(cuStreamSynchronize),
    FUNCTION(cuThreadExchangeStreamCaptureMode),
    {0},
};

static struct Function *function_of(const char *symbol) {
  for (struct Function *f = functions; f->symbol; f++) {
    if (strcmp(f->symbol, symbol) == 0) return f;
  }
  return NULL;
}

int take_lock(void) { return pthread_mutex_lock(&lock); }

void drop_lock(int *) { pthread_mutex_unlock(&lock); }

CUresult admit(const char *name, enum Needs needs) {
  struct Function *f = function_of(name);
  f->calls++;
  REQUIRE(!forked, NOT_INITIALIZED);
  if (f->failures > 0) {
    f->failures--;
    return f->failure;
  }
  if (needs & INIT) REQUIRE(initialized, NOT_INITIALIZED);
  if ((needs & CONTEXT) == CONTEXT) REQUIRE(current_device() >= 0, INVALID_CONTEXT);
  if ((needs & NO_CAPTURE) == NO_CAPTURE) REQUIRE(!spoil_captures(), STREAM_CAPTURE_UNSUPPORTED);
  return CUDA_SUCCESS;
}

void violation(const char *format, ...) {
  char text[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  const char *path = getenv("CUDA_STANDIN_VIOLATIONS");
  if (path) dprintf(open(path, O_WRONLY | O_APPEND | O_CREAT, 0600), "%s\n", text);
  dprintf(2, "CUDA stand-in: violation: %s\n", text);
  abort();
}

void *zeroed(size_t size) {
  void *memory = calloc(1, size);
  if (!memory) violation("the stand-in is out of memory");
  return memory;
}

CUresult cuGetProcAddress(const char *symbol, void **address, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
  ENTER(NOTHING);
  struct Function *f = functions;
  while (f->plain && strcmp(f->plain, symbol) != 0) f++;
  *address = f->address;
  if (status)
    *status = f->plain ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  ENTER(NOTHING);
#define NAME(code)       \
  if (error == code) {   \
    *name = #code;       \
    return CUDA_SUCCESS; \
  }
#include "errors.inc" /* every result in cuda.h, listed by the build */
  *name = NULL;
  return CUDA_ERROR_INVALID_VALUE;
}

int64_t standin_calls(const char *name) {
  LOCKED;
  struct Function *f = function_of(name);
  return f ? f->calls : -1;
}

int64_t standin_fail(const char *name, int code, int64_t count) {
  LOCKED;
  struct Function *f = function_of(name);
  if (!f) return -1;
  f->failure = code;
  f->failures = count;
  return 0;
}

void standin_reset(void) {
  for (int device = 0; device < DEVICES; device++) standin_resume(device);
  LOCKED;
  for (struct Function *f = functions; f->symbol; f++) f->failures = 0;
}
