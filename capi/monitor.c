/* Keeps the Go runtime's monitor thread from waking every 20 microseconds.
 *
 * It starts at that pace whenever an idle runtime gets work, which for a library is all the time,
 * and on a virtual machine that takes a tenth of a core from the copies. The runtime lets it sleep
 * for 10 ms at other times, so nothing depends on the pace. A thread inherits its timer slack, so
 * the linker sends this library's calls of pthread_create, and no others, through here. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/prctl.h>

/* The runtime's first thread initialises it, and starts the monitor before any other. */
enum { MONITOR_THREAD = 1, MONITOR_SLACK_NS = 2000000 };

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
  static atomic_int created, usual_slack;
  int own_slack = prctl(PR_GET_TIMERSLACK, 0, 0, 0, 0), number = created++;
  if (own_slack <= 0) return __real_pthread_create(thread, attributes, run, argument);
  if (number == 0) usual_slack = own_slack;
  unsigned long slack = number == MONITOR_THREAD ? MONITOR_SLACK_NS : usual_slack;
  prctl(PR_SET_TIMERSLACK, slack, 0, 0, 0);
  int result = __real_pthread_create(thread, attributes, run, argument);
  prctl(PR_SET_TIMERSLACK, (unsigned long)own_slack, 0, 0, 0);
  return result;
}
