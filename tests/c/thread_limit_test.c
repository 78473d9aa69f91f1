/* Callbacks under RLIMIT_NPROC. Root is exempt from that, so the test needs root to become a user
 * who has no other processes. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "check.h"
#include "podlink/podlink.h"

enum { CALLERS = 100, ROOM = 40, FEEDS = 60 };
static const int64_t LONG_TIMEOUT_US = 120000000;

static PodlinkNode server, client;
static PodlinkBytes address;
static PodlinkPeer peer;
static atomic_int running, most_running, served;
static pthread_barrier_t burst_edge;

static void work(void) {
  int now = ++running;
  for (int most = most_running; now > most;)
    atomic_compare_exchange_weak(&most_running, &most, now);
  usleep(50000);
  running--;
  served++;
}

static PodlinkCode slow(void *context, PodlinkCall call, const PodlinkFunctionRequest *request,
                        PodlinkError *error) {
  (void)context, (void)call, (void)request, (void)error;
  work();
  return PODLINK_OK;
}

static void *call_in_each_burst(void *unused) {
  for (;;) {
    PodlinkBatchList outputs;
    pthread_barrier_wait(&burst_edge);
    CHECK_OK(
        PodlinkPeerCall(peer, "slow", &(PodlinkBatchList){0}, LONG_TIMEOUT_US, 0, &outputs, ERROR));
    CHECK_OK(PodlinkRelease(outputs.owner, ERROR));
    pthread_barrier_wait(&burst_edge);
  }
  return unused;
}

static void burst(void) {
  served = most_running = 0;
  pthread_barrier_wait(&burst_edge);
  pthread_barrier_wait(&burst_edge);
  CHECK_EQ(served, CALLERS);
  CHECK(most_running > 1);
}

static void *idle(void *unused) {
  for (;;) pause();
  return unused;
}

static int use_up_the_limit(void) {
  int started = 0;
  for (pthread_t thread; pthread_create(&thread, NULL, idle, NULL) == 0; started++)
    pthread_detach(thread);
  return started;
}

static void raise_the_limit(rlim_t more) {
  struct rlimit limit;
  CHECK_EQ(getrlimit(RLIMIT_NPROC, &limit), 0);
  limit.rlim_cur += more;
  CHECK_EQ(setrlimit(RLIMIT_NPROC, &limit), 0);
}

static void a_burst_queues_when_the_host_has_used_up_the_limit(void) {
  use_up_the_limit();
  int64_t spare;
  CHECK_OK(PodlinkSpareThreads(&spare, ERROR));
  CHECK_EQ(spare, 0);
  burst();
}

static PodlinkCode end_slowly(void *context, PodlinkBatch *element, bool *end,
                              PodlinkError *error) {
  (void)context, (void)element, (void)error;
  work();
  *end = true;
  return PODLINK_OK;
}

static void sources_take_turns_too(void) {
  served = 0;
  for (int i = 0; i < FEEDS; i++) {
    PodlinkIterator iterator = PODLINK_INIT(PodlinkIterator);
    PodlinkSource source;
    PodlinkFeed feed;
    char name[16];
    snprintf(name, sizeof name, "%d", i);
    iterator.get_next = end_slowly;
    CHECK_OK(PodlinkSourceFromIterator(&iterator, 0, &source, ERROR));
    CHECK_OK(PodlinkNodeServe(server, name, source, NULL, &feed, ERROR));
  }
  CHECK_EVENTUALLY(served == FEEDS);
}

static void a_burst_leaves_the_host_room(void) {
  raise_the_limit(2 * ROOM);
  burst();
  CHECK(use_up_the_limit() >= ROOM);
}

int main(void) {
  if (setuid(100000 + (uid_t)getpid()) != 0) return puts("skipped: not root"), 0;
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  PodlinkExposure exposure;
  options.listen = "127.0.0.1:0";
  options.fabric = "tcp";
  options.peer_timeout_us = LONG_TIMEOUT_US;
  CHECK_OK(PodlinkNodeCreate(&options, &server, ERROR));
  CHECK_OK(PodlinkNodeCreate(&options, &client, ERROR));
  CHECK_OK(PodlinkNodeAddress(server, &address, ERROR));
  CHECK_OK(PodlinkNodeLink(client, address.data, LONG_TIMEOUT_US, 0, &peer, ERROR));
  CHECK_OK(
      PodlinkNodeExpose(server, &(PodlinkFunction){.name = "slow", .run = slow}, &exposure, ERROR));
  pthread_barrier_init(&burst_edge, NULL, CALLERS + 1);
  for (int i = 0; i < CALLERS; i++) {
    pthread_t caller;
    CHECK_EQ(pthread_create(&caller, NULL, call_in_each_burst, NULL), 0);
  }
  struct rlimit limit;
  CHECK_EQ(getrlimit(RLIMIT_NPROC, &limit), 0);
  limit.rlim_cur = 2 * CALLERS;
  CHECK_EQ(setrlimit(RLIMIT_NPROC, &limit), 0);

  RUN(a_burst_queues_when_the_host_has_used_up_the_limit);
  RUN(sources_take_turns_too);
  RUN(a_burst_leaves_the_host_room);
  _exit(0); /* a leak check would need a thread */
}
