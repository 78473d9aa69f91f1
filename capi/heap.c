/* ThreadSanitizer counts a new mapping as a write by the thread that made it. The host reads Go's
 * heap, which any thread of the runtime may grow, so that too must be ordered with the host. */
#include <sys/mman.h>

#include "bridge.h"

void *__real_mmap(void *, size_t, int, int, int, off_t);

/* The linker sends this library's calls of mmap here, and none of the host's. */
void *__wrap_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
  void *mapped = __real_mmap(address, size, protection, flags, fd, offset);
  podlink_leave_host();
  return mapped;
}
