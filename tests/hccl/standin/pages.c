/* What pinning does to pages, without the right to pin any.
 *
 * The first and last page of a leftover registration are locked, as a mark that a new mapping at
 * the address lacks. A copy of the bytes then plays the old pages. This misses pages that are
 * replaced inside a mapping, and leftovers past the process's limit on locked memory. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "standin.h"

static char *page_of(const char *address) {
  return (char *)((uintptr_t)address & -(uintptr_t)getpagesize());
}

static char *first_page(const pages *p) { return page_of(p->start); }

static char *last_page(const pages *p) { return page_of(p->start + p->bytes - 1); }

/* System calls are made directly, because the sanitizers replace some of them. */

/* The kernel adds 0 to a word, atomically. */
static bool is_writable(char *page) {
  return syscall(SYS_futex, page, FUTEX_WAKE_OP_PRIVATE, 0, 0, page,
                 FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) >= 0;
}

static bool mark(char *page) { return syscall(SYS_mlock, page, 1) == 0; }

static bool is_marked(char *page) {
  return syscall(SYS_msync, page, 1, MS_INVALIDATE) != 0 && errno == EBUSY;
}

bool can_pin(const pages *p) {
  char *first = first_page(p), *last = last_page(p);
  return is_writable(first) &&
         (last == first ||
          (is_writable(last) && syscall(SYS_msync, first, last - first, MS_ASYNC) == 0));
}

bool share_a_page(const pages *a, const pages *b) {
  return first_page(a) <= last_page(b) && first_page(b) <= last_page(a);
}

void keep_pages(pages *p) {
  if (can_pin(p) && mark(first_page(p)) && mark(last_page(p)) && (p->old = malloc(p->bytes)))
    memcpy(p->old, p->start, p->bytes);
}

bool were_replaced(pages *p) {
  if (p->old && !p->replaced) p->replaced = !is_marked(first_page(p)) || !is_marked(last_page(p));
  return p->replaced;
}

void release_pages(pages *p) {
  free(p->old);
  *p = (pages){.start = p->start, .bytes = p->bytes};
}
