#include "podlink/tensor.h"

#include <pthread.h>

#include "../../capi/dlpack_abi.h"
#include "check.h"

static const PodlinkDType INT32 = {PODLINK_INT, 32};
static const int64_t SHAPE[] = {2, 3};
static int32_t values[] = {1, 2, 3, 4, 5, 6};

static void count_release(void *count) { ++*(int *)count; }

static PodlinkTensor borrowed(void) {
  return (PodlinkTensor){
      .data = values, .data_bytes = sizeof values, .shape = SHAPE, .rank = 2, .dtype = INT32};
}

static PodlinkTensor lent(int *releases) {
  PodlinkTensor tensor = borrowed();
  tensor.release = count_release;
  tensor.release_context = releases;
  return tensor;
}

static void a_part_of_a_shared_tensor_is_held_without_a_copy(void) {
  PodlinkTensor whole, held;
  CHECK_OK(PodlinkTensorAllocateShared(INT32, SHAPE, 2, &whole, ERROR));
  memcpy(whole.data, values, sizeof values);
  PodlinkTensor row = {(int32_t *)whole.data + 3, 12, SHAPE + 1, 1, INT32, whole.owner, NULL, NULL};
  CHECK_OK(PodlinkTensorHold(&row, &held, ERROR));
  CHECK_OK(PodlinkRelease(whole.owner, ERROR));
  CHECK(held.data == row.data && memcmp(held.data, values + 3, 12) == 0);
  CHECK_OK(PodlinkRelease(held.owner, ERROR));
}

static void a_borrowed_tensor_is_copied(void) {
  PodlinkTensor in = borrowed(), held;
  CHECK_OK(PodlinkTensorHold(&in, &held, ERROR));
  CHECK(held.data != values && held.shape != SHAPE);
  CHECK(memcmp(held.data, values, sizeof values) == 0);
  CHECK(held.rank == 2 && memcmp(held.shape, SHAPE, sizeof SHAPE) == 0);
  CHECK_OK(PodlinkRelease(held.owner, ERROR));
}

static void a_lent_tensor_is_released_after_its_last_owner(void) {
  int releases = 0;
  PodlinkTensor in = lent(&releases), first, second;
  CHECK_OK(PodlinkTensorHold(&in, &first, ERROR));
  CHECK_OK(PodlinkTensorHold(&first, &second, ERROR));
  CHECK(second.data == values);
  CHECK_OK(PodlinkRelease(first.owner, ERROR));
  CHECK_EQ(releases, 0);
  CHECK_OK(PodlinkRelease(second.owner, ERROR));
  CHECK_EQ(releases, 1);
}

static void a_failed_call_gives_back_every_loan_once(void) {
  int releases[4] = {0};
  PodlinkTensor tensors[] = {lent(&releases[0]), lent(&releases[1]), lent(&releases[2])};
  tensors[1].data_bytes--;
  PodlinkBatch batches[] = {{.tensors = tensors, .count = 2}, {.tensors = tensors + 2, .count = 1}};
  PodlinkBatchList list = {.batches = batches, .count = 2}, held;
  CHECK_FAILS(PodlinkBatchListHold(&list, &held, ERROR), PODLINK_INVALID_ARGUMENT,
              "needs 24 bytes, but data_bytes is 23");
  PodlinkTensor last = lent(&releases[3]);
  CHECK_FAILS(PodlinkTensorHold(&last, NULL, ERROR), PODLINK_INVALID_ARGUMENT, "held is NULL");
  for (int i = 0; i < 4; i++) CHECK_EQ(releases[i], 1);
}

static void an_owner_shares_only_its_own_memory(void) {
  PodlinkTensor whole, held;
  CHECK_OK(PodlinkTensorAllocate(INT32, SHAPE, 2, &whole, ERROR));
  PodlinkTensor row = whole;
  row.data = (int32_t *)whole.data + 3, row.data_bytes = 12, row.shape = SHAPE + 1, row.rank = 1;
  CHECK_OK(PodlinkTensorHold(&row, &held, ERROR));
  CHECK(held.data == row.data);
  CHECK_OK(PodlinkRelease(held.owner, ERROR));
  row.data = (int32_t *)whole.data + 4;
  CHECK_FAILS(PodlinkTensorHold(&row, &held, ERROR), PODLINK_INVALID_ARGUMENT, "not in the memory");
  CHECK_FAILS(PodlinkCancel(whole.owner, ERROR), PODLINK_INVALID_ARGUMENT,
              "\"cancellation\" is needed");
  CHECK_OK(PodlinkRelease(whole.owner, ERROR));
}

