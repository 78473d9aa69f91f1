#ifndef PODLINK_CAPI_MONITOR_H
#define PODLINK_CAPI_MONITOR_H

/* The timer slack for the runtime's next thread, which starts with `argument`. Calls take turns. */
unsigned long podlink_timer_slack(const void *argument);

#endif
