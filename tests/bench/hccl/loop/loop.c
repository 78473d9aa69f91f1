/* The limit for podlink's HCCL path: plain loops that make the same vendor calls, and spin.
 * It plays the same two parts as the Go program beside it, which describes them.
 *
 *   loop server|client */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "hccd.h"

enum { POOL_BYTES = 512 << 20, POOL_FD = 3, WINDOW = 64, PORT = 7000 };

typedef struct {
  uint64_t message_bytes, pieces, messages, seed, unused[4];
} pull;

static HcclConn conn;
static char *pool;

static void require(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "loop: %s failed\n", what);
  exit(1);
}

#define CALL(call) require((call) == HCCL_SUCCESS, #call)
#define INSIST(call) \
  for (HcclResult result; (result = (call)) != HCCL_SUCCESS;) require(result == HCCL_E_AGAIN, #call)

static uint64_t shuffled(uint64_t i, uint64_t seed, uint64_t bytes) {
  uint64_t mask = POOL_BYTES / bytes - 1;
  i = (i + seed) * 0x9E3779B97F4A7C15u & mask;
  return ((i ^ i >> 5) * 0xBF58476D1CE4E5B9u & mask) * bytes;
}

static void finish(HcclRequest request) {
  int finished = 0, index;
  HcclStatus status;
  while (!finished) CALL(HcclRawTestSome(1, &request, &finished, &index, &status));
}

static void receive(void **pieces, int *counts, int n) {
  int found = 0, count;
  HcclMessage message;
  HcclStatus status;
  HcclRequest request;
  while (!found) CALL(HcclRawImprobe(conn, &found, &message, &status));
  CALL(HcclRawGetCount(&status, HCCL_DATA_TYPE_INT8, &count));
  if (n == 1) {
    CALL(HcclRawImrecv(pieces[0], count, HCCL_DATA_TYPE_INT8, &message, &request));
  } else {
    CALL(HcclRawImrecvScatter(pieces, counts, n, HCCL_DATA_TYPE_INT8, &message, &request));
  }
  finish(request);
}

static void answer(const pull *p) {
  HcclRequest requests[WINDOW] = {0};
  HcclStatus statuses[WINDOW];
  int indices[WINDOW], finished;
  for (uint64_t posted = 0, done = 0; done < p->messages; done += (uint64_t)finished) {
    for (; posted < p->messages && !requests[posted % WINDOW]; posted++) {
      CALL(HcclRawIsend(pool + shuffled(posted, p->seed, p->message_bytes), (int)p->message_bytes,
                        HCCL_DATA_TYPE_INT8, conn, &requests[posted % WINDOW]));
    }
    CALL(HcclRawTestSome(WINDOW, requests, &finished, indices, statuses));
  }
}

static void serve(HcclAddr *address) {
  HcclConn listener;
  HcclAddr peer;
  CALL(HcclRawOpen(&listener));
  INSIST(HcclRawBind(listener, address));
  CALL(HcclRawListen(listener, 1));
  INSIST(HcclRawAccept(listener, &peer, &conn));
  puts("ready");
  for (unsigned long pulls; scanf("%lu", &pulls) == 1; puts("done")) {
    for (pull p; pulls > 0; pulls--) {
      receive((void *[]){&p}, NULL, 1);
      answer(&p);
    }
  }
}

static uint64_t destination(const pull *p, uint64_t message, uint64_t piece) {
  return shuffled(message * p->pieces + piece, ~p->seed, p->message_bytes / p->pieces);
}

static void fetch(const pull *p) {
  HcclRequest request;
  CALL(HcclRawIsend(p, sizeof *p, HCCL_DATA_TYPE_INT8, conn, &request));
  finish(request);
  for (uint64_t i = 0; i < p->messages; i++) {
    void *pieces[HCCL_MAX_PIECES];
    int counts[HCCL_MAX_PIECES];
    for (uint64_t k = 0; k < p->pieces; k++) {
      pieces[k] = pool + destination(p, i, k);
      counts[k] = (int)(p->message_bytes / p->pieces);
    }
    receive(pieces, counts, (int)p->pieces);
  }
}

static void verify(const pull *p) {
  for (uint64_t i = 0; i < p->messages; i++) {
    uint64_t want = shuffled(i, p->seed, p->message_bytes);
    for (uint64_t k = 0; k < p->pieces; k++) {
      const uint64_t *word = (const uint64_t *)(pool + destination(p, i, k));
      for (uint64_t n = p->message_bytes / p->pieces / 8; n > 0; n--, want += 8) {
        require(*word++ == want, "the check of the bytes");
      }
    }
  }
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (double)t.tv_sec + (double)t.tv_nsec / 1e9;
}

static void ask(HcclAddr *address) {
  CALL(HcclRawOpen(&conn));
  INSIST(HcclRawBind(conn, address));
  INSIST(HcclRawConnect(conn, address));
  puts("ready");
  pull p = {0};
  for (unsigned long pulls; scanf("%lu %lu %lu %lu %lu", &pulls, &p.message_bytes, &p.pieces,
                                  &p.messages, &p.seed) == 5;) {
    double start = now();
    for (; pulls > 0; pulls--) {
      p.seed++;
      fetch(&p);
    }
    double seconds = now() - start;
    verify(&p);
    printf("%.9f\n", seconds);
  }
}

int main(int argc, char **argv) {
  require(argc == 2, "usage: loop server|client");
  setlinebuf(stdout);
  pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, POOL_FD, 0);
  require(pool != MAP_FAILED, "mmap");
  CALL(HcclRegisterGlobalMemory(pool, POOL_BYTES));
  HcclAddr address = {.ipv4 = htonl(INADDR_LOOPBACK), .port = PORT};
  (strcmp(argv[1], "server") == 0 ? serve : ask)(&address);
  return 0;
}
