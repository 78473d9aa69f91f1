/* The part of DLPack's ABI, version 1, that podlink uses. Hosts include the real dlpack.h. */
#ifndef PODLINK_CAPI_DLPACK_ABI_H
#define PODLINK_CAPI_DLPACK_ABI_H

#include <stdint.h>

enum { DLPACK_MAJOR = 1, DLPACK_MINOR = 1 };

/* The device types whose memory the CPU addresses directly. */
enum { DLPACK_CPU = 1, DLPACK_CUDA_HOST = 3, DLPACK_ROCM_HOST = 11 };

enum { DLPACK_READ_ONLY = 1 };

struct DLManagedTensorVersioned {
  uint32_t major, minor;
  uintptr_t manager_context;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  void *data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t kind, bits;
  uint16_t lanes;
  int64_t *shape;
  int64_t *strides; /* in items; NULL means row-major */
  uint64_t byte_offset;
};

/* The deleter of tensors that podlink gave out, whose manager_context is an owner. */
void podlink_delete_dlpack(struct DLManagedTensorVersioned *self);

#endif
