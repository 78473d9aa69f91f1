#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

#include "check.h"
#include "podlink/podlink.h"

enum { LAYERS = 2, BLOCKS = 8, HEADS = 2, TOKENS = 3, PADDING = 2, READERS = 4 };

static const PodlinkDType INT32 = {PODLINK_INT, 32};
static const int64_t SHAPE[] = {BLOCKS, HEADS, TOKENS}, LEASE_US = 10 * TIMEOUT_US;

/* The owner's "kv" has interleaved layers, tokens before heads, and padding. The user's is dense.
 */
static struct {
  int32_t items[TOKENS][HEADS], padding[PADDING];
} pages[BLOCKS][LAYERS];
static int32_t own[LAYERS][BLOCKS][HEADS][TOKENS];
static PodlinkNode owner, user;
static PodlinkPeer peer;
static PodlinkCache served, local;
static PodlinkRemoteCache remote;
static PodlinkBytes address;
static PodlinkTransferOptions patient;
static atomic_int releases;

static int32_t item(int layer, int block, int head, int token) {
  return 1000 * (layer + 1) + 100 * block + 10 * head + token;
}

static void count_release(void *context) { releases += (int)(intptr_t)context; }

static PodlinkTensor tensor_at(void *data) {
  return (PodlinkTensor){
      .data = data, .data_bytes = sizeof own[0], .shape = SHAPE, .rank = 3, .dtype = INT32};
}

static PodlinkCacheOptions with_strides(void) {
  static const int64_t strides[] = {sizeof pages[0], sizeof(int32_t), sizeof pages[0][0].items[0]};
  PodlinkCacheOptions options = PODLINK_INIT(PodlinkCacheOptions);
  options.stride_bytes = strides;
  options.stride_count = 3;
  return options;
}

static void finish(PodlinkTransfer transfer) {
  CHECK_OK(PodlinkTransferWait(transfer, ERROR));
  CHECK_OK(PodlinkRelease(transfer, ERROR));
}

static void set_up(const char *fabric) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  options.fabric = fabric;
  CHECK_OK(PodlinkNodeCreate(&options, &owner, ERROR));
  CHECK_OK(PodlinkNodeCreate(&options, &user, ERROR));
  CHECK_OK(PodlinkNodeAddress(owner, &address, ERROR));
  patient = (PodlinkTransferOptions){.struct_size = sizeof patient, .timeout_us = TIMEOUT_US};
  PodlinkTransfer link;
  CHECK_OK(PodlinkNodeStartLink(user, address.data, &patient, &link, ERROR));
  CHECK_OK(PodlinkTransferPeer(link, &peer, ERROR));
  finish(link);

  memset(own, 0, sizeof own);
  memset(pages, -1, sizeof pages);
  for (int i = 0; i < LAYERS * BLOCKS * HEADS * TOKENS; i++) {
    int token = i % TOKENS, head = i / TOKENS % HEADS, page = i / TOKENS / HEADS;
    pages[page / LAYERS][page % LAYERS].items[token][head] =
        item(page % LAYERS, page / LAYERS, head, token);
  }
  PodlinkTensor views[] = {tensor_at(&pages[0][0]), tensor_at(&pages[0][1])};
  PodlinkCacheOptions strided = with_strides();
  CHECK_OK(PodlinkCacheRegister(owner, "kv", views, LAYERS, &strided, &served, ERROR));
  PodlinkTensor dense[] = {tensor_at(own[0]), tensor_at(own[1])};
  CHECK_OK(PodlinkCacheRegister(user, NULL, dense, LAYERS, NULL, &local, ERROR));
  CHECK_OK(PodlinkRemoteCacheCreate(user, peer, "kv", &remote, ERROR));
}

static void tear_down(void) {
  PodlinkHandle handles[] = {owner, user, peer, served, local, remote, address.owner};
  for (size_t i = 0; i < sizeof handles / sizeof *handles; i++) {
    CHECK_OK(PodlinkRelease(handles[i], ERROR));
  }
}

