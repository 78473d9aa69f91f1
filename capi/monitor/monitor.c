#include "monitor.h"

#include <stdbool.h>
#include <sys/prctl.h>

enum { MONITOR_SLACK_NS = 2000000 };

unsigned long podlink_timer_slack(const void *argument) {
  static int usual_slack;
  static bool has_monitor;
  /* The thread that initialises the runtime has no argument. The first that has is the monitor. */
  if (!argument) {
    usual_slack = prctl(PR_GET_TIMERSLACK, 0, 0, 0, 0);
  } else if (!has_monitor) {
    has_monitor = true;
    return MONITOR_SLACK_NS;
  }
  return usual_slack > 0 ? (unsigned long)usual_slack : 0;
}
