/* What a forked child inherits of shared memory, which the kernel does not copy for it. */
#ifndef PODLINK_CAPI_FORK_H
#define PODLINK_CAPI_FORK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Forks are numbered from 0, and happen one at a time. Read these atomically. */
extern uint64_t podlink_forks_begun __attribute__((visibility("hidden")));
extern uint64_t podlink_forks_ended __attribute__((visibility("hidden")));

/* Whether a child of the forks from `first` to before `end`, or a descendant of one, may still have
 * what it inherited. That lasts until it exits or calls exec. */
bool podlink_children_remain(uint64_t first, uint64_t end);

/* Makes a shared mapping of all of `fd` copy-on-write in every later child, until it is unguarded.
 * Returns NULL if memory has run out. */
struct podlink_guard *podlink_guard_mapping(void *data, size_t size, int fd);
void podlink_unguard_mapping(struct podlink_guard *guard);

#endif
