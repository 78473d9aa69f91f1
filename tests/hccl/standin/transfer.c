/* Messages and requests. Data moves when the receive is posted. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "standin.h"

enum { RECORDED_BYTES = 256 };

static HcclResult refuse_for_now(connection *c, HcclResult result) {
  /* The real library loses a request record each time. */
  if (result == HCCL_E_AGAIN && ++c->leaked_requests == REQUEST_POOL)
    misuse("request_pool_exhausted", result);
  return result;
}

static void record_send(const connection *c, const uint8_t *data, int count) {
  char hex[2 * RECORDED_BYTES + 1] = "";
  for (int i = 0; i < count && i < RECORDED_BYTES; i++) snprintf(hex + 2 * i, 3, "%02x", data[i]);
  record("sent %s %s", dotted(c->peer.ipv4).text, hex);
}

/* Takes acknowledgements, which make room in the window. */
static void collect(connection *c) {
  uint32_t posted = atomic_load_explicit(&c->out->posted, memory_order_relaxed);
  int taken = 0;
  for (uint32_t i = c->collected; i != posted && taken < ACKNOWLEDGEMENTS_PER_LOOK; i++) {
    notice *n = &c->out->notices[i % RING];
    uint32_t state = n->state;
    if (state == NOTICE_READ) {
      atomic_store_explicit(&n->state, NOTICE_COLLECTED, memory_order_relaxed);
      taken++;
    }
    if (i == c->collected && state != NOTICE_POSTED && state != NOTICE_FAILED) c->collected++;
  }
  c->sends -= taken;
}

static HcclResult post_send(connection *c, void *data, int count, HcclRequest *request) {
  if (c->state != CONNECTED) return misuse("not_connected", HCCL_E_PARA);
  registration *used;
  if (!take_use(&data, (size_t)count, &used)) return HCCL_E_INTERNAL;
  HcclResult result = (HcclResult)scripted("isend", c->peer.ipv4, 0);
  uint32_t sequence = atomic_load_explicit(&c->out->posted, memory_order_relaxed);
  notice *n = &c->out->notices[sequence % RING];
  if (!result && (c->sends == MAX_SENDS || n->state != NOTICE_FREE)) {
    collect(c);
    result = HCCL_E_AGAIN;
  }
  if (result) {
    end_use(used, false);
    return refuse_for_now(c, result);
  }
  if (recording) record_send(c, data, count);
  n->address = (uintptr_t)data;
  n->bytes = (uint32_t)count;
  atomic_store_explicit(&n->state, c->solo ? NOTICE_READ : NOTICE_POSTED, memory_order_relaxed);
  atomic_store_explicit(&c->out->posted, sequence + 1, memory_order_release);
  c->outbox[sequence % RING] = (outbound){sequence, used};
  c->sends++;
  *request = make_handle(c, KIND_SEND, sequence);
  return HCCL_SUCCESS;
}

HcclResult HcclRawIsend(const void *data, int count, HcclDataType type, HcclConn conn,
                        HcclRequest *request) {
  if (!request || (!data && count)) return misuse("null_pointer", HCCL_E_PTR);
  if (type != HCCL_DATA_TYPE_INT8 || count < 0) return misuse("bad_count", HCCL_E_PARA);
  HcclResult result;
  connection *c = begin_call(conn, KIND_CONN, &result);
  return c ? end_call(c, post_send(c, (void *)data, count, request)) : result;
}

static HcclResult probe(connection *c, int *found, HcclMessage *message, HcclStatus *status) {
  if (c->state != CONNECTED) return misuse("not_connected", HCCL_E_PARA);
  HcclResult result = (HcclResult)scripted("improbe", c->peer.ipv4, 0);
  inbound *m = &c->inbox[c->probed % RING];
  *found = !result && c->probed != c->in->posted && m->state == INBOUND_FREE;
  if (*found) {
    m->state = INBOUND_PROBED;
    m->sequence = c->probed++;
    m->bytes = c->in->notices[m->sequence % RING].bytes;
    *status = (HcclStatus){.count = (int32_t)m->bytes};
    *message = make_handle(c, KIND_MESSAGE, m->sequence);
  }
  return result;
}

HcclResult HcclRawImprobe(HcclConn conn, int *found, HcclMessage *message, HcclStatus *status) {
  if (!found || !message || !status) return misuse("null_pointer", HCCL_E_PTR);
  HcclResult result;
  connection *c = begin_call(conn, KIND_CONN, &result);
  return c ? end_call(c, probe(c, found, message, status)) : result;
}

