/* Copies and the copy kernel. Addresses are checked, and bytes read, only when the work runs. */
#include "standin.h"

#include <stdlib.h>
#include <string.h>

#define KERNEL "podlink_copy"
enum { KERNEL_THREADS = 256 };

/* A module and its one function. */
struct CUmod_st {
  int device;
  bool has_kernel;
};

/* Where the bytes of a range lie, if the work may touch it. */
static char *reach(const Work *work, CUdeviceptr address, uint64_t size) {
  Block *block = block_at(address, 1);
  if (!block) {
    violation("%s touches %#llx, which is neither device memory nor pinned", work->name, address);
  }
  if (!block_at(address, size)) {
    violation("%s of %lu bytes at %#llx leaves its allocation of %zu bytes at %#llx", work->name,
              size, address, block->size, block->address);
  }
  if (block->kind != PINNED && block->device != work->device) {
    violation("%s on device %d touches %#llx, which is memory of device %d", work->name,
              work->device, address, block->device);
  }
  return block->bytes + (address - block->address);
}

static void move(void *to, const void *from, size_t size) {
  pthread_mutex_unlock(&lock);
  memcpy(to, from, size);
  pthread_mutex_lock(&lock);
}

static void copy(const Work *work, Copy c) {
  if (c.size == 0) return;
  char *to = reach(work, c.to, c.size), *from = reach(work, c.from, c.size);
  if (c.to < c.from + c.size && c.from < c.to + c.size) {
    violation("%s of %lu bytes from %#llx to %#llx overlaps", work->name, c.size, c.from, c.to);
  }
  move(to, from, c.size);
}

static void run_copy(const Work *work) { copy(work, work->copy); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER(CONTEXT);
  enqueue(stream_of(stream), (Work){.run = run_copy, .name = __func__, .copy = {to, from, size}});
  return CUDA_SUCCESS;
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *starts, size_t attribute_count,
                            CUstream handle) {
  ENTER(CONTEXT);
  REQUIRE(handle && handle != CU_STREAM_LEGACY, INVALID_VALUE);
  REQUIRE(attribute_count > 0 && attribute_count <= count && starts[0] == 0, INVALID_VALUE);
  for (size_t i = 0; i < attribute_count; i++) {
    CUmemcpySrcAccessOrder order = attributes[i].srcAccessOrder;
    REQUIRE(order != CU_MEMCPY_SRC_ACCESS_ORDER_INVALID, INVALID_VALUE);
    REQUIRE(order == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, NOT_SUPPORTED);
    REQUIRE(starts[i] < count && (i == 0 || starts[i] > starts[i - 1]), INVALID_VALUE);
  }
  for (size_t i = 0; i < count; i++) REQUIRE(sizes[i] > 0, INVALID_VALUE);
  CUstream stream = stream_of(handle);
  /* A batch has no order, so it runs backwards. */
  while (count--) {
    enqueue(
        stream,
        (Work){.run = run_copy, .name = __func__, .copy = {to[count], from[count], sizes[count]}});
  }
  return CUDA_SUCCESS;
}

static void run_upload(const Work *work) {
  move(reach(work, work->copy.to, work->copy.size), work->argument, work->copy.size);
}

static void run_download(const Work *work) {
  move(work->argument, reach(work, work->copy.from, work->copy.size), work->copy.size);
}

static CUresult run_and_wait(Work work) {
  if (work.copy.size == 0) return CUDA_SUCCESS;
  CUstream stream = stream_of(NULL);
  enqueue(stream, work);
  await(stream, stream->queued);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  ENTER(CONTEXT);
  return run_and_wait(
      (Work){.run = run_upload, .name = __func__, .copy = {to, 0, size}, .argument = (void *)from});
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  ENTER(CONTEXT);
  return run_and_wait(
      (Work){.run = run_download, .name = __func__, .copy = {0, from, size}, .argument = to});
}

static void run_fill(const Work *work) {
  memset(reach(work, work->copy.to, work->copy.size), (int)work->copy.from, work->copy.size);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
  ENTER(CONTEXT);
  if (size == 0) return CUDA_SUCCESS;
  enqueue(stream_of(stream), (Work){.run = run_fill, .name = __func__, .copy = {to, byte, size}});
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  ENTER(CONTEXT | NO_CAPTURE);
  REQUIRE(strstr(image, ".version "), INVALID_IMAGE);
  *module = zeroed(sizeof **module);
  (*module)->device = current_device();
  (*module)->has_kernel = strstr(image, ".entry " KERNEL "(");
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  ENTER(CONTEXT);
  REQUIRE(module, INVALID_HANDLE);
  REQUIRE(module->has_kernel && strcmp(name, KERNEL) == 0, NOT_FOUND);
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

/* Thread blocks have no order, so they run backwards. */
static void run_kernel(const Work *work) {
  CUdeviceptr address = work->copy.from;
  if (address % 8) violation(KERNEL " has a misaligned table at %#llx", address);
  const Copy *table = (const Copy *)reach(work, address, work->copy.size);
  for (size_t i = work->copy.size / sizeof *table; i--;) {
    if (table[i].size >> 31) violation(KERNEL " cannot copy %lu bytes in one entry", table[i].size);
    copy(work, table[i]);
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream handle, void **parameters, void **extra) {
  ENTER(CONTEXT);
  CUstream stream = stream_of(handle);
  REQUIRE(function && ((CUmodule)function)->device == current_device(), INVALID_HANDLE);
  REQUIRE(stream->device == current_device(), INVALID_HANDLE);
  REQUIRE(grid_x > 0 && grid_x <= INT32_MAX && grid_y == 1 && grid_z == 1, INVALID_VALUE);
  REQUIRE(block_x == KERNEL_THREADS && block_y == 1 && block_z == 1, INVALID_VALUE);
  REQUIRE(parameters && !extra, INVALID_VALUE);
  Copy table = {.from = *(CUdeviceptr *)parameters[0], .size = grid_x * sizeof(Copy)};
  enqueue(stream, (Work){.run = run_kernel, .name = KERNEL, .copy = table});
  return CUDA_SUCCESS;
}
