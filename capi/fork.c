#define _GNU_SOURCE
#include "fork.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bridge.h"

uint64_t podlink_forks_begun, podlink_forks_ended;

struct podlink_guard {
  void *data;
  size_t size;
  int fd;
  struct podlink_guard *previous, *next;
};

/* Held across a fork. */
static pthread_mutex_t forking = PTHREAD_MUTEX_INITIALIZER;
static struct podlink_guard guards = {.previous = &guards, .next = &guards};

/* The child of fork n holds a lock on byte n of this file. The lock belongs to a mapping, so it
 * passes to grandchildren, survives the closing of all descriptors, and ends at exit or exec. */
static int children = -1;
static void *lock_mapping = MAP_FAILED;
/* The forks before this one may have had no lock, and so their children never count as gone. */
static uint64_t first_tracked;

static void *lock_byte(uint64_t number) {
  if (children < 0) {
    __atomic_store_n(&children, memfd_create("podlink-children", MFD_CLOEXEC), __ATOMIC_SEQ_CST);
  }
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", children);
  int holder = open(path, O_RDONLY | O_CLOEXEC);
  if (holder < 0) return MAP_FAILED;
  struct flock byte = {.l_type = F_RDLCK, .l_start = (off_t)number, .l_len = 1};
  void *mapping = fcntl(holder, F_OFD_SETLK, &byte) == 0
                      ? mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, holder, 0)
                      : MAP_FAILED;
  close(holder);
  return mapping;
}

static void before_fork(void) {
  if (podlink_forked) return;
  pthread_mutex_lock(&forking);
  uint64_t number = podlink_forks_begun;
  lock_mapping = lock_byte(number);
  if (lock_mapping == MAP_FAILED) __atomic_store_n(&first_tracked, number + 1, __ATOMIC_SEQ_CST);
  __atomic_store_n(&podlink_forks_begun, number + 1, __ATOMIC_SEQ_CST);
}

static void in_parent(void) {
  if (podlink_forked) return;
  int fork_error = errno;
  if (lock_mapping != MAP_FAILED) munmap(lock_mapping, 1);
  __atomic_store_n(&podlink_forks_ended, podlink_forks_begun, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&forking);
  errno = fork_error;
}

static void in_child(void) {
  for (struct podlink_guard *guard = guards.next; guard != &guards; guard = guard->next) {
    if (mmap(guard->data, guard->size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, guard->fd, 0) == MAP_FAILED) {
      /* ulimit -d does not count this one. */
      mmap(guard->data, guard->size, PROT_READ, MAP_PRIVATE | MAP_FIXED, guard->fd, 0);
    }
  }
  guards.previous = guards.next = &guards; /* a grandchild inherits this child's writes */
}

__attribute__((constructor)) static void watch_children(void) {
  pthread_atfork(before_fork, in_parent, in_child);
}

bool podlink_children_remain(uint64_t first, uint64_t end) {
  if (first < __atomic_load_n(&first_tracked, __ATOMIC_SEQ_CST)) return true;
  struct flock bytes = {.l_type = F_WRLCK, .l_start = (off_t)first, .l_len = (off_t)(end - first)};
  return fcntl(__atomic_load_n(&children, __ATOMIC_SEQ_CST), F_OFD_GETLK, &bytes) != 0 ||
         bytes.l_type != F_UNLCK;
}

struct podlink_guard *podlink_guard_mapping(void *data, size_t size, int fd) {
  struct podlink_guard *guard = malloc(sizeof *guard);
  if (!guard) return NULL;
  pthread_mutex_lock(&forking);
  *guard = (struct podlink_guard){data, size, fd, guards.previous, &guards};
  guards.previous = guard->previous->next = guard;
  pthread_mutex_unlock(&forking);
  return guard;
}

void podlink_unguard_mapping(struct podlink_guard *guard) {
  if (!guard) return;
  pthread_mutex_lock(&forking);
  guard->previous->next = guard->next;
  guard->next->previous = guard->previous;
  pthread_mutex_unlock(&forking);
  free(guard);
}
