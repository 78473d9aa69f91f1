/* The process's table of registrations, with the vendor's bookkeeping.
 *
 * Where the vendor's behaviour is not known, the worse case is taken: a call or a request that
 * fails in any way keeps its use. */
#define _GNU_SOURCE
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { MAX_REGISTRATIONS = 1 << 18 };

struct registration {
  pages pages;
  uint64_t globals, uses;
  bool leftover; /* at some time only a lost use kept it */
};

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static registration *table[MAX_REGISTRATIONS]; /* by start, and then by size */
static size_t table_size;
/* The connections that are built, and their IP. Pages are pinned only while there are some. */
static int members;
static uint32_t owner;
/* The starts of global registrations that were recorded, and that were not. */
static void *recorded, *unpinnable;

static int compare_addresses(const void *a, const void *b) { return (a > b) - (a < b); }

/* Returns the place of the first entry that comes after these pages. */
static size_t place_after(const char *start, size_t bytes) {
  size_t low = 0, high = table_size;
  while (low < high) {
    size_t middle = (low + high) / 2;
    const pages *p = &table[middle]->pages;
    if (p->start < start || (p->start == start && p->bytes <= bytes)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

static registration *at_or_below(const char *start, size_t bytes) {
  size_t place = place_after(start, bytes);
  return place ? table[place - 1] : NULL;
}

/* Returns NULL for memory that cannot be registered. */
static registration *insert(char *start, size_t bytes) {
  pages p = {.start = start, .bytes = bytes};
  if (table_size == MAX_REGISTRATIONS || (members && !can_pin(&p))) return NULL;
  registration *r = calloc(1, sizeof *r);
  if (!r) return NULL;
  r->pages = p;
  size_t place = place_after(start, bytes);
  memmove(table + place + 1, table + place, (table_size++ - place) * sizeof *table);
  table[place] = r;
  return r;
}

static void erase(registration *r) {
  size_t place = place_after(r->pages.start, r->pages.bytes) - 1;
  memmove(table + place, table + place + 1, (--table_size - place) * sizeof *table);
  release_pages(&r->pages);
  free(r);
}

static void leave_over(registration *r) {
  if (r->leftover) return;
  r->leftover = true;
  /* The marks of this one would hide that its neighbours have lost theirs. */
  for (size_t i = 0; i < table_size; i++) {
    if (share_a_page(&table[i]->pages, &r->pages)) were_replaced(&table[i]->pages);
  }
  if (members) keep_pages(&r->pages);
}

bool take_use(void **data, size_t bytes, registration **used) {
  *used = NULL;
  if (!bytes) return true;
  char *start = *data;
  pthread_mutex_lock(&table_lock);
  registration *r = at_or_below(start, SIZE_MAX);
  if (!r || start + bytes > r->pages.start + r->pages.bytes) r = insert(start, bytes);
  bool stale = r && were_replaced(&r->pages);
  if (stale) *data = r->pages.old + (start - r->pages.start);
  if (r) r->uses++;
  pthread_mutex_unlock(&table_lock);
  if (stale) misuse("stale_registration", HCCL_SUCCESS);
  return (*used = r) != NULL;
}

void end_use(registration *r, bool given_back) {
  if (!r) return;
  pthread_mutex_lock(&table_lock);
  r->uses -= given_back;
  if (!r->globals && !r->uses) {
    erase(r);
  } else if (!r->globals && !given_back) {
    leave_over(r);
  }
  pthread_mutex_unlock(&table_lock);
}

static void pin_all(void) {
  for (size_t i = table_size; i-- > 0;) {
    registration *r = table[i];
    if (!can_pin(&r->pages)) {
      if (r->globals) tsearch(r->pages.start, &unpinnable, compare_addresses);
      erase(r);
    } else if (r->leftover) {
      keep_pages(&r->pages);
    }
  }
}

bool table_admits(uint32_t ipv4) { return !members || owner == ipv4; }

void join_table(uint32_t ipv4) {
  pthread_mutex_lock(&table_lock);
  owner = ipv4;
  if (members++ == 0) pin_all();
  pthread_mutex_unlock(&table_lock);
}

void leave_table(void) {
  pthread_mutex_lock(&table_lock);
  if (--members == 0) {
    for (size_t i = 0; i < table_size; i++) release_pages(&table[i]->pages);
  }
  pthread_mutex_unlock(&table_lock);
}

HcclResult HcclRegisterGlobalMemory(void *start, uint64_t bytes) {
  if (!start || !bytes) return misuse("null_pointer", HCCL_E_PTR);
  HcclResult result = (HcclResult)scripted("register", 0, 0);
  if (result) return result;
  pthread_mutex_lock(&table_lock);
  registration *r = at_or_below(start, bytes);
  if (!r || r->pages.start != start || r->pages.bytes != bytes) r = insert(start, bytes);
  if (r) r->globals++;
  tsearch(start, r ? &recorded : &unpinnable, compare_addresses);
  pthread_mutex_unlock(&table_lock);
  return HCCL_SUCCESS;
}

static registration *find_global(const char *start) {
  for (size_t i = place_after(start, SIZE_MAX); i-- > 0 && table[i]->pages.start == start;) {
    if (table[i]->globals) return table[i];
  }
  return NULL;
}

HcclResult HcclUnregisterGlobalMemory(void *start) {
  pthread_mutex_lock(&table_lock);
  registration *r = find_global(start);
  bool found = r, known = tfind(start, &recorded, compare_addresses);
  /* Its owner was told that the registration had succeeded. */
  bool excused = !found && tdelete(start, &unpinnable, compare_addresses);
  if (found && --r->globals == 0) (r->uses ? leave_over : erase)(r);
  pthread_mutex_unlock(&table_lock);
  if (found) return HCCL_SUCCESS;
  if (excused) return HCCL_E_PARA;
  return known ? misuse("memory_removed_twice", HCCL_E_MEMORY)
               : misuse("unknown_memory", HCCL_E_PARA);
}

void describe_memory(char *text, size_t capacity, size_t *used) {
  pthread_mutex_lock(&table_lock);
  for (size_t i = 0; i < table_size; i++) {
    const registration *r = table[i];
    const char *kind = !r->globals ? "leftover" : r->uses ? "used" : "registered";
    append_line(text, capacity, used, "%s %zu", kind, r->pages.bytes);
  }
  pthread_mutex_unlock(&table_lock);
}
