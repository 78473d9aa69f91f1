/* Owners and the chunks of tiny tensors are reused, which must never show. */
#include <pthread.h>
#include <stdatomic.h>

#include "check.h"
#include "podlink/tensor.h"

static PodlinkTensor copy_of(int64_t value) {
  PodlinkTensor in = {.data = &value, .data_bytes = 8, .dtype = {PODLINK_INT, 64}}, held;
  CHECK_OK(PodlinkTensorHold(&in, &held, ERROR));
  return held;
}

static void a_stale_owner_does_not_reach_its_successor(void) {
  PodlinkTensor first = copy_of(1), held;
  CHECK_OK(PodlinkRelease(first.owner, ERROR));
  PodlinkTensor second = copy_of(2), forged = second;
  forged.owner = first.owner;
  CHECK_FAILS(PodlinkRelease(first.owner, ERROR), PODLINK_INVALID_ARGUMENT, "released");
  CHECK_FAILS(PodlinkTensorHold(&forged, &held, ERROR), PODLINK_INVALID_ARGUMENT, "released");
  CHECK_OK(PodlinkRelease(second.owner, ERROR));
}

enum { TURNS = 20000, KEEP_EVERY = 97 };

static void tiny_tensors_outlive_their_neighbours(void) {
  static PodlinkTensor kept[TURNS / KEEP_EVERY + 1];
  for (int i = 0; i < TURNS; i++) {
    PodlinkTensor tensor = copy_of(i);
    CHECK_EQ((uintptr_t)tensor.data % 64, 0);
    if (i % KEEP_EVERY == 0) {
      kept[i / KEEP_EVERY] = tensor;
    } else {
      CHECK_OK(PodlinkRelease(tensor.owner, ERROR));
    }
  }
  for (int i = 0; i < TURNS; i += KEEP_EVERY) {
    CHECK_EQ(*(int64_t *)kept[i / KEEP_EVERY].data, i);
    CHECK_OK(PodlinkRelease(kept[i / KEEP_EVERY].owner, ERROR));
  }
}

static _Atomic PodlinkHandle latest;
static atomic_int releases;

static void *make_and_race(void *unused) {
  for (int i = 0; i < TURNS; i++) {
    PodlinkHandle mine = latest = copy_of(i).owner;
    releases += PodlinkRelease(latest, NULL) == PODLINK_OK;
    releases += PodlinkRelease(mine, NULL) == PODLINK_OK;
  }
  return unused;
}

static void racing_releases_succeed_once_for_each_owner(void) {
  pthread_t other;
  pthread_create(&other, NULL, make_and_race, NULL);
  make_and_race(NULL);
  pthread_join(other, NULL);
  CHECK_EQ(releases, 2 * TURNS);
}

int main(void) {
  RUN(a_stale_owner_does_not_reach_its_successor);
  RUN(tiny_tensors_outlive_their_neighbours);
  RUN(racing_releases_succeed_once_for_each_owner);
  return 0;
}
