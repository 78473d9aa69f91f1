/* What holds for tensors that the host keeps: across a fork, apart from their batch, and read-only.
 */
#include <sys/wait.h>

#include "../../capi/dlpack_abi.h"
#include "check.h"
#include "podlink/podlink.h"

enum { ITEMS = 1 << 15 };

static const PodlinkDType INT32 = {PODLINK_INT, 32};
static const int64_t SHAPE[] = {1, ITEMS};
static int32_t items[2][ITEMS];

static PodlinkNode worker, trainer;
static PodlinkBytes address;

static void open_nodes(const char *fabric) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  options.fabric = fabric;
  CHECK_OK(PodlinkNodeCreate(&options, &worker, ERROR));
  CHECK_OK(PodlinkNodeCreate(&options, &trainer, ERROR));
  CHECK_OK(PodlinkNodeAddress(worker, &address, ERROR));
}

static void release(PodlinkHandle handle) { CHECK_OK(PodlinkRelease(handle, ERROR)); }

static void close_nodes(void) { release(address.owner), release(trainer), release(worker); }

static PodlinkTensor tensor_of(int32_t *data) {
  return (PodlinkTensor){
      .data = data, .data_bytes = sizeof items[0], .shape = SHAPE, .rank = 2, .dtype = INT32};
}

typedef struct Pipe {
  PodlinkSource source;
  PodlinkFeed feed;
  PodlinkReader reader;
} Pipe;

static Pipe open_pipe(void) {
  Pipe made;
  PodlinkReadOptions options = PODLINK_INIT(PodlinkReadOptions);
  options.connect_timeout_us = TIMEOUT_US;
  CHECK_OK(PodlinkSourceCreate(-2, &made.source, ERROR));
  CHECK_OK(PodlinkNodeServe(worker, "f", made.source, NULL, &made.feed, ERROR));
  CHECK_OK(PodlinkNodeRead(trainer, "f", &address.data, 1, &options, &made.reader, ERROR));
  return made;
}

static void close_pipe(Pipe open) {
  release(open.reader), release(open.feed), release(open.source);
}

static PodlinkBatch pass(Pipe through, PodlinkTensor tensor) {
  PodlinkBatch batch = {.tensors = &tensor, .count = 1};
  PodlinkBatchList list = {.batches = &batch, .count = 1};
  bool end;
  CHECK_OK(PodlinkSourcePut(through.source, &list, TIMEOUT_US, 0, ERROR));
  CHECK_OK(PodlinkReaderNext(through.reader, TIMEOUT_US, 0, &batch, &end, ERROR));
  return batch;
}

static void a_forked_child_and_its_parent_have_a_batch_each(void) {
  Pipe feed = open_pipe();
  PodlinkTensor shared;
  CHECK_OK(PodlinkTensorAllocateShared(INT32, SHAPE, 2, &shared, ERROR));
  items[0][0] = 7;
  PodlinkBatch batch = pass(feed, tensor_of(items[0]));
  int32_t *received = batch.tensors->data;
  int go[2], status;
  CHECK(pipe(go) == 0);
  pid_t child = fork();
  if (child == 0) {
    *(int32_t *)shared.data = 1;
    char byte;
    _exit(read(go[0], &byte, 1) == 1 ? *received : 0);
  }
  release(batch.owner);
  items[0][0] = 8;
  PodlinkBatch later[32]; /* enough to fill every free slot */
  for (int i = 0; i < 32; i++) later[i] = pass(feed, tensor_of(items[0]));
  CHECK(write(go[1], "", 1) == 1 && waitpid(child, &status, 0) == child && WIFEXITED(status));
  CHECK_EQ(WEXITSTATUS(status), 7);
  CHECK_EQ(*(int32_t *)shared.data, 0);
  for (int i = 0; i < 32; i++) release(later[i].owner);
  close(go[0]), close(go[1]), release(shared.owner), close_pipe(feed);
}

static void count_release(void *count) { ++*(int *)count; }

static void a_split_owner_keeps_only_its_own_tensors(void) {
  int releases[2] = {0};
  PodlinkTensor tensors[] = {tensor_of(items[0]),
                             {.rank = 1, .shape = &(int64_t){0}, .dtype = INT32},
                             tensor_of(items[1])};
  for (int i = 0; i < 2; i++) {
    tensors[2 * i].release = count_release, tensors[2 * i].release_context = &releases[i];
  }
  PodlinkBatch batch = {.tensors = tensors, .count = 3};
  PodlinkBatchList list = {.batches = &batch, .count = 1}, held;
  PodlinkHandle owners[3];
  CHECK_OK(PodlinkBatchListHold(&list, &held, ERROR));
  PodlinkTensor strangers[] = {held.batches->tensors[0], tensor_of(items[0] + 1)};
  CHECK_FAILS(PodlinkTensorsSplitOwner(strangers, 2, owners, ERROR), PODLINK_INVALID_ARGUMENT,
              "tensor 1 is not in the memory");
  CHECK_OK(PodlinkTensorsSplitOwner(held.batches->tensors, 3, owners, ERROR));
  CHECK_EQ(owners[1], 0);
  release(held.owner);
  CHECK_EQ(releases[0] + releases[1], 0);
  release(owners[0]);
  CHECK(releases[0] == 1 && releases[1] == 0);
  release(owners[2]);
  CHECK_EQ(releases[1], 1);
}

