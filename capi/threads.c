/* The threads of the Go runtime. It ends the process if it cannot start one, so they are started
 * here ahead of need, and wait until the runtime asks. None takes a signal that is the host's. */
#include "threads.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>

#include "bridge.h"

typedef struct Job {
  void *(*run)(void *);
  void *argument;
  struct Job *next;
} Job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_came = PTHREAD_COND_INITIALIZER;
static Job *jobs;
static int started, given;
/* The runtime starts its first thread, sysmon and its template thread without a claim. */
static int claimed = 3;

static sigset_t mask_at_load;
static __thread bool is_ours;

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

static void *serve(void *unused) {
  is_ours = true;
  for (;;) {
    pthread_mutex_lock(&lock);
    while (!jobs && !podlink_no_runtime) pthread_cond_wait(&job_came, &lock);
    Job *first = jobs;
    if (first) jobs = first->next;
    pthread_mutex_unlock(&lock);
    if (!first) return unused;
    Job job = *first;
    free(first);
    job.run(job.argument);
  }
}

/* The caller holds the lock. The new threads block signals. The runtime copies its first thread's
 * mask to all the others, and unblocks only the signals of faults. */
static bool start_up_to(int total) {
  sigset_t blocked, usual;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSYS); /* a seccomp filter's trap must reach the host's handler */
  pthread_sigmask(SIG_SETMASK, &blocked, &usual);
  for (pthread_t thread; started < total && !__real_pthread_create(&thread, NULL, serve, NULL);) {
    pthread_detach(thread);
    started++;
  }
  pthread_sigmask(SIG_SETMASK, &usual, NULL);
  return started >= total;
}

bool podlink_reserve_threads(int total) {
  pthread_mutex_lock(&lock);
  bool enough = start_up_to(total);
  pthread_mutex_unlock(&lock);
  return enough;
}

/* The scheduler asks this before it counts on a new thread; see build/runtime.sh. */
int podlink_claim_thread(void) {
  pthread_mutex_lock(&lock);
  int granted = start_up_to(claimed + 1);
  claimed += granted;
  pthread_mutex_unlock(&lock);
  return granted;
}

/* A process that a callback forks must not inherit the blocked signals. */
static void unblock_in_child(void) {
  if (is_ours) pthread_sigmask(SIG_SETMASK, &mask_at_load, NULL);
}

/* The priority puts this before the runtime's own start. */
__attribute__((constructor(102))) static void start_first_threads(void) {
  pthread_sigmask(SIG_SETMASK, NULL, &mask_at_load);
  pthread_atfork(NULL, NULL, unblock_in_child);
  pthread_mutex_lock(&lock);
  podlink_no_runtime = !start_up_to(PODLINK_LEAST_THREADS);
  pthread_cond_broadcast(&job_came);
  pthread_mutex_unlock(&lock);
}

/* The linker sends this library's calls of pthread_create here, and none of the host's. The runtime
 * asks for a detached thread of the default size, and does not use its id. */
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
  (void)thread, (void)attributes;
  if (podlink_no_runtime) return 0;
  pthread_mutex_lock(&lock);
  Job *job = start_up_to(given + 1) ? malloc(sizeof *job) : NULL;
  if (job) {
    *job = (Job){run, argument, jobs};
    jobs = job;
    given++;
    pthread_cond_signal(&job_came);
  }
  pthread_mutex_unlock(&lock);
  return job ? 0 : EAGAIN;
}