static void expect_release(const char *key, int reason) {
  PodlinkCacheEvent event = PODLINK_INIT(PodlinkCacheEvent);
  CHECK_OK(PodlinkCacheNextEvent(owner, TIMEOUT_US, 0, &event, ERROR));
  CHECK_EQ(event.reason, reason);
  CHECK(!strcmp(event.key, key));
  CHECK_OK(PodlinkRelease(event.owner, ERROR));
  CHECK_FAILS(PodlinkCacheWaitForEvent(owner, 0, 0, ERROR), PODLINK_DEADLINE_EXCEEDED, "event");
}

/* One block on each side. Without `there` it is for a hold. */
static PodlinkTransferPart one_block(const int64_t *here, const int64_t *there) {
  PodlinkTransferPart part = PODLINK_INIT(PodlinkTransferPart);
  part.local = local;
  part.local_blocks = here;
  part.local_block_count = 1;
  part.remote = there ? remote : 0;
  part.remote_blocks = there;
  part.remote_block_count = there != NULL;
  return part;
}

static void slices_move_both_ways_between_two_layouts(void) {
  const int64_t blocks[] = {0, 5, 7};
  const PodlinkSlice first = {.kind = PODLINK_SLICE_INDEX};
  const PodlinkSlice last_backwards[] = {{.start = -1, .kind = PODLINK_SLICE_INDEX},
                                         {.kind = PODLINK_SLICE_ELLIPSIS},
                                         {INT64_MAX, INT64_MIN, -1, PODLINK_SLICE_RANGE}};
  PodlinkTransferPart parts[] = {one_block(&blocks[0], &blocks[1]),
                                 one_block(&blocks[2], &blocks[2])};
  parts[0].local_slice = &first;
  parts[0].local_slice_count = 1;
  parts[0].remote_slice = last_backwards;
  parts[0].remote_slice_count = 3;
  parts[1].end_layer = parts[1].remote_first_layer = 1;
  parts[1].remote_end_layer = 2;
  int32_t want[LAYERS][BLOCKS][HEADS][TOKENS] = {0};
  for (int i = 0; i < 2 * TOKENS; i++) {
    want[i / TOKENS][0][0][i % TOKENS] = item(i / TOKENS, 5, 1, TOKENS - 1 - i % TOKENS);
    want[0][7][i / TOKENS][i % TOKENS] = item(1, 7, i / TOKENS, i % TOKENS);
  }
  PodlinkTransfer transfer;
  CHECK_OK(PodlinkPullParts(user, parts, 2, &patient, &transfer, ERROR));
  finish(transfer);
  CHECK(!memcmp(own, want, sizeof own));

  __typeof__(pages) after;
  memcpy(after, pages, sizeof pages);
  own[1][0][0][0] = after[5][1].items[2][1] = -2;
  own[0][7][1][0] = after[7][1].items[0][1] = -3;
  CHECK_OK(PodlinkPushParts(user, parts, 2, &patient, &transfer, ERROR));
  finish(transfer);
  CHECK(!memcmp(pages, after, sizeof pages));
}

static void byte_ranges_cross_regions(void) {
  PodlinkCache page, inbox, refused;
  PodlinkRemoteCache far;
  CHECK_OK(PodlinkRegionRegister(owner, "page", (uintptr_t)&pages[3][1], 8, NULL, &page, ERROR));
  CHECK_OK(PodlinkRegionRegister(user, NULL, (uintptr_t)own, 12, NULL, &inbox, ERROR));
  CHECK_OK(PodlinkRemoteCacheCreate(user, peer, "page", &far, ERROR));
  const PodlinkByteRange ranges[] = {{4, 0, 4}, {0, 8, 4}};
  PodlinkTransferPart part = PODLINK_INIT(PodlinkTransferPart);
  part.local = inbox;
  part.remote = far;
  part.ranges = ranges;
  part.range_count = 2;
  PodlinkTransfer transfer;
  CHECK_OK(PodlinkPullParts(user, &part, 1, &patient, &transfer, ERROR));
  finish(transfer);
  CHECK(!memcmp(own, (int32_t[]){2310, 0, 2300, 0}, 16));

  PodlinkCacheOptions strided = with_strides();
  CHECK_FAILS(PodlinkRegionRegister(user, NULL, (uintptr_t)own, 8, &strided, &refused, ERROR),
              PODLINK_INVALID_ARGUMENT, "takes no strides");
  CHECK_FAILS(PodlinkRegionRegister(user, NULL, UINTPTR_MAX - 3, 8, NULL, &refused, ERROR),
              PODLINK_INVALID_ARGUMENT, "address");
  CHECK_EQ(refused, 0);
  PodlinkHandle handles[] = {page, inbox, far};
  for (int i = 0; i < 3; i++) CHECK_OK(PodlinkRelease(handles[i], ERROR));
}