static PodlinkTensor read_only_tensor(void) {
  static struct DLManagedTensorVersioned managed = {.major = 1,
                                                    .flags = DLPACK_READ_ONLY,
                                                    .data = items[1],
                                                    .device_type = DLPACK_CPU,
                                                    .rank = 2,
                                                    .bits = 32,
                                                    .lanes = 1,
                                                    .shape = (int64_t *)SHAPE};
  PodlinkTensor tensor;
  items[1][0] = 5;
  CHECK_OK(PodlinkTensorFromDLPack(&managed, &tensor, ERROR));
  return tensor;
}

static bool is_read_only(const PodlinkTensor *tensor) {
  bool read_only;
  struct DLManagedTensorVersioned *managed;
  CHECK_OK(PodlinkTensorIsReadOnly(tensor, &read_only, ERROR));
  CHECK_OK(PodlinkTensorToDLPack(tensor, &managed, ERROR));
  CHECK_EQ(managed->flags, read_only ? DLPACK_READ_ONLY : 0);
  managed->deleter(managed);
  return read_only;
}

static void a_read_only_tensor_stays_so_or_is_copied(void) {
  PodlinkTensor tensor = read_only_tensor(), held;
  CHECK_OK(PodlinkTensorHold(&tensor, &held, ERROR));
  CHECK(held.data == items[1] && is_read_only(&held));
  Pipe feed = open_pipe();
  PodlinkBatch batch = pass(feed, held);
  CHECK(!is_read_only(batch.tensors));
  CHECK_EQ((*(int32_t *)batch.tensors->data)++, 5);
  CHECK_EQ(items[1][0], 5);
  release(batch.owner), release(held.owner), release(tensor.owner), close_pipe(feed);
}

static void a_cache_of_a_read_only_tensor_is_only_a_source(void) {
  PodlinkTensor tensor = read_only_tensor(), writable = tensor_of(items[0]);
  PodlinkCache fixed, other;
  PodlinkPeer peer;
  PodlinkRemoteCache remote;
  PodlinkTransfer transfer;
  const int64_t block = 0;
  CHECK_OK(PodlinkCacheRegister(worker, "fixed", &tensor, 1, NULL, &fixed, ERROR));
  CHECK_OK(PodlinkCacheRegister(trainer, NULL, &writable, 1, NULL, &other, ERROR));
  CHECK_OK(PodlinkNodeLink(trainer, address.data, TIMEOUT_US, 0, &peer, ERROR));
  CHECK_OK(PodlinkRemoteCacheCreate(trainer, peer, "fixed", &remote, ERROR));
  CHECK_OK(PodlinkPull(remote, &block, other, &block, 1, NULL, &transfer, ERROR));
  CHECK_OK(PodlinkTransferWait(transfer, ERROR));
  release(transfer);
  CHECK_EQ(items[0][0]++, 5);
  if (PodlinkPush(other, &block, remote, &block, 1, NULL, &transfer, NULL) == PODLINK_OK) {
    CHECK(PodlinkTransferWait(transfer, NULL) != PODLINK_OK);
    release(transfer);
  }
  CHECK_EQ(items[1][0], 5);

  release(other);
  CHECK_OK(PodlinkCacheRegister(trainer, NULL, &tensor, 1, NULL, &other, ERROR));
  CHECK_FAILS(PodlinkPull(remote, &block, other, &block, 1, NULL, &transfer, ERROR),
              PODLINK_FAILED_PRECONDITION, "cannot be written to");
  PodlinkBatch shown;
  CHECK_OK(PodlinkCacheTensors(fixed, &shown, ERROR));
  CHECK(shown.tensors->data == items[1] && is_read_only(shown.tensors));
  release(shown.owner), release(remote), release(peer), release(other), release(fixed);
  release(tensor.owner);
}

int main(void) {
  RUN(a_split_owner_keeps_only_its_own_tensors);
  const char *fabrics[] = {"auto", "shm", "tcp"};
  for (int i = 0; i < 3; i++) {
    open_nodes(fabrics[i]);
    RUN(a_forked_child_and_its_parent_have_a_batch_each);
    RUN(a_read_only_tensor_stays_so_or_is_copied);
    RUN(a_cache_of_a_read_only_tensor_is_only_a_source);
    close_nodes();
  }
}
