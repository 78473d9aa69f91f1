/* Tensors and batches: how they enter and leave the library, and DLPack.
 *
 * Into the library, each tensor says how its memory may be used:
 *
 *   owner set     Shared. The memory is the library's, which takes a reference of its own.
 *   release set   Lent. The library uses the memory in place, and calls release(release_context)
 *                 exactly once, on any thread, when it is done. That holds even if the call fails,
 *                 except in a forked child. Do not write to the memory until then.
 *   neither       Copied before the call returns.
 *
 * Out of the library, a tensor, batch or list has one `owner`, repeated in all its parts. Data and
 * descriptions alike stay valid until PodlinkRelease(owner), even after their source has closed.
 * A forked child keeps what the host held at the fork, whatever the parent does with it, and the
 * child's writes stay in the child. Only an allocated cache stays shared between the two. */
#ifndef PODLINK_TENSOR_H
#define PODLINK_TENSOR_H

#include "podlink/core.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PODLINK_MAX_RANK 64
#define PODLINK_MAX_BATCH_TENSORS 65536

/* Families of data types. The values are DLPack's type codes, except the last. */
enum {
  PODLINK_INT = 0,
  PODLINK_UINT = 1,
  PODLINK_FLOAT = 2,
  PODLINK_OPAQUE = 3, /* known only to the host's language */
  PODLINK_BFLOAT = 4,
  PODLINK_COMPLEX = 5,
  PODLINK_BOOL = 6,
  PODLINK_FLOAT8_E3M4 = 7,
  PODLINK_FLOAT8_E4M3 = 8,
  PODLINK_FLOAT8_E4M3B11FNUZ = 9,
  PODLINK_FLOAT8_E4M3FN = 10,
  PODLINK_FLOAT8_E4M3FNUZ = 11,
  PODLINK_FLOAT8_E5M2 = 12,
  PODLINK_FLOAT8_E5M2FNUZ = 13,
  PODLINK_FLOAT8_E8M0FNU = 14,
  PODLINK_STRING = 128 /* with 64 bits; see PodlinkTensorFromStrings */
};

/* The type of an item, in the machine's byte order: {PODLINK_FLOAT, 32}. */
typedef struct PodlinkDType {
  uint8_t kind;
  uint8_t bits; /* a multiple of 8 */
} PodlinkDType;

typedef void (*PodlinkReleaseFn)(void *context);

/* A dense, row-major array in host memory. */
typedef struct PodlinkTensor {
  void *data;           /* may be NULL if data_bytes is 0 */
  size_t data_bytes;    /* must agree with dtype and shape */
  const int64_t *shape; /* `rank` sizes; the library copies them */
  int32_t rank;
  PodlinkDType dtype;
  PodlinkHandle owner;
  PodlinkReleaseFn release;
  void *release_context;
} PodlinkTensor;

/* An ordered list of tensors. */
typedef struct PodlinkBatch {
  const PodlinkTensor *tensors;
  size_t count;
  /* Says how the tensors nest, and so names them; see PodlinkBatchNames. It need not end in NUL.
   * Python reads a batch without one as a list of arrays. */
  const char *structure;
  size_t structure_bytes;
  /* Set by the library and ignored by it. */
  PodlinkHandle owner;
  bool repeats_layout; /* the list's previous batch has this structure, and these types, shapes
                        * and sizes */
} PodlinkBatch;

/* Several batches, to move them in one call. In a list from the library, the tensors of each batch
 * directly follow those of the one before. */
typedef struct PodlinkBatchList {
  const PodlinkBatch *batches;
  size_t count;
  PodlinkHandle owner; /* set by the library and ignored by it */
} PodlinkBatchList;

/* Makes a tensor with arbitrary contents, aligned to 64 bytes. Release tensor->owner. */
PODLINK_API PodlinkCode PodlinkTensorAllocate(PodlinkDType dtype, const int64_t *shape,
                                              int32_t rank, PodlinkTensor *tensor,
                                              PodlinkError *error);

/* PodlinkTensorAllocate for data that is filled once and served many times, in memory that readers
 * on this host can map. Feeds send any part of it that names its owner without a copy, so do not
 * write to it after that. A reader that is sent one part can read the whole. UNAVAILABLE means that
 * the system lets this process share no memory, or that descriptors are running low. */
PODLINK_API PodlinkCode PodlinkTensorAllocateShared(PodlinkDType dtype, const int64_t *shape,
                                                    int32_t rank, PodlinkTensor *tensor,
                                                    PodlinkError *error);

/* An item of a string tensor: any bytes, with no NUL after them. */
typedef struct PodlinkString {
  const char *data; /* may be NULL if size is 0 */
  size_t size;
} PodlinkString;

