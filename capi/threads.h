/* The threads of the Go runtime. */
#ifndef PODLINK_CAPI_THREADS_H
#define PODLINK_CAPI_THREADS_H

#include <stdbool.h>

/* Loading starts this many, or leaves the runtime unstarted. */
enum { PODLINK_LEAST_THREADS = 8 };

/* Starts threads until the library has `total`, and says whether it could. */
bool podlink_reserve_threads(int total);

#endif
