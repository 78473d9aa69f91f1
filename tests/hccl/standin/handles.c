/* The table of connections. A handle names a slot and its generation, so a stale one is always
 * recognised. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

enum { KIND_SHIFT = 60, SLOT_SHIFT = 50, GENERATION_SHIFT = 32, GENERATION_MASK = (1 << 18) - 1 };

pthread_mutex_t standin_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
connection connections[MAX_HANDLES];

bool is_open(const connection *c) { return c->generation % 2 == 1; }

connection *new_connection(void) {
  for (connection *c = connections; c < connections + MAX_HANDLES; c++) {
    if (!is_open(c)) {
      memset(&c->state, 0, sizeof *c - offsetof(connection, state));
      c->socket = c->peer_memory = -1;
      c->generation++;
      return c;
    }
  }
  return NULL;
}

void free_connection(connection *c) {
  if (c->lanes) {
    c->out->sender_closed = true;
    for (int i = 0; c->solo && i < RING; i++) free((void *)(uintptr_t)c->in->notices[i].address);
    munmap(c->lanes, 2 * sizeof(lane));
  }
  for (int i = 0; i < c->handshake_count; i++) close(c->handshakes[i].socket);
  if (c->socket >= 0) close(c->socket);
  if (c->peer_memory >= 0) close(c->peer_memory);
  if (c->state == CONNECTED) {
    for (int i = 0; i < RING; i++) {
      end_use(c->outbox[i].used, false);
      end_use(c->inbox[i].used, false);
    }
    leave_table();
  }
  free(c->outbox);
  free(c->inbox);
  c->generation++;
}

int established_count(void) {
  int count = 0;
  for (connection *c = connections; c < connections + MAX_HANDLES; c++) {
    count += is_open(c) && (c->state == CONNECTING || c->state == CONNECTED);
  }
  return count;
}

void *make_handle(const connection *c, handle_kind kind, uint32_t sequence) {
  return (void *)((uintptr_t)kind << KIND_SHIFT | (uintptr_t)(c - connections) << SLOT_SHIFT |
                  (uintptr_t)(c->generation & GENERATION_MASK) << GENERATION_SHIFT | sequence);
}

handle_kind kind_of(const void *handle) { return (handle_kind)((uintptr_t)handle >> KIND_SHIFT); }

uint32_t sequence_of(const void *handle) { return (uint32_t)(uintptr_t)handle; }

static connection *slot_of(const void *handle) {
  return &connections[((uintptr_t)handle >> SLOT_SHIFT) % MAX_HANDLES];
}

static bool is_current(const void *handle) {
  return make_handle(slot_of(handle), kind_of(handle), sequence_of(handle)) == handle;
}

connection *begin_call(const void *handle, handle_kind kind, HcclResult *refusal) {
  if (!handle) {
    *refusal = misuse("null_handle", HCCL_E_PTR);
  } else if (kind_of(handle) != kind) {
    *refusal = misuse("wrong_handle", HCCL_E_PARA);
  } else if (!is_current(handle)) {
    *refusal = misuse("use_after_close", HCCL_E_NOT_FOUND);
  } else if (atomic_flag_test_and_set_explicit(&slot_of(handle)->in_call, memory_order_acquire)) {
    *refusal = misuse("overlapping_calls", HCCL_E_INTERNAL);
  } else {
    return slot_of(handle);
  }
  return NULL;
}

HcclResult end_call(connection *c, HcclResult result) {
  atomic_flag_clear_explicit(&c->in_call, memory_order_release);
  return result;
}

HcclResult HcclRawOpen(HcclConn *conn) {
  if (!conn) return misuse("null_pointer", HCCL_E_PTR);
  *conn = NULL;
  int result = scripted("open", 0, 0);
  if (result) return result == SCRIPT_NULL ? HCCL_SUCCESS : (HcclResult)result;
  pthread_mutex_lock(&standin_lock);
  connection *c = new_connection();
  if (c) *conn = make_handle(c, KIND_CONN, 0);
  pthread_mutex_unlock(&standin_lock);
  return c ? HCCL_SUCCESS : HCCL_E_MEMORY;
}

static HcclResult close_connection(HcclConn conn, bool forced) {
  if (kind_of(conn) == KIND_CONN && !is_current(conn))
    return misuse("double_close", HCCL_E_NOT_FOUND);
  HcclResult result;
  connection *c = begin_call(conn, KIND_CONN, &result);
  if (!c) return result;
  pthread_mutex_lock(&standin_lock);
  result = (HcclResult)scripted("close", c->peer.ipv4, 0);
  ip_text ip = dotted(c->peer.ipv4);
  const char *peer = c->state == LISTENING                ? "listener"
                     : c->dialed || c->state == CONNECTED ? ip.text
                                                          : "unconnected";
  record("closed %s %s", peer, forced ? "true" : "false");
  free_connection(c);
  end_call(c, result);
  pthread_mutex_unlock(&standin_lock);
  return result;
}

HcclResult HcclRawClose(HcclConn conn) { return close_connection(conn, false); }

HcclResult HcclRawForceClose(HcclConn conn) { return close_connection(conn, true); }

static bool has_unread(const connection *c) {
  for (int i = 0; c->in && i < RING; i++) {
    if (c->in->notices[i].state == NOTICE_POSTED) return true;
  }
  return false;
}

size_t StandinState(char *text, size_t capacity) {
  size_t used = 0;
  pthread_mutex_lock(&standin_lock);
  for (connection *c = connections; c < connections + MAX_HANDLES; c++) {
    if (!is_open(c)) continue;
    if (c->state == LISTENING) {
      append_line(text, capacity, &used, "listening %s:%d", dotted(c->local.ipv4).text,
                  c->local.port);
    } else {
      append_line(text, capacity, &used, "open %s", dotted(c->peer.ipv4).text);
    }
    if (has_unread(c)) append_line(text, capacity, &used, "unread %s", dotted(c->peer.ipv4).text);
  }
  describe_memory(text, capacity, &used);
  pthread_mutex_unlock(&standin_lock);
  return used;
}