/* Pulls blocks 1 and 2 with two parts of `size` bytes, as another release's header has them. */
static PodlinkCode pull_sized(size_t size, size_t second_size, char later, PodlinkError *error) {
  static const int64_t blocks[] = {1, 2};
  char *array = calloc(2, size); /* exact, so that AddressSanitizer sees a read past the end */
  for (size_t i = 0; i < 2; i++) {
    PodlinkTransferPart part = one_block(&blocks[i], &blocks[i]);
    part.struct_size = i ? second_size : size;
    memcpy(array + i * size, &part, size < sizeof part ? size : sizeof part);
  }
  if (later) array[2 * size - 1] = later;
  memset(own, 0, sizeof own);
  PodlinkTransfer transfer;
  PodlinkCode code = PodlinkPullParts(user, (void *)array, 2, &patient, &transfer, error);
  free(array);
  if (code == PODLINK_OK) finish(transfer);
  for (int i = 1; i <= 2; i++) CHECK_EQ(own[1][i][1][2], code == PODLINK_OK ? item(1, i, 1, 2) : 0);
  return code;
}

static void parts_lie_as_far_apart_as_their_size_says(void) {
  const size_t whole = sizeof(PodlinkTransferPart), longer = whole + 64;
  const size_t shorter = offsetof(PodlinkTransferPart, ranges);
  const size_t odd = offsetof(PodlinkTransferPart, end_layer);
  const size_t cut = offsetof(PodlinkTransferPart, remote_block_count);
  CHECK_OK(pull_sized(shorter, shorter, 0, ERROR));
  CHECK_OK(pull_sized(longer, longer, 0, ERROR));
  CHECK_FAILS(pull_sized(longer, longer, 1, ERROR), PODLINK_INVALID_ARGUMENT, "sets fields");
  CHECK_FAILS(pull_sized(whole, 0, 0, ERROR), PODLINK_INVALID_ARGUMENT, "part 1 has struct_size 0");
  CHECK_FAILS(pull_sized(odd, odd, 0, ERROR), PODLINK_INVALID_ARGUMENT, "struct_size");
  CHECK_FAILS(pull_sized(cut, cut, 0, ERROR), PODLINK_INVALID_ARGUMENT, "remote_block_count");
}

static void lent_views_come_back_once(void) {
  PodlinkTensor views[] = {tensor_at(&pages[0][0]), tensor_at(&pages[0][1])};
  views[1].release = count_release;
  views[1].release_context = (void *)1;
  PodlinkCacheOptions strided = with_strides();
  PodlinkCache cache, refused;
  releases = 0;
  CHECK_OK(PodlinkCacheRegister(owner, "again", views, LAYERS, &strided, &cache, ERROR));
  CHECK_EQ(releases, 0);
  PodlinkBatch batch;
  CHECK_FAILS(PodlinkCacheTensors(cache, &batch, ERROR), PODLINK_FAILED_PRECONDITION, "strides");
  CHECK_FAILS(PodlinkCacheRegister(owner, "kv", views, LAYERS, &strided, &refused, ERROR),
              PODLINK_ALREADY_EXISTS, "\"kv\"");
  CHECK_EQ(releases, 1);
  views[1].data = pages[0][0].items[1];
  CHECK_FAILS(PodlinkCacheRegister(owner, NULL, views, LAYERS, &strided, &refused, ERROR),
              PODLINK_INVALID_ARGUMENT, "share memory");
  CHECK_EQ(releases, 2);
  CHECK_OK(PodlinkRelease(cache, ERROR));
  CHECK_EQ(releases, 3);
}

