/* Allocations. A device address faults if the host touches it; its bytes are mapped elsewhere. */
#include "standin.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* As on a GPU, allocations touch each other, and a freed address is soon used again. */
enum { ALIGNMENT = 512, MAX_BLOCKS = 1 << 16, GARBAGE = 0xCD };
static const size_t ARENA = 32ULL << 30, LARGEST = 4ULL << 30;

static CUdeviceptr arena;
static Block *blocks[MAX_BLOCKS]; /* by address */
static size_t count;
static int64_t pinned_bytes;

/* How many blocks start at or below an address. */
static size_t rank(CUdeviceptr address) {
  size_t low = 0, high = count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (blocks[middle]->address <= address) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

Block *block_at(CUdeviceptr address, size_t size) {
  size_t at = rank(address);
  if (at == 0) return NULL;
  Block *block = blocks[at - 1];
  size_t offset = address - block->address;
  return !block->leaving && offset < block->size && size <= block->size - offset ? block : NULL;
}

Block *imported_block(ino_t inode, int device) {
  for (size_t i = 0; i < count; i++) {
    Block *block = blocks[i];
    if (block->kind != IMPORTED || block->inode != inode) continue;
    if (device == ANY_DEVICE || (block->device == device && !block->leaving)) return block;
  }
  return NULL;
}

static Block *add(Block block) {
  if (count == MAX_BLOCKS) violation("there are %d allocations", MAX_BLOCKS);
  size_t at = rank(block.address);
  memmove(&blocks[at + 1], &blocks[at], (count++ - at) * sizeof *blocks);
  blocks[at] = zeroed(sizeof block);
  *blocks[at] = block;
  return blocks[at];
}

static void unmap(Block *block) {
  size_t at = rank(block->address);
  memmove(&blocks[at - 1], &blocks[at], (count-- - at) * sizeof *blocks);
  munmap(block->bytes, block->size);
  if (block->kind == PINNED) {
    pinned_bytes -= block->size;
  } else if (!imported_block(block->inode, ANY_DEVICE)) {
    close(block->file);
  }
  free(block);
}

void free_block(Block *block) {
  block->leaving = true;
  await_device(block->kind == PINNED ? ANY_DEVICE : block->device);
  unmap(block);
}

static CUdeviceptr first_gap(size_t size) {
  if (!arena) {
    void *range = mmap(NULL, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) return 0;
    arena = (CUdeviceptr)range;
  }
  CUdeviceptr gap = arena;
  for (size_t i = rank(arena - 1); i < count && blocks[i]->address < gap + size; i++) {
    gap = (blocks[i]->address + blocks[i]->size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  }
  return gap + size <= arena + ARENA ? gap : 0;
}

Block *map_block(int kind, int file, size_t size) {
  struct stat status;
  CUdeviceptr address = first_gap(size);
  if (!address || fstat(file, &status) != 0) return NULL;
  char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  if (bytes == MAP_FAILED) return NULL;
  return add((Block){.kind = kind,
                     .address = address,
                     .size = size,
                     .bytes = bytes,
                     .device = current_device(),
                     .file = file,
                     .inode = status.st_ino});
}

static CUresult allocate(int kind, CUdeviceptr *address, size_t size) {
  REQUIRE(size > 0, INVALID_VALUE);
  REQUIRE(size <= LARGEST, OUT_OF_MEMORY);
  int file = memfd_create(MEMORY_FILE, MFD_CLOEXEC);
  REQUIRE(file >= 0, OUT_OF_MEMORY);
  Block *block = ftruncate(file, size) == 0 ? map_block(kind, file, size) : NULL;
  if (!block) {
    close(file);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  memset(block->bytes, GARBAGE, size);
  *address = block->address;
  return CUDA_SUCCESS;
}

static Block *own_allocation(CUdeviceptr address) {
  Block *block = block_at(address, 1);
  bool own = block && block->address == address && (block->kind == PLAIN || block->kind == POOLED);
  return own ? block : NULL;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  ENTER(CONTEXT | NO_CAPTURE);
  return allocate(PLAIN, address, size);
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(CONTEXT | NO_CAPTURE);
  Block *block = own_allocation(address);
  REQUIRE(block, INVALID_VALUE);
  check_not_imported(block);
  free_block(block);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
  ENTER(CONTEXT);
  REQUIRE(stream_of(stream)->device == current_device(), INVALID_HANDLE);
  return allocate(POOLED, address, size);
}

static void run_free(const Work *work) {
  Block *block = own_allocation(work->copy.to);
  if (!block) violation("cuMemFreeAsync of %#llx, which is already free", work->copy.to);
  check_not_imported(block);
  unmap(block);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  ENTER(CONTEXT);
  REQUIRE(own_allocation(address), INVALID_VALUE);
  enqueue(stream_of(stream), (Work){.run = run_free, .copy.to = address});
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
  ENTER(CONTEXT | NO_CAPTURE);
  unsigned known =
      CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
  REQUIRE(size > 0 && !(flags & ~known), INVALID_VALUE);
  REQUIRE(size <= LARGEST, OUT_OF_MEMORY);
  char *bytes =
      mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  REQUIRE(bytes != MAP_FAILED, OUT_OF_MEMORY);
  *pointer = memset(bytes, GARBAGE, size);
  add((Block){.kind = PINNED,
              .address = (CUdeviceptr)bytes,
              .size = size,
              .bytes = bytes,
              .device = current_device()});
  pinned_bytes += size;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer) {
  ENTER(CONTEXT | NO_CAPTURE);
  Block *block = block_at((CUdeviceptr)pointer, 1);
  REQUIRE(block && block->kind == PINNED && block->bytes == pointer, INVALID_VALUE);
  free_block(block);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  ENTER(CONTEXT);
  Block *block = block_at(address, 1);
  REQUIRE(block, NOT_FOUND);
  if (base) *base = block->address;
  if (size) *size = block->size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER(INIT);
  Block *block = block_at(address, 1);
  REQUIRE(block, INVALID_VALUE);
  int *value = data;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *(CUcontext *)data = block->kind == POOLED ? NULL : context_of(block->device);
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *value = block->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *value = block->device;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      *value = block->kind == PLAIN;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      *value = 0;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

int64_t standin_pinned_bytes(void) {
  LOCKED;
  return pinned_bytes;
}