HcclResult HcclRawGetCount(const HcclStatus *status, HcclDataType type, int *count) {
  (void)type;
  if (!status || !count) return misuse("null_pointer", HCCL_E_PTR);
  if (status->error) return HCCL_E_PARA;
  *count = status->count;
  return HCCL_SUCCESS;
}

/* Returns 0 or an errno. */
static int read_peer(const connection *c, const notice *n, struct iovec *piece, int count) {
  const struct iovec *end = piece + count;
  uint64_t address = n->address;
  for (size_t left = n->bytes; left > 0;) {
    while (piece->iov_len == 0) piece++;
    int pieces = (int)(end - piece);
    struct iovec source = {(void *)(uintptr_t)address, left};
    ssize_t bytes = process_vm_readv(c->peer_pid, piece, (unsigned long)pieces, &source, 1, 0);
    if (bytes < 0 && (errno == EPERM || errno == ENOSYS))
      bytes = preadv(c->peer_memory, piece, pieces, (off_t)address);
    if (bytes <= 0) return bytes < 0 ? errno : ESRCH;
    address += (size_t)bytes;
    left -= (size_t)bytes;
    for (size_t rest = (size_t)bytes; rest > 0; piece += piece->iov_len == 0) {
      size_t step = rest < piece->iov_len ? rest : piece->iov_len;
      *piece = (struct iovec){(char *)piece->iov_base + step, piece->iov_len - step};
      rest -= step;
    }
  }
  return 0;
}

/* Does what the network card would: reads the message, and acknowledges it. */
static void run_receive(connection *c, inbound *m, struct iovec *pieces, int count) {
  notice *n = &c->in->notices[m->sequence % RING];
  int error = c->in->sender_closed ? ESRCH : read_peer(c, n, pieces, count);
  /* A sender that has closed may have reused its memory meanwhile. */
  bool failed = error || c->in->sender_closed;
  if (error == EFAULT && !c->in->sender_closed) misuse("buffer_gone", HCCL_SUCCESS);
  m->state = failed ? INBOUND_FAILED : INBOUND_READ;
  atomic_store_explicit(&n->state, failed ? NOTICE_FAILED : NOTICE_READ, memory_order_release);
}

typedef struct {
  void **pieces;
  const int *counts;
  int n;
  bool scatter;
} destination;

static HcclResult post_receive(connection *c, destination to, HcclMessage *message,
                               HcclRequest *request) {
  inbound *m = &c->inbox[sequence_of(*message) % RING];
  if (m->state != INBOUND_PROBED || m->sequence != sequence_of(*message))
    return misuse("stale_message", HCCL_E_PARA);
  struct iovec pieces[HCCL_MAX_PIECES];
  uint32_t left = m->bytes;
  for (int i = 0; i < to.n; i++) {
    if (to.counts[i] < 0) return misuse("bad_count", HCCL_E_PARA);
    uint32_t bytes = (uint32_t)to.counts[i] < left ? (uint32_t)to.counts[i] : left;
    pieces[i] = (struct iovec){to.pieces[i], bytes};
    left -= bytes;
  }
  if (left) return misuse("short_buffer", HCCL_E_PARA);
  registration *used[HCCL_MAX_PIECES] = {0};
  int result = HCCL_SUCCESS;
  for (int i = 0; i < to.n && !result; i++) {
    if (!take_use(&pieces[i].iov_base, (size_t)to.counts[i], &used[i])) result = HCCL_E_INTERNAL;
  }
  if (!result) result = scripted("imrecv", c->peer.ipv4, 0);
  if (result <= 0 && c->receives == MAX_RECEIVES) result = HCCL_E_AGAIN;
  if (result <= 0) {
    if (recording) record("received %s %u %d", dotted(c->peer.ipv4).text, m->bytes, to.n);
    m->state = INBOUND_STALLED;
    if (result != SCRIPT_PENDING) run_receive(c, m, pieces, to.n);
    m->used = to.scatter ? NULL : used[0];
    c->receives++;
    *request = make_handle(c, KIND_RECEIVE, m->sequence);
    *message = NULL;
  }
  for (int i = 0; i < to.n && (to.scatter || result > 0); i++) end_use(used[i], false);
  return result > 0 ? refuse_for_now(c, (HcclResult)result) : HCCL_SUCCESS;
}

static HcclResult receive(destination to, HcclDataType type, HcclMessage *message,
                          HcclRequest *request) {
  if (!message || !request) return misuse("null_pointer", HCCL_E_PTR);
  if (type != HCCL_DATA_TYPE_INT8) return misuse("bad_count", HCCL_E_PARA);
  HcclResult result;
  connection *c = begin_call(*message, KIND_MESSAGE, &result);
  return c ? end_call(c, post_receive(c, to, message, request)) : result;
}

