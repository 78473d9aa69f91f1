/* A stand-in for NVIDIA's driver, with two devices and no GPU. It checks a client's calls and
 * logic, and says nothing of the real driver's speed.
 *
 * It is stricter than the driver. Misuse that a GPU would hide, or punish only now and then, is a
 * violation: one line on stderr, and an abort. These variables of the environment are read:
 *
 *   CUDA_VISIBLE_DEVICES     if empty, cuInit returns CUDA_ERROR_NO_DEVICE
 *   CUDA_STANDIN_VIOLATIONS  a file that also gets that line, so that a child's is not missed */
#ifndef STANDIN_H
#define STANDIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <pthread.h>
#include <sys/types.h>

#pragma GCC visibility push(default)
#include <cuda.h>

/* The controls, which concern this process alone. A name is a symbol, such as "cuMemAlloc_v2". */

/* How often a function has been called, or -1 if there is no such function. */
int64_t standin_calls(const char *name);
/* Makes a function's next `count` calls return `code` and do nothing. Returns -1 as above. */
int64_t standin_fail(const char *name, int code, int64_t count);
/* Holds back all work on a device's streams, except its default one. Returns once no copy runs. */
void standin_stall(int device);
void standin_resume(int device);
/* Ends all stalls and failures. */
void standin_reset(void);
/* What has not been given back. An allocation counts as an import each time that it is opened. */
int64_t standin_events(void);
int64_t standin_pinned_bytes(void);
int64_t standin_imports(void);
/* The waits on events without blocking sync, which would each keep a core busy. */
int64_t standin_spinning_waits(void);
#pragma GCC visibility pop

enum { DEVICES = 2, ANY_DEVICE = -1 };

/* calls.c */

/* One lock guards everything. Only waits, host functions and the moving of bytes let go of it. */
extern pthread_mutex_t lock;

enum Needs {
  NOTHING = 0,
  INIT = 1,
  CONTEXT = 2 | INIT,
  NO_CAPTURE = 4 | INIT, /* the call would spoil a graph that is being captured */
};

int take_lock(void);
void drop_lock(int *unused);
CUresult admit(const char *name, enum Needs needs);
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *zeroed(size_t size);

/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(drop_lock), unused)) int locked = take_lock()
#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
/* Opens each of the driver's functions. */
#define ENTER(needs)                         \
  LOCKED;                                    \
  CUresult refusal = admit(__func__, needs); \
  if (refusal != CUDA_SUCCESS) return refusal

/* context.c */

extern bool initialized, forked;
/* The device of this thread's context, or -1. */
int current_device(void);
CUcontext context_of(int device);

/* memory.c */

typedef struct Block {
  enum { PLAIN, POOLED, IMPORTED, PINNED } kind;
  CUdeviceptr address;
  size_t size;
  char *bytes;
  int device;
  int file; /* holds the bytes, unless they are pinned */
  ino_t inode;
  int opened;   /* of an import */
  bool leaving; /* freed, but not yet unmapped */
} Block;

/* Maps a file at a new device address of the current context. Returns NULL if there is no room. */
Block *map_block(int kind, int file, size_t size);
/* The block that holds the whole range, or NULL. */
Block *block_at(CUdeviceptr address, size_t size);
Block *imported_block(ino_t inode, int device);
/* Like the driver, waits for all the work that is queued. None of it may touch the block. */
void free_block(Block *block);

/* ipc.c */

#define MEMORY_FILE "cuda-standin"
void check_not_imported(const Block *block);

/* stream.c */

typedef struct Copy {
  CUdeviceptr to, from;
  uint64_t size;
} Copy;

typedef struct Work {
  void (*run)(const struct Work *); /* called with the lock; NULL only marks a place */
  const char *name;
  Copy copy;
  CUhostFn function;
  void *argument;
  int device;
  struct Work *next;
} Work;

struct CUstream_st {
  int device;
  bool destroyed, moving;
  uint64_t queued, done;
  Work *first, *last;
  pthread_cond_t wake;
  CUstreamCaptureStatus capture;
  CUstreamCaptureMode capture_mode;
  pthread_t capturer;
  CUstream next;
};

extern CUstream streams;
/* Turns a client's handle, which may name a default stream, into a stream. */
CUstream stream_of(CUstream handle);
void enqueue(CUstream stream, Work work);
/* Waits until a stream has done that many pieces of work. */
void await(CUstream stream, uint64_t count);
void await_device(int device);

/* capture.c */

/* Spoils the captures that forbid this thread an unsafe call, and tells whether there were any. */
bool spoil_captures(void);
/* Likewise for the capture of one stream, which nobody may wait for. */
bool spoil_capture(CUstream stream);

#endif