static void a_list_marks_repeated_layouts(void) {
  PodlinkTensor tensors[] = {borrowed(), borrowed(), borrowed()};
  tensors[2].dtype.kind = PODLINK_UINT;
  PodlinkBatch batches[4] = {{0}};
  for (int i = 0; i < 3; i++) {
    batches[i] =
        (PodlinkBatch){.tensors = &tensors[i], .count = 1, .structure = "ab", .structure_bytes = 2};
  }
  PodlinkBatchList list = {.batches = batches, .count = 4}, held;
  CHECK_OK(PodlinkBatchListHold(&list, &held, ERROR));
  CHECK_EQ(held.count, 4);
  for (int i = 0; i < 3; i++) {
    const PodlinkBatch *batch = &held.batches[i];
    CHECK_EQ(batch->repeats_layout, i == 1);
    CHECK(batch->tensors == held.batches[0].tensors + i && batch->tensors->owner == held.owner);
    CHECK(batch->structure_bytes == 2 && memcmp(batch->structure, "ab", 2) == 0);
    CHECK(memcmp(batch->tensors->data, values, sizeof values) == 0);
  }
  CHECK(held.batches[0].tensors->data != held.batches[1].tensors->data);
  CHECK_EQ(held.batches[3].count, 0);
  CHECK_OK(PodlinkRelease(held.owner, ERROR));
}

static void dlpack_goes_out_and_in_without_a_copy(void) {
  int releases = 0;
  PodlinkTensor in = lent(&releases), back;
  struct DLManagedTensorVersioned *managed;
  CHECK_OK(PodlinkTensorToDLPack(&in, &managed, ERROR));
  CHECK(managed->data == values && managed->strides[0] == 3 && managed->strides[1] == 1);

  managed->device_type = 2;
  CHECK_FAILS(PodlinkTensorFromDLPack(managed, &back, ERROR), PODLINK_INVALID_ARGUMENT,
              "on a device");
  managed->device_type = DLPACK_CPU, managed->strides[0] = 1;
  CHECK_FAILS(PodlinkTensorFromDLPack(managed, &back, ERROR), PODLINK_INVALID_ARGUMENT,
              "contiguous");
  managed->strides[0] = 3;

  CHECK_OK(PodlinkTensorFromDLPack(managed, &back, ERROR));
  CHECK(back.data == values && back.shape[1] == 3);
  CHECK_EQ(releases, 0);
  CHECK_OK(PodlinkRelease(back.owner, ERROR));
  CHECK_EQ(releases, 1);
}

static void *release_owner(void *tensor) {
  CHECK_OK(PodlinkRelease(((PodlinkTensor *)tensor)->owner, ERROR));
  return NULL;
}

static void sharing_races_with_release(void) {
  for (int i = 0; i < 200; i++) {
    int releases = 0;
    PodlinkTensor in = lent(&releases), first, second;
    CHECK_OK(PodlinkTensorHold(&in, &first, ERROR));
    first.shape = SHAPE;
    pthread_t thread;
    pthread_create(&thread, NULL, release_owner, &first);
    PodlinkCode code;
    while ((code = PodlinkTensorHold(&first, &second, NULL)) == PODLINK_OK) {
      CHECK_EQ(releases, 0);
      CHECK_OK(PodlinkRelease(second.owner, ERROR));
    }
    CHECK_EQ(code, PODLINK_INVALID_ARGUMENT);
    pthread_join(thread, NULL);
    CHECK_EQ(releases, 1);
  }
}

