/* The machine's limits for moving scattered blocks, and the pattern that checks every contender.
 *
 * Each function moves block from[i] of the source to block to[i] of the destination, and returns 0
 * or an errno. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

enum { MAX_THREADS = 8, MAX_PIECES = 1024, STEP_BYTES = 1 << 20 };

typedef struct Work {
  char *destination, *source;
  const int64_t *to, *from;
  int64_t count, block_bytes;
  int32_t threads, pid;
  int32_t sockets[MAX_THREADS];
} Work;

typedef struct Worker {
  const Work *work;
  int (*step)(const struct Worker *, int64_t first, int count);
  int index, error;
  _Atomic int64_t *next; /* NULL if each thread has fixed steps, as both ends of a socket need */
} Worker;

static void *run_steps(void *argument) {
  Worker *worker = argument;
  const Work *work = worker->work;
  int64_t size = STEP_BYTES / work->block_bytes;
  size = size < 1 ? 1 : size > MAX_PIECES ? MAX_PIECES : size;
  for (int64_t own = worker->index; !worker->error; own += work->threads) {
    int64_t first = size * (worker->next ? atomic_fetch_add(worker->next, 1) : own);
    if (first >= work->count) break;
    int64_t left = work->count - first;
    worker->error = worker->step(worker, first, (int)(left < size ? left : size));
  }
  return NULL;
}

static int run(const Work *work, int (*step)(const Worker *, int64_t, int), _Atomic int64_t *next) {
  Worker workers[MAX_THREADS];
  pthread_t threads[MAX_THREADS];
  int started = 1, error = 0;
  for (int i = 0; i < MAX_THREADS; i++) workers[i] = (Worker){work, step, i, 0, next};
  for (; started < work->threads; started++) {
    if ((error = pthread_create(&threads[started], NULL, run_steps, &workers[started]))) break;
  }
  run_steps(&workers[0]);
  for (int i = 0; i < started; i++) {
    if (i > 0) pthread_join(threads[i], NULL);
    if (workers[i].error) error = workers[i].error;
  }
  return error;
}

static void list(struct iovec *pieces, char *pool, const int64_t *blocks, int count, size_t bytes) {
  for (int i = 0; i < count; i++) pieces[i] = (struct iovec){pool + blocks[i] * bytes, bytes};
}

static int copy_step(const Worker *worker, int64_t first, int count) {
  const Work *w = worker->work;
  for (int64_t i = first; i < first + count; i++) {
    memcpy(w->destination + w->to[i] * w->block_bytes, w->source + w->from[i] * w->block_bytes,
           w->block_bytes);
  }
  return 0;
}

static int read_process_step(const Worker *worker, int64_t first, int count) {
  const Work *w = worker->work;
  struct iovec local[MAX_PIECES], remote[MAX_PIECES];
  list(local, w->destination, w->to + first, count, w->block_bytes);
  list(remote, w->source, w->from + first, count, w->block_bytes);
  return process_vm_readv(w->pid, local, count, remote, count, 0) < 0 ? errno : 0;
}

static int move_all(ssize_t (*move)(int, const struct iovec *, int), int socket,
                    struct iovec *pieces, int count) {
  while (count > 0) {
    ssize_t moved = move(socket, pieces, count);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return moved ? errno : ECONNRESET;
    for (; count > 0 && (size_t)moved >= pieces->iov_len; count--) moved -= (pieces++)->iov_len;
    if (count > 0)
      *pieces = (struct iovec){(char *)pieces->iov_base + moved, pieces->iov_len - moved};
  }
  return 0;
}

static int send_step(const Worker *worker, int64_t first, int count) {
  const Work *w = worker->work;
  struct iovec pieces[MAX_PIECES];
  list(pieces, w->source, w->from + first, count, w->block_bytes);
  return move_all(writev, w->sockets[worker->index], pieces, count);
}

static int receive_step(const Worker *worker, int64_t first, int count) {
  const Work *w = worker->work;
  struct iovec pieces[MAX_PIECES];
  list(pieces, w->destination, w->to + first, count, w->block_bytes);
  return move_all(readv, w->sockets[worker->index], pieces, count);
}

int raw_copy(const Work *work) { return run(work, copy_step, &(_Atomic int64_t){0}); }

int raw_read_process(const Work *work) {
  return run(work, read_process_step, &(_Atomic int64_t){0});
}

int raw_send(const Work *work) { return run(work, send_step, NULL); }

int raw_receive(const Work *work) { return run(work, receive_step, NULL); }

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Asks for one block at a time by its number, and notes how long each took. */
int raw_ping(const Work *w, double *seconds) {
  int error = 0;
  for (int64_t i = 0; i < w->count && !error; i++) {
    double start = now();
    struct iovec request = {(void *)&w->from[i], sizeof *w->from};
    error = move_all(writev, w->sockets[0], &request, 1);
    if (!error) error = receive_step(&(Worker){.work = w}, i, 1);
    seconds[i] = now() - start;
  }
  return error;
}

int raw_pong(const Work *w) {
  int error = 0;
  for (int64_t i = 0, block; i < w->count && !error; i++) {
    error = move_all(readv, w->sockets[0], &(struct iovec){&block, sizeof block}, 1);
    if (error) break;
    struct iovec reply = {w->source + block * w->block_bytes, w->block_bytes};
    error = move_all(writev, w->sockets[0], &reply, 1);
  }
  return error;
}

static uint64_t pattern(int64_t word) { return (uint64_t)(word + 1) * 0x9E3779B97F4A7C15u; }

void pattern_fill(uint64_t *pool, int64_t words) {
  for (int64_t i = 0; i < words; i++) pool[i] = pattern(i);
}

/* Counts the destination's words that are not the source's pattern, and spoils each block, so that
 * it cannot pass again without being moved again. */
int64_t pattern_check(const Work *w) {
  int64_t wrong = 0, words = w->block_bytes / 8;
  for (int64_t i = 0; i < w->count; i++) {
    uint64_t *block = (uint64_t *)w->destination + w->to[i] * words;
    for (int64_t j = 0; j < words; j++) wrong += block[j] != pattern(w->from[i] * words + j);
    block[0] = block[words - 1] = 0;
  }
  return wrong;
}