/* Makes a tensor of the type {PODLINK_STRING, 64} from a copy of one string for each item of the
 * shape. Release tensor->owner.
 *
 * Its data is a table with a uint64_t for each item, followed by the items' bytes. An entry is the
 * offset at which its item ends, counted from the end of the table. The library checks the table of
 * every string tensor that it takes in, so you may also lay one out yourself. Caches, DLPack and
 * the two functions above refuse this type. */
PODLINK_API PodlinkCode PodlinkTensorFromStrings(const PodlinkString *strings, const int64_t *shape,
                                                 int32_t rank, PodlinkTensor *tensor,
                                                 PodlinkError *error);

/* Points `strings` at the items of a string tensor, in its own data. `count` must be their number.
 * It only reads the tensor, and never calls its `release`. */
PODLINK_API PodlinkCode PodlinkTensorStrings(const PodlinkTensor *tensor, PodlinkString *strings,
                                             size_t count, PodlinkError *error);

/* Takes `tensor` in by the rules above and gives it back with an owner of its own. Use it to keep
 * what a callback was shown, or one tensor of a batch. Release held->owner. */
PODLINK_API PodlinkCode PodlinkTensorHold(const PodlinkTensor *tensor, PodlinkTensor *held,
                                          PodlinkError *error);

/* PodlinkTensorHold for all the batches of a list. Release held->owner. */
PODLINK_API PodlinkCode PodlinkBatchListHold(const PodlinkBatchList *list, PodlinkBatchList *held,
                                             PodlinkError *error);

/* For a binding that keeps each tensor of a batch or list for a different time, at less cost than
 * holding each. owners[i] keeps the data of tensors[i] but not its description, and serves only to
 * be released. Tensors that lie in one allocation get the same owner, and empty ones get 0. Release
 * each distinct one once, and the tensors' own owner too. */
PODLINK_API PodlinkCode PodlinkTensorsSplitOwner(const PodlinkTensor *tensors, size_t count,
                                                 PodlinkHandle *owners, PodlinkError *error);

/* Whether the tensor's owner has it from DLPack with the read-only flag. Do not write to such a
 * tensor. Holding it keeps the flag, and so does PodlinkTensorToDLPack. Whoever receives it from a
 * feed, a task runner or a call gets a copy, and a cache of it is PODLINK_CACHE_IMMUTABLE. */
PODLINK_API PodlinkCode PodlinkTensorIsReadOnly(const PodlinkTensor *tensor, bool *read_only,
                                                PodlinkError *error);

/* The name of each tensor of a batch, in the tensors' order. */
typedef struct PodlinkTensorNames {
  const char *const *names;
  size_t count;
  PodlinkHandle owner;
} PodlinkTensorNames;

/* Reads a batch's structure. A name is the path of keys and positions that leads to the tensor in
 * Python, such as "tokens" or "meta.ids[3]". With no structure the names are "[0]", "[1]" and so
 * on. docs/batches.md has the rules. The tensors themselves are not read. Release names->owner.
 *
 * Errors: PODLINK_INVALID_ARGUMENT if the structure is malformed or does not fit batch->count. */
PODLINK_API PodlinkCode PodlinkBatchNames(const PodlinkBatch *batch, PodlinkTensorNames *names,
                                          PodlinkError *error);

/* Finds a name among PodlinkBatchNames, so that the tensor is batch->tensors[*index]. It reads the
 * whole structure. The index holds for every batch whose structure has the same bytes.
 *
 * Errors: those of PodlinkBatchNames; PODLINK_NOT_FOUND, with some names that the batch has. */
PODLINK_API PodlinkCode PodlinkBatchFind(const PodlinkBatch *batch, const char *name, size_t *index,
                                         PodlinkError *error);

/* Makes the structure that gives `count` tensors these names, for any number of batches. Python
 * reads them as arrays in dicts and lists. Names within one container, such as "meta.id" and
 * "meta.tag", must follow one another. Release structure->owner. */
PODLINK_API PodlinkCode PodlinkStructureFromNames(const char *const *names, size_t count,
                                                  PodlinkBytes *structure, PodlinkError *error);

/* Defined by dlpack.h 1.0 and later, which may be included before this header or after it. */
struct DLManagedTensorVersioned;

/* Wraps a DLPack tensor without a copy. It must be dense, row-major and in host memory. On success
 * the library owns `managed`, and calls its deleter on any thread once tensor->owner and all other
 * uses are gone. On failure the caller still owns it. */
PODLINK_API PodlinkCode PodlinkTensorFromDLPack(struct DLManagedTensorVersioned *managed,
                                                PodlinkTensor *tensor, PodlinkError *error);

/* Takes `tensor` in by the rules above and gives it out as DLPack, so one with an owner is not
 * copied. The result lives until its deleter is called, whatever becomes of tensor->owner. */
PODLINK_API PodlinkCode PodlinkTensorToDLPack(const PodlinkTensor *tensor,
                                              struct DLManagedTensorVersioned **managed,
                                              PodlinkError *error);

#ifdef __cplusplus
}
#endif

#endif