static void names_make_a_structure_and_come_back_from_it(void) {
  const char *given[] = {"x", "meta.ids[0]", "meta[\"a.b\"]"};
  PodlinkBytes structure;
  CHECK_OK(PodlinkStructureFromNames(given, 3, &structure, ERROR));
  PodlinkBatch batch = {.count = 3, .structure = structure.data, .structure_bytes = structure.size};
  PodlinkTensorNames names;
  CHECK_OK(PodlinkBatchNames(&batch, &names, ERROR));
  CHECK_EQ(names.count, 3);
  size_t index;
  for (size_t i = 0; i < 3; i++) {
    CHECK(strcmp(names.names[i], given[i]) == 0);
    CHECK_OK(PodlinkBatchFind(&batch, given[i], &index, ERROR));
    CHECK_EQ(index, i);
  }
  CHECK_OK(PodlinkRelease(names.owner, ERROR));
  CHECK_FAILS(PodlinkBatchFind(&batch, "meta", &index, ERROR), PODLINK_NOT_FOUND, "meta.ids[0]");
  batch.count = 2;
  CHECK_FAILS(PodlinkBatchNames(&batch, &names, ERROR), PODLINK_INVALID_ARGUMENT, "more tensors");
  CHECK_EQ(names.owner, 0);
  CHECK_OK(PodlinkRelease(structure.owner, ERROR));
  given[1] = NULL;
  CHECK_FAILS(PodlinkStructureFromNames(given, 3, &structure, ERROR), PODLINK_INVALID_ARGUMENT,
              "NULL");
}

static void strings_are_packed_and_found_again(void) {
  const PodlinkString given[] = {{"ab", 2}, {NULL, 0}, {"c\0d", 3}};
  PodlinkTensor made, held;
  CHECK_OK(PodlinkTensorFromStrings(given, SHAPE + 1, 1, &made, ERROR));
  CHECK(made.dtype.kind == PODLINK_STRING && made.dtype.bits == 64);
  const uint64_t ends[] = {2, 2, 5};
  CHECK_EQ(made.data_bytes, sizeof ends + 5);
  CHECK(memcmp(made.data, ends, sizeof ends) == 0);

  PodlinkTensor borrowed = made;
  borrowed.owner = 0;
  CHECK_OK(PodlinkTensorHold(&borrowed, &held, ERROR));
  PodlinkString found[3];
  CHECK_OK(PodlinkTensorStrings(&held, found, 3, ERROR));
  CHECK(found[0].data == (char *)held.data + sizeof ends && found[0].size == 2);
  CHECK(found[1].size == 0 && found[2].size == 3 && memcmp(found[2].data, "c\0d", 3) == 0);
  CHECK_FAILS(PodlinkTensorStrings(&held, found, 2, ERROR), PODLINK_INVALID_ARGUMENT, "3 items");
  struct DLManagedTensorVersioned *managed;
  CHECK_FAILS(PodlinkTensorToDLPack(&held, &managed, ERROR), PODLINK_INVALID_ARGUMENT, "string");
  CHECK_OK(PodlinkRelease(held.owner, ERROR));

  borrowed.data_bytes--;
  CHECK_FAILS(PodlinkTensorHold(&borrowed, &held, ERROR), PODLINK_INVALID_ARGUMENT, "ends at 5");
  CHECK_FAILS(PodlinkTensorAllocate(made.dtype, SHAPE, 2, &held, ERROR), PODLINK_INVALID_ARGUMENT,
              "string");
  CHECK_OK(PodlinkRelease(made.owner, ERROR));
}

int main(void) {
  RUN(a_borrowed_tensor_is_copied);
  RUN(a_part_of_a_shared_tensor_is_held_without_a_copy);
  RUN(a_lent_tensor_is_released_after_its_last_owner);
  RUN(a_failed_call_gives_back_every_loan_once);
  RUN(an_owner_shares_only_its_own_memory);
  RUN(a_list_marks_repeated_layouts);
  RUN(dlpack_goes_out_and_in_without_a_copy);
  RUN(sharing_races_with_release);
  RUN(names_make_a_structure_and_come_back_from_it);
  RUN(strings_are_packed_and_found_again);
}