HcclResult HcclRawImrecv(void *data, int count, HcclDataType type, HcclMessage *message,
                         HcclRequest *request) {
  if (!data && count) return misuse("null_pointer", HCCL_E_PTR);
  return receive((destination){&data, &count, 1, false}, type, message, request);
}

HcclResult HcclRawImrecvScatter(void **pieces, int *counts, int n, HcclDataType type,
                                HcclMessage *message, HcclRequest *request) {
  if (!pieces || !counts) return misuse("null_pointer", HCCL_E_PTR);
  if (n < 1 || n > HCCL_MAX_PIECES) return misuse("bad_piece_count", HCCL_E_PARA);
  for (int i = 0; i < n; i++) {
    if (!pieces[i]) return misuse("null_pointer", HCCL_E_PARA);
  }
  return receive((destination){pieces, counts, n, true}, type, message, request);
}

typedef enum { PENDING, FINISHED, FAILED, STALE } progress;

static void finish_use(registration **used, bool sound) {
  end_use(*used, sound);
  *used = NULL;
}

static progress test_receive(connection *c, uint32_t sequence, bool sound) {
  inbound *m = &c->inbox[sequence % RING];
  if (m->state < INBOUND_STALLED || m->sequence != sequence) return STALE;
  if (m->state != INBOUND_READ) return m->state == INBOUND_FAILED ? FAILED : PENDING;
  m->state = INBOUND_FREE;
  c->receives--;
  finish_use(&m->used, sound);
  return FINISHED;
}

static progress test_send(connection *c, uint32_t sequence, bool sound) {
  notice *n = &c->out->notices[sequence % RING];
  outbound *m = &c->outbox[sequence % RING];
  bool peer_closed = c->in->sender_closed;
  if (n->state == NOTICE_FREE || m->sequence != sequence) return STALE;
  if (n->state == NOTICE_READ) collect(c);
  uint32_t state = n->state;
  if (state == NOTICE_FAILED || (state == NOTICE_POSTED && peer_closed)) return FAILED;
  if (state != NOTICE_COLLECTED) return PENDING;
  atomic_store_explicit(&n->state, NOTICE_FREE, memory_order_relaxed);
  finish_use(&m->used, sound);
  return FINISHED;
}

/* The requests of one call must belong to one connection, which is all that podlink needs. */
static HcclResult test(connection *c, int n, HcclRequest *requests, int *finished, int *indices,
                       HcclStatus *statuses) {
  int script = scripted("test", c->peer.ipv4, 0);
  if (script > 0) return (HcclResult)script;
  if (script == SCRIPT_PENDING) return HCCL_SUCCESS;
  HcclResult result = HCCL_SUCCESS;
  for (int i = 0; i < n; i++) {
    if (!requests[i]) continue;
    handle_kind kind = kind_of(requests[i]);
    uint32_t sequence = sequence_of(requests[i]);
    progress p = STALE;
    if (kind >= KIND_SEND && make_handle(c, kind, sequence) == requests[i]) {
      p = (kind == KIND_SEND ? test_send : test_receive)(c, sequence, !script);
    }
    if (p == STALE) return misuse("stale_request", HCCL_E_PARA);
    if (p == PENDING) continue;
    indices[*finished] = i;
    statuses[(*finished)++] = (HcclStatus){
        .error = p == FAILED || script == SCRIPT_STATUS_ERROR ? HCCL_E_ROCE_TRANSFER : 0};
    if (p == FAILED) {
      result = HCCL_E_INTERNAL;
    } else {
      requests[i] = NULL;
    }
  }
  if (script == SCRIPT_COUNT_TWO) *finished = n + 1;
  return result;
}

HcclResult HcclRawTestSome(int n, HcclRequest *requests, int *finished, int *indices,
                           HcclStatus *statuses) {
  if (!requests || !finished || !indices || !statuses) return misuse("null_pointer", HCCL_E_PTR);
  *finished = 0;
  for (int i = 0; i < n; i++) {
    if (!requests[i]) continue;
    HcclResult result;
    connection *c = begin_call(
        requests[i], kind_of(requests[i]) == KIND_SEND ? KIND_SEND : KIND_RECEIVE, &result);
    return c ? end_call(c, test(c, n, requests, finished, indices, statuses)) : result;
  }
  return HCCL_SUCCESS;
}
