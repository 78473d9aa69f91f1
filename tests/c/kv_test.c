#include <stdatomic.h>

#include "check.h"
#include "podlink/podlink.h"

enum { TENSORS = 2, BLOCKS = 8, ITEMS = 4 };

static const PodlinkDType INT32 = {PODLINK_INT, 32};
static const int64_t SHAPE[] = {BLOCKS, ITEMS};

/* The owner allocates "kv", and the user registers `own`. */
static PodlinkNode owner, user;
static PodlinkPeer peer;
static PodlinkCache served, local;
static PodlinkRemoteCache remote;
static PodlinkBatch view;
static int32_t own[TENSORS][BLOCKS][ITEMS];
static atomic_int releases;

static void count_release(void *context) { releases += (int)(intptr_t)context; }

static int32_t *served_block(int tensor, int block) {
  return (int32_t *)view.tensors[tensor].data + block * ITEMS;
}

static PodlinkTensor own_tensor(int i) {
  return (PodlinkTensor){
      .data = own[i], .data_bytes = sizeof own[i], .shape = SHAPE, .rank = 2, .dtype = INT32};
}

static void set_up(const char *fabric) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  options.fabric = fabric;
  CHECK_OK(PodlinkNodeCreate(&options, &owner, ERROR));
  CHECK_OK(PodlinkNodeCreate(&options, &user, ERROR));
  PodlinkBytes address;
  CHECK_OK(PodlinkNodeAddress(owner, &address, ERROR));
  CHECK_OK(PodlinkNodeLink(user, address.data, PODLINK_FOREVER, 0, &peer, ERROR));
  CHECK_OK(PodlinkRelease(address.owner, ERROR));

  CHECK_OK(PodlinkCacheAllocate(owner, "kv", TENSORS, INT32, SHAPE, 2, NULL, &served, ERROR));
  CHECK_OK(PodlinkCacheTensors(served, &view, ERROR));
  for (int tensor = 0; tensor < TENSORS; tensor++) {
    for (int i = 0; i < BLOCKS * ITEMS; i++) served_block(tensor, 0)[i] = 1000 * tensor + i;
  }
  memset(own, 0, sizeof own);
  PodlinkTensor tensors[] = {own_tensor(0), own_tensor(1)};
  CHECK_OK(PodlinkCacheRegister(user, NULL, tensors, TENSORS, NULL, &local, ERROR));
  CHECK_OK(PodlinkRemoteCacheCreate(user, peer, "kv", &remote, ERROR));
}

static void tear_down(void) {
  PodlinkHandle handles[] = {owner, user, peer, served, local, remote, view.owner};
  for (size_t i = 0; i < sizeof handles / sizeof *handles; i++) {
    CHECK_OK(PodlinkRelease(handles[i], ERROR));
  }
}

static void finish(PodlinkTransfer transfer) {
  CHECK_OK(PodlinkTransferWait(transfer, ERROR));
  CHECK_OK(PodlinkRelease(transfer, ERROR));
}

static void expect_event(int kind, int reason, const char *tag, const char *key) {
  PodlinkCacheEvent event = PODLINK_INIT(PodlinkCacheEvent);
  CHECK_OK(PodlinkCacheWaitForEvent(owner, PODLINK_FOREVER, 0, ERROR));
  CHECK_OK(PodlinkCacheNextEvent(owner, 0, 0, &event, ERROR));
  CHECK_EQ(event.kind, kind);
  CHECK_EQ(event.reason, reason);
  CHECK(!strcmp(event.cache, "kv") && !strcmp(event.tag, tag) && !strcmp(event.key, key));
  CHECK_OK(PodlinkRelease(event.owner, ERROR));
}

static void blocks_move_both_ways(void) {
  PodlinkCacheInfo info = PODLINK_INIT(PodlinkCacheInfo);
  CHECK_OK(PodlinkRemoteCacheDescribe(remote, PODLINK_FOREVER, 0, &info, ERROR));
  CHECK(info.tensors == TENSORS && info.rank == 2 && info.shape[0] == BLOCKS && !info.read_only);

  PodlinkTransfer transfer;
  const int64_t from[] = {7, 2}, to[] = {0, 5};
  CHECK_OK(PodlinkPull(remote, from, local, to, 2, NULL, &transfer, ERROR));
  finish(transfer);
  CHECK_EQ(own[0][0][0], 28);
  CHECK_EQ(own[1][5][3], 1011);
  CHECK_EQ(own[1][4][3], 0);

  PodlinkTransferOptions options = PODLINK_INIT(PodlinkTransferOptions);
  options.tag = "second layer";
  options.first_layer = 1;
  options.end_layer = 2;
  CHECK_OK(PodlinkPush(local, to, remote, to, 1, &options, &transfer, ERROR));
  expect_event(PODLINK_CACHE_WRITTEN, 0, "second layer", "");
  CHECK_EQ(served_block(0, 0)[0], 0);
  CHECK_EQ(served_block(1, 0)[0], 1028);
  finish(transfer);

  const int64_t twice[] = {1, 1};
  CHECK_FAILS(PodlinkPull(remote, from, local, twice, 2, NULL, &transfer, ERROR),
              PODLINK_INVALID_ARGUMENT, "block 1 is repeated");
  CHECK_EQ(transfer, 0);
}

