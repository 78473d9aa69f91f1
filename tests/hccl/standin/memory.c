/* Global registration. It makes nothing faster here, but the books must balance. */
#include "standin.h"

enum { MAX_RANGES = 4096 };

typedef struct {
  void *start;
  uint64_t bytes;
  int references;
} range;

static range ranges[MAX_RANGES];
static int range_count;

static range *find_range(const void *start) {
  for (range *r = ranges; r < ranges + range_count; r++) {
    if (r->start == start) return r;
  }
  return NULL;
}

HcclResult HcclRegisterGlobalMemory(void *start, uint64_t bytes) {
  if (!start || !bytes) return misuse("null_pointer", HCCL_E_PTR);
  HcclResult result = (HcclResult)scripted("register", 0, 0);
  if (result) return result;
  pthread_mutex_lock(&standin_lock);
  range *r = find_range(start);
  if (r && r->bytes == bytes) {
    r->references++;
  } else if (r) {
    result = misuse("memory_registered_with_two_sizes", HCCL_E_PARA);
  } else if (range_count == MAX_RANGES) {
    result = HCCL_E_MEMORY;
  } else {
    ranges[range_count++] = (range){start, bytes, 1};
  }
  pthread_mutex_unlock(&standin_lock);
  return result;
}

HcclResult HcclUnregisterGlobalMemory(void *start) {
  pthread_mutex_lock(&standin_lock);
  range *r = find_range(start);
  if (r && --r->references == 0) *r = ranges[--range_count];
  pthread_mutex_unlock(&standin_lock);
  return r ? HCCL_SUCCESS : misuse("unknown_memory", HCCL_E_PARA);
}

void describe_memory(char *text, size_t capacity, size_t *used) {
  for (range *r = ranges; r < ranges + range_count; r++) {
    append_line(text, capacity, used, "registered %llu", (unsigned long long)r->bytes);
  }
}
