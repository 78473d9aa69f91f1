/* Accelerators: the kinds of memory, and the order of podlink's copies with the host's own work.
 *
 * A vendor's driver is loaded when its memory is first used. docs/gpu.md has the rules. */
#ifndef PODLINK_DEVICE_H
#define PODLINK_DEVICE_H

#include "podlink/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Where memory lies. A device's value is DLPack's. */
enum { PODLINK_DEVICE_HOST = 0, PODLINK_DEVICE_CUDA = 2 };

/* A CUstream or cudaStream_t of the memory's device. podlink touches the memory only once the work
 * that is on the stream at the time of the call has finished, and does not block the call for that.
 * NULL is the default stream. For host memory it is ignored. */
typedef void *PodlinkStream;

/* In place of a stream: the memory is ready now. */
#define PODLINK_NO_STREAM ((PodlinkStream)UINTPTR_MAX)

#ifdef __cplusplus
}
#endif

#endif
