/* Messages and requests. Data moves as late as the rules allow: when the receiver tests its
 * request. */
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

static HcclResult post_send(connection *c, const void *data, int count, HcclRequest *request) {
  if (c->state != CONNECTED) return misuse("not_connected", HCCL_E_PARA);
  HcclResult result = (HcclResult)scripted("isend", c->peer.ipv4, 0);
  uint32_t sequence = atomic_load_explicit(&c->out->posted, memory_order_relaxed);
  notice *n = &c->out->notices[sequence % RING];
  if (!result && (c->sends == MAX_SENDS || n->state != NOTICE_FREE)) result = HCCL_E_AGAIN;
  if (result) return refuse_for_now(c, result);
  if (recording) record_send(c, data, count);
  n->address = (uintptr_t)data;
  n->bytes = (uint32_t)count;
  atomic_store_explicit(&n->state, c->solo ? NOTICE_READ : NOTICE_POSTED, memory_order_relaxed);
  atomic_store_explicit(&c->out->posted, sequence + 1, memory_order_release);
  c->send_sequence[sequence % RING] = sequence;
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
  return c ? end_call(c, post_send(c, data, count, request)) : result;
}

static HcclResult probe(connection *c, int *found, HcclMessage *message, HcclStatus *status) {
  if (c->state != CONNECTED) return misuse("not_connected", HCCL_E_PARA);
  HcclResult result = (HcclResult)scripted("improbe", c->peer.ipv4, 0);
  *found = !result && c->probed != c->in->posted;
  if (*found) {
    inbound *m = &c->inbox[c->probed % RING];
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

static HcclResult post_receive(connection *c, void **pieces, const int *counts, int n,
                               HcclMessage *message, HcclRequest *request) {
  inbound *m = &c->inbox[sequence_of(*message) % RING];
  if (m->state != INBOUND_PROBED || m->sequence != sequence_of(*message))
    return misuse("stale_message", HCCL_E_PARA);
  uint32_t left = m->bytes;
  for (int i = 0; i < n; i++) {
    if (counts[i] < 0) return misuse("bad_count", HCCL_E_PARA);
    uint32_t bytes = (uint32_t)counts[i] < left ? (uint32_t)counts[i] : left;
    m->pieces[i] = (struct iovec){pieces[i], bytes};
    left -= bytes;
  }
  if (left) return misuse("short_buffer", HCCL_E_PARA);
  HcclResult result = (HcclResult)scripted("imrecv", c->peer.ipv4, 0);
  if (!result && c->receives == MAX_RECEIVES) result = HCCL_E_AGAIN;
  if (result) return refuse_for_now(c, result);
  if (recording) record("received %s %u %d", dotted(c->peer.ipv4).text, m->bytes, n);
  m->piece_count = n;
  m->state = INBOUND_POSTED;
  c->receives++;
  *request = make_handle(c, KIND_RECEIVE, m->sequence);
  *message = NULL;
  return HCCL_SUCCESS;
}

static HcclResult receive(void **pieces, int *counts, int n, HcclDataType type,
                          HcclMessage *message, HcclRequest *request) {
  if (!message || !request) return misuse("null_pointer", HCCL_E_PTR);
  if (type != HCCL_DATA_TYPE_INT8) return misuse("bad_count", HCCL_E_PARA);
  HcclResult result;
  connection *c = begin_call(*message, KIND_MESSAGE, &result);
  return c ? end_call(c, post_receive(c, pieces, counts, n, message, request)) : result;
}

HcclResult HcclRawImrecv(void *data, int count, HcclDataType type, HcclMessage *message,
                         HcclRequest *request) {
  if (!data && count) return misuse("null_pointer", HCCL_E_PTR);
  return receive(&data, &count, 1, type, message, request);
}

HcclResult HcclRawImrecvScatter(void **pieces, int *counts, int n, HcclDataType type,
                                HcclMessage *message, HcclRequest *request) {
  if (!pieces || !counts) return misuse("null_pointer", HCCL_E_PTR);
  if (n < 1 || n > HCCL_MAX_PIECES) return misuse("bad_piece_count", HCCL_E_PARA);
  for (int i = 0; i < n; i++) {
    if (!pieces[i]) return misuse("null_pointer", HCCL_E_PARA);
  }
  return receive(pieces, counts, n, type, message, request);
}

/* Returns 0 or an errno. */
static int read_peer(const connection *c, inbound *m, uint64_t address) {
  struct iovec *piece = m->pieces;
  for (size_t left = m->bytes; left > 0;) {
    while (piece->iov_len == 0) piece++;
    int pieces = m->piece_count - (int)(piece - m->pieces);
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

typedef enum { PENDING, FINISHED, FAILED, STALE } progress;

static progress advance_receive(connection *c, uint32_t sequence) {
  inbound *m = &c->inbox[sequence % RING];
  if (m->state < INBOUND_POSTED || m->sequence != sequence) return STALE;
  if (m->state == INBOUND_FAILED) return FAILED;
  notice *n = &c->in->notices[sequence % RING];
  int error = c->in->sender_closed ? ESRCH : read_peer(c, m, n->address);
  /* A sender that has closed may have reused its memory meanwhile. */
  bool failed = error || c->in->sender_closed;
  if (error == EFAULT && !c->in->sender_closed) misuse("buffer_gone", HCCL_SUCCESS);
  m->state = failed ? INBOUND_FAILED : INBOUND_FREE;
  c->receives -= !failed;
  atomic_store_explicit(&n->state, failed ? NOTICE_FAILED : NOTICE_READ, memory_order_release);
  return failed ? FAILED : FINISHED;
}

static progress advance_send(connection *c, uint32_t sequence) {
  notice *n = &c->out->notices[sequence % RING];
  bool peer_closed = c->in->sender_closed;
  uint32_t state = n->state;
  if (state == NOTICE_FREE || c->send_sequence[sequence % RING] != sequence) return STALE;
  if (state != NOTICE_READ) return state == NOTICE_FAILED || peer_closed ? FAILED : PENDING;
  atomic_store_explicit(&n->state, NOTICE_FREE, memory_order_relaxed);
  c->sends--;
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
      p = kind == KIND_SEND ? advance_send(c, sequence) : advance_receive(c, sequence);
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
