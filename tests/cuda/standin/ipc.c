/* Memory of other processes. An importer opens the exporter's file through /proc, and holds a
 * record lock on it. The kernel drops that when the importer dies, and a fork does not inherit it.
 */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef union Handle {
  CUipcMemHandle opaque;
  struct {
    int64_t process, file;
    uint64_t inode, size;
  };
} Handle;

static int64_t imports;

void check_not_imported(const Block *block) {
  struct flock holder = {.l_type = F_WRLCK};
  if (fcntl(block->file, F_GETLK, &holder) == 0 && holder.l_type != F_UNLCK) {
    violation("%#llx is freed while process %d still imports it", block->address, holder.l_pid);
  }
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *result, CUdeviceptr address) {
  ENTER(CONTEXT);
  Block *block = block_at(address, 1);
  REQUIRE(block && block->kind == PLAIN && block->device == current_device(), INVALID_VALUE);
  Handle handle = {0};
  handle.process = getpid();
  handle.file = block->file;
  handle.inode = block->inode;
  handle.size = block->size;
  *result = handle.opaque;
  return CUDA_SUCCESS;
}

/* Returns the locked file of a handle, or -1 if that is stale or made up. */
static int open_exported(const Handle *handle) {
  static const char expected[] = "/memfd:" MEMORY_FILE " ";
  char path[64], target[sizeof expected] = "";
  snprintf(path, sizeof path, "/proc/%ld/fd/%ld", handle->process, handle->file);
  struct stat status;
  if (readlink(path, target, sizeof target - 1) < 0 || strcmp(target, expected) != 0 ||
      stat(path, &status) != 0 || status.st_ino != handle->inode ||
      (uint64_t)status.st_size != handle->size) {
    return -1;
  }
  /* Contexts share one descriptor, since closing any would drop the whole process's lock. */
  Block *twin = imported_block(handle->inode, ANY_DEVICE);
  int file = twin ? twin->file : open(path, O_RDWR | O_CLOEXEC);
  if (file >= 0 && fcntl(file, F_SETLK, &(struct flock){.l_type = F_RDLCK}) != 0) {
    violation("the stand-in cannot lock %s", path);
  }
  return file;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle opaque, unsigned flags) {
  ENTER(CONTEXT | NO_CAPTURE);
  Handle handle = {opaque};
  REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
  REQUIRE(handle.process != getpid(), INVALID_CONTEXT);
  Block *block = imported_block(handle.inode, current_device());
  if (!block) {
    int file = open_exported(&handle);
    REQUIRE(file >= 0, INVALID_HANDLE);
    block = map_block(IMPORTED, file, handle.size);
    if (!block) violation("the stand-in has no room to import %lu bytes", handle.size);
  }
  block->opened++;
  imports++;
  *address = block->address;
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ENTER(CONTEXT | NO_CAPTURE);
  Block *block = block_at(address, 1);
  REQUIRE(block && block->kind == IMPORTED && block->address == address, INVALID_VALUE);
  REQUIRE(block->device == current_device(), INVALID_CONTEXT);
  if (--block->opened == 0) free_block(block);
  imports--;
  return CUDA_SUCCESS;
}

int64_t standin_imports(void) {
  LOCKED;
  return imports;
}