static void byte_ranges_move_both_ways(void) {
  PodlinkTransfer transfer;
  const PodlinkByteRange ranges[] = {{84, 112, 8}, {12, 124, 4}}, outside = {124, 0, 8};
  memset(own, 0, sizeof own);
  CHECK_OK(PodlinkPullRanges(remote, local, ranges, 2, NULL, &transfer, ERROR));
  finish(transfer);
  CHECK(own[0][7][0] == 21 && own[0][7][1] == 22 && own[0][7][2] == 0 && own[0][7][3] == 3);

  own[1][5][1] = -5;
  CHECK_OK(PodlinkPushRanges(local, remote, ranges, 1, NULL, &transfer, ERROR));
  finish(transfer);
  CHECK(served_block(1, 7)[0] == -5 && served_block(1, 7)[2] == 1030);
  CHECK_FAILS(PodlinkPushRanges(local, remote, &outside, 1, NULL, &transfer, ERROR),
              PODLINK_OUT_OF_RANGE, "byte 132 of the source");
  PodlinkPeer accepted;
  CHECK_FAILS(PodlinkNodeAcceptedPeer(user, 7, &accepted, ERROR), PODLINK_NOT_FOUND, "id 7");
}

static void holds_end_once(void) {
  const int64_t held[] = {6, 1}, to[] = {2, 3}, minute = 60000000;
  CHECK_OK(PodlinkHoldPublish(owner, "a", served, held, 2, minute, NULL, ERROR));
  size_t count;
  CHECK_OK(PodlinkHoldClaim(user, peer, "a", PODLINK_FOREVER, 0, &count, ERROR));
  CHECK_EQ(count, 2);
  PodlinkTransfer transfer;
  CHECK_OK(PodlinkPullHeld(user, peer, "a", local, to, count, NULL, &transfer, ERROR));
  finish(transfer);
  CHECK_EQ(own[1][2][0], 1024);
  expect_event(PODLINK_CACHE_RELEASED, PODLINK_HOLD_PULLED, "", "a");

  CHECK_OK(PodlinkHoldPublish(owner, "b", served, held, 2, minute, NULL, ERROR));
  CHECK_OK(PodlinkHoldDecline(user, peer, "b", PODLINK_FOREVER, 0, ERROR));
  expect_event(PODLINK_CACHE_RELEASED, PODLINK_HOLD_DECLINED, "", "b");
  bool stood;
  CHECK_OK(PodlinkHoldWithdraw(owner, "b", &stood, ERROR));
  CHECK(!stood);

  CHECK_OK(PodlinkHoldPublish(owner, "c", served, held, 2, 1, NULL, ERROR));
  expect_event(PODLINK_CACHE_RELEASED, PODLINK_HOLD_EXPIRED, "", "c");
  CHECK_FAILS(PodlinkHoldClaim(user, peer, "c", PODLINK_FOREVER, 0, &count, ERROR), PODLINK_ABORTED,
              "expired");
  PodlinkCacheEvent event = PODLINK_INIT(PodlinkCacheEvent);
  CHECK_FAILS(PodlinkCacheNextEvent(owner, 0, 0, &event, ERROR), PODLINK_DEADLINE_EXCEEDED,
              "event");
  CHECK_FAILS(PodlinkCacheWaitForEvent(owner, 1000, 0, ERROR), PODLINK_DEADLINE_EXCEEDED, "event");
}

static void a_queue_tells_which_transfers_ended(void) {
  PodlinkTransferQueue queue;
  CHECK_OK(PodlinkTransferQueueCreate(&queue, ERROR));
  for (int64_t block = 0; block < BLOCKS; block++) {
    PodlinkTransfer transfer;
    CHECK_OK(PodlinkPull(remote, &block, local, &block, 1, NULL, &transfer, ERROR));
    CHECK_OK(PodlinkTransferQueueWatch(queue, transfer, ERROR));
  }
  for (size_t seen = 0, count; seen < BLOCKS; seen += count) {
    PodlinkTransfer ended[3];
    CHECK_OK(PodlinkTransferQueueTake(queue, PODLINK_FOREVER, 0, ended, 3, &count, ERROR));
    for (size_t i = 0; i < count; i++) {
      int32_t state;
      CHECK_OK(PodlinkTransferPoll(ended[i], 0, 0, &state, ERROR));
      CHECK_EQ(state, PODLINK_TRANSFER_SUCCEEDED);
      CHECK_OK(PodlinkTransferCancel(ended[i], PODLINK_FOREVER, 0, &state, ERROR));
      CHECK_EQ(state, PODLINK_TRANSFER_SUCCEEDED);
      finish(ended[i]);
    }
  }
  CHECK(!memcmp(own[1], served_block(1, 0), sizeof own[1]));
  CHECK_OK(PodlinkRelease(queue, ERROR));
}

static void lent_tensors_come_back_once(void) {
  PodlinkTensor tensors[] = {own_tensor(0), own_tensor(1)};
  tensors[1].release = count_release;
  tensors[1].release_context = (void *)1;
  releases = 0;
  PodlinkCache cache;
  CHECK_FAILS(PodlinkCacheRegister(owner, "kv", tensors, 2, NULL, &cache, ERROR),
              PODLINK_ALREADY_EXISTS, "register cache \"kv\"");
  CHECK_EQ(releases, 1);
  CHECK_OK(PodlinkCacheRegister(owner, "other", tensors, 2, NULL, &cache, ERROR));
  CHECK_EQ(releases, 1);
  CHECK_OK(PodlinkRelease(cache, ERROR));
  CHECK_EQ(releases, 2);
}

int main(void) {
  const char *fabrics[] = {"auto", "shm", "tcp"};
  for (int i = 0; i < 3; i++) {
    set_up(fabrics[i]);
    RUN(blocks_move_both_ways);
    RUN(holds_end_once);
    RUN(a_queue_tells_which_transfers_ended);
    RUN(byte_ranges_move_both_ways);
    RUN(lent_tensors_come_back_once);
    tear_down();
  }
  return 0;
}
