/* A thread inherits its timer slack from the one that starts it. The linker sends this library's
 * calls of pthread_create through here, and none of the host's. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/prctl.h>

enum { MONITOR_SLACK_NS = 2000000 };

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
  static atomic_int usual_slack;
  int own_slack = prctl(PR_GET_TIMERSLACK, 0, 0, 0, 0), slack = 0;
  /* The thread that initialises the runtime has no argument. The first that has is the monitor. */
  if (!argument || own_slack <= 0) return __real_pthread_create(thread, attributes, run, argument);
  if (atomic_compare_exchange_strong(&usual_slack, &slack, own_slack)) slack = MONITOR_SLACK_NS;
  prctl(PR_SET_TIMERSLACK, (unsigned long)slack, 0, 0, 0);
  int result = __real_pthread_create(thread, attributes, run, argument);
  prctl(PR_SET_TIMERSLACK, (unsigned long)own_slack, 0, 0, 0);
  return result;
}