/* Reader i takes position i of the hold's second cache into block i. */
static void *read_share(void *index) {
  const int64_t block = (intptr_t)index;
  PodlinkTransferPart part = one_block(&block, NULL);
  part.positions = &block;
  part.position_count = 1;
  part.held_cache = 2;
  PodlinkTransferOptions options = patient;
  options.readers = READERS;
  options.early = true;
  PodlinkTransfer transfer;
  CHECK_OK(PodlinkPullHeldParts(user, peer, "r", &part, 1, &options, &transfer, ERROR));
  finish(transfer);
  return NULL;
}

static void threads_come_early_and_share_a_hold(void) {
  pthread_t threads[READERS];
  for (intptr_t i = 0; i < READERS; i++) pthread_create(&threads[i], NULL, read_share, (void *)i);
  const int64_t blocks[] = {7, 6, 5, 4};
  const PodlinkHeldBlocks held[] = {{served, NULL, 0}, {served, blocks, READERS}};
  CHECK_OK(PodlinkHoldPublishAll(owner, "r", held, 2, LEASE_US, NULL, ERROR));
  for (int i = 0; i < READERS; i++) {
    pthread_join(threads[i], NULL);
    CHECK_EQ(own[1][i][0][1], item(1, 7 - i, 0, 1));
  }
  expect_release("r", PODLINK_HOLD_PULLED);
}

static void claims_renewals_and_declines_do_not_wait(void) {
  PodlinkTransferOptions options = patient;
  options.early = options.no_handle_if_done = true;
  PodlinkTransfer claim, other;
  int32_t state;
  CHECK_OK(PodlinkHoldStartClaim(user, peer, "r", &options, &claim, ERROR));
  CHECK_OK(PodlinkTransferPoll(claim, 10000, 0, &state, ERROR));
  CHECK_EQ(state, PODLINK_TRANSFER_RUNNING);
  const int64_t blocks[] = {1, 2, 3};
  const PodlinkHeldBlocks held[] = {{served, blocks, 3}, {served, blocks, 1}};
  CHECK_OK(PodlinkHoldPublishAll(owner, "r", held, 2, LEASE_US, NULL, ERROR));
  size_t counts[] = {9, 9, 9}, caches;
  CHECK_OK(PodlinkTransferHeldBlocks(claim, counts, 1, &caches, ERROR));
  CHECK(caches == 2 && counts[0] == 3 && counts[1] == 9);
  CHECK_OK(PodlinkTransferHeldBlocks(claim, counts, 3, &caches, ERROR));
  CHECK(caches == 2 && counts[1] == 1 && counts[2] == 9);
  PodlinkPeer none;
  CHECK_FAILS(PodlinkTransferPeer(claim, &none, ERROR), PODLINK_INVALID_ARGUMENT, "start a link");
  finish(claim);

  const char *keys[] = {"absent", "r", NULL};
  CHECK_FAILS(PodlinkHoldRenew(user, peer, keys, 3, LEASE_US, NULL, &other, ERROR),
              PODLINK_INVALID_ARGUMENT, "key");
  CHECK_OK(PodlinkHoldRenew(user, peer, keys, 2, LEASE_US, &patient, &other, ERROR));
  CHECK_FAILS(PodlinkTransferHeldBlocks(other, NULL, 0, &caches, ERROR), PODLINK_INVALID_ARGUMENT,
              "start a claim");
  finish(other);
  CHECK_OK(PodlinkHoldStartDecline(user, peer, "r", &patient, &other, ERROR));
  finish(other);
  expect_release("r", PODLINK_HOLD_DECLINED);
}

#define RUN_AFRESH(fabric, test) \
  set_up(fabric);                \
  RUN(test);                     \
  tear_down()

int main(void) {
  const char *fabrics[] = {"auto", "shm", "tcp"};
  for (int i = 0; i < 3; i++) {
    RUN_AFRESH(fabrics[i], slices_move_both_ways_between_two_layouts);
    RUN_AFRESH(fabrics[i], byte_ranges_cross_regions);
    RUN_AFRESH(fabrics[i], parts_lie_as_far_apart_as_their_size_says);
    RUN_AFRESH(fabrics[i], lent_views_come_back_once);
    RUN_AFRESH(fabrics[i], threads_come_early_and_share_a_hold);
    RUN_AFRESH(fabrics[i], claims_renewals_and_declines_do_not_wait);
  }
  return 0;
}
