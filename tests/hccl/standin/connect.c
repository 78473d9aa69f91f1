/* Binding, listening and the handshake, which only further calls advance. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "standin.h"

enum { HANDSHAKE_SECONDS = 10, LANES_FD = 0, MEMORY_FD = 1, FD_COUNT = 2 };

static char network[64];

void StandinJoin(const char *name) {
  pthread_mutex_lock(&standin_lock);
  snprintf(network, sizeof network, "%s", name);
  pthread_mutex_unlock(&standin_lock);
}

static const char *network_name(void) {
  const char *name = *network ? network : getenv("HCCD_STANDIN_NETWORK");
  return name ? name : "default";
}

static bool is_solo(void) { return strcmp(network_name(), "solo") == 0; }

/* Returns a socket on which `join`, which is bind or connect, has succeeded, or -1. */
static int open_socket(const HcclAddr *address, int (*join)(int, __CONST_SOCKADDR_ARG, socklen_t)) {
  struct sockaddr_un name = {.sun_family = AF_UNIX};
  int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "hccd/%u/%.63s/%s:%d",
                        getuid(), network_name(), dotted(address->ipv4).text, address->port);
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  socklen_t bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
  if (fd >= 0 && join(fd, (struct sockaddr *)&name, bytes) != 0) {
    close(fd);
    return -1;
  }
  return fd;
}

typedef union {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(FD_COUNT * sizeof(int))];
} rights;

/* Each side sends its IP, the lanes and a way into its memory. The last goes only to the same user.
 */
static bool send_greeting(connection *c, int socket, int lanes_fd) {
  struct ucred peer;
  socklen_t peer_bytes = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &peer_bytes) != 0 || peer.uid != geteuid())
    return false;
  c->peer_pid = peer.pid;

  int fds[FD_COUNT] = {[LANES_FD] = lanes_fd,
                       [MEMORY_FD] = open("/proc/self/mem", O_RDONLY | O_CLOEXEC)};
  rights control = {.header = {.cmsg_len = CMSG_LEN(sizeof fds),
                               .cmsg_level = SOL_SOCKET,
                               .cmsg_type = SCM_RIGHTS}};
  memcpy(CMSG_DATA(&control.header), fds, sizeof fds);
  struct iovec ip = {&c->local.ipv4, sizeof c->local.ipv4};
  struct msghdr message = {
      .msg_iov = &ip, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  bool sent = sendmsg(socket, &message, MSG_NOSIGNAL) > 0;
  close(fds[MEMORY_FD]);
  return sent;
}

static HcclResult receive_greeting(int socket, uint32_t *ipv4, int fds[FD_COUNT]) {
  rights control = {0};
  struct iovec ip = {ipv4, sizeof *ipv4};
  struct msghdr message = {
      .msg_iov = &ip, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  ssize_t bytes = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) return HCCL_E_AGAIN;
  if (bytes != sizeof *ipv4 || control.header.cmsg_len != CMSG_LEN(FD_COUNT * sizeof(int)))
    return HCCL_E_TCP_CONNECT;
  memcpy(fds, CMSG_DATA(&control.header), FD_COUNT * sizeof(int));
  return HCCL_SUCCESS;
}

/* With an fd of -1 the lanes are private, for the solo network. */
static bool map_lanes(connection *c, int fd) {
  c->outbox = calloc(RING, sizeof *c->outbox);
  c->inbox = calloc(RING, sizeof *c->inbox);
  void *lanes = mmap(NULL, 2 * sizeof(lane), PROT_READ | PROT_WRITE,
                     MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
  if (lanes == MAP_FAILED) return false;
  c->lanes = lanes;
  c->out = &c->lanes[c->dialed];
  c->in = &c->lanes[!c->dialed];
  c->solo = fd < 0;
  if (c->solo) c->peer_pid = getpid();
  return c->outbox && c->inbox;
}

static void establish(connection *c) {
  c->state = CONNECTED;
  join_table(c->local.ipv4);
}

static HcclResult check_address(const HcclAddr *address) {
  static const uint8_t zeros[sizeof address->unused];
  if (!address) return misuse("null_pointer", HCCL_E_PTR);
  if (address->type != 0 || memcmp(address->unused, zeros, sizeof zeros) != 0)
    return misuse("bad_address", HCCL_E_PARA);
  return HCCL_SUCCESS;
}

static HcclResult bind_to(connection *c, HcclAddr *local) {
  HcclResult result = check_address(local);
  if (result) return result;
  record("bound %s:%d", dotted(local->ipv4).text, local->port);
  if (c->state != OPENED) return misuse("second_bind", HCCL_E_PARA);
  if ((result = (HcclResult)scripted("bind", 0, local->port))) return result;
  c->local = *local;
  c->state = BOUND;
  return HCCL_SUCCESS;
}

static bool has_dialed(uint32_t ipv4) {
  for (connection *c = connections; c < connections + MAX_HANDLES; c++) {
    if (is_open(c) && c->dialed && c->state >= CONNECTING && c->peer.ipv4 == ipv4) return true;
  }
  return false;
}

static HcclResult shake_hands(connection *c) {
  if (c->socket < 0) {
    if ((c->socket = open_socket(&c->peer, connect)) < 0)
      return HCCL_E_AGAIN; /* nobody listens yet */
    int fd = memfd_create("hccd", MFD_CLOEXEC);
    bool sent = fd >= 0 && ftruncate(fd, 2 * sizeof(lane)) == 0 && map_lanes(c, fd) &&
                send_greeting(c, c->socket, fd);
    close(fd);
    return sent ? HCCL_E_AGAIN : HCCL_E_TCP_CONNECT;
  }
  int fds[FD_COUNT];
  uint32_t ipv4;
  HcclResult result = receive_greeting(c->socket, &ipv4, fds);
  if (result) return result;
  close(fds[LANES_FD]);
  close(c->socket);
  c->socket = -1;
  c->peer_memory = fds[MEMORY_FD];
  return HCCL_SUCCESS;
}

static HcclResult connect_to(connection *c, HcclAddr *remote) {
  HcclResult result = check_address(remote);
  if (result) return result;
  record("dialed %s:%d", dotted(remote->ipv4).text, remote->port);
  if (c->state != BOUND &&
      (c->state != CONNECTING || memcmp(&c->peer, remote, sizeof *remote) != 0)) {
    return misuse("connect_out_of_turn", HCCL_E_PARA);
  }
  c->peer = *remote;
  c->dialed = true;
  if ((result = (HcclResult)scripted("connect", remote->ipv4, 0))) return result;
  if (c->state == BOUND && (has_dialed(remote->ipv4) || established_count() >= MAX_CONNECTIONS))
    return HCCL_E_UNAVAIL;
  c->state = CONNECTING;
  if (!table_admits(c->local.ipv4)) return HCCL_E_PARA;
  result = !is_solo() ? shake_hands(c) : map_lanes(c, -1) ? HCCL_SUCCESS : HCCL_E_MEMORY;
  if (result == HCCL_SUCCESS) establish(c);
  return result;
}

static HcclResult listen_on(connection *c, HcclAddr *unused) {
  (void)unused;
  if (c->state != BOUND) return misuse("listen_out_of_turn", HCCL_E_PARA);
  HcclResult result = (HcclResult)scripted("listen", 0, c->local.port);
  if (result) return result;
  if (!is_solo() &&
      ((c->socket = open_socket(&c->local, bind)) < 0 || listen(c->socket, MAX_CONNECTIONS) != 0)) {
    return HCCL_E_TCP_CONNECT;
  }
  c->state = LISTENING;
  return HCCL_SUCCESS;
}

static HcclResult answer_handshake(const connection *listener, int socket, connection **accepted) {
  int fds[FD_COUNT];
  uint32_t ipv4;
  HcclResult result = receive_greeting(socket, &ipv4, fds);
  if (result) return result;
  bool admitted = table_admits(listener->local.ipv4);
  connection *c = admitted ? new_connection() : NULL;
  if (c) {
    c->peer.ipv4 = ipv4;
    c->peer_memory = fds[MEMORY_FD];
    if (map_lanes(c, fds[LANES_FD]) && send_greeting(c, socket, fds[LANES_FD])) {
      *accepted = c;
    } else {
      free_connection(c);
    }
  } else {
    close(fds[MEMORY_FD]);
  }
  close(fds[LANES_FD]);
  return *accepted ? HCCL_SUCCESS : admitted ? HCCL_E_TCP_CONNECT : HCCL_E_PARA;
}

static HcclResult next_client(connection *listener, connection **accepted) {
  if (listener->socket < 0) {
    for (connection *c = connections; c < connections + MAX_HANDLES && !*accepted; c++) {
      if (is_open(c) && c->state == ARRIVING) *accepted = c;
    }
    if (!*accepted) return HCCL_E_AGAIN;
    if (table_admits(listener->local.ipv4)) return HCCL_SUCCESS;
    free_connection(*accepted);
    return HCCL_E_PARA;
  }
  while (listener->handshake_count < MAX_HANDSHAKES) {
    int socket = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket < 0) break;
    listener->handshakes[listener->handshake_count++] = (handshake){socket, time(NULL)};
  }
  if (listener->handshake_count == 0 || established_count() >= MAX_CONNECTIONS) return HCCL_E_AGAIN;
  for (handshake *h = listener->handshakes; h < listener->handshakes + listener->handshake_count;
       h++) {
    HcclResult result = answer_handshake(listener, h->socket, accepted);
    if (result == HCCL_E_AGAIN && time(NULL) - h->began <= HANDSHAKE_SECONDS) continue;
    close(h->socket);
    *h = listener->handshakes[--listener->handshake_count];
    return result;
  }
  return HCCL_E_AGAIN;
}

static HcclResult with_lock(HcclConn conn, HcclResult (*call)(connection *, HcclAddr *),
                            HcclAddr *address) {
  HcclResult result;
  connection *c = begin_call(conn, KIND_CONN, &result);
  if (!c) return result;
  pthread_mutex_lock(&standin_lock);
  result = call(c, address);
  pthread_mutex_unlock(&standin_lock);
  return end_call(c, result);
}

HcclResult HcclRawBind(HcclConn conn, HcclAddr *local) { return with_lock(conn, bind_to, local); }

HcclResult HcclRawConnect(HcclConn conn, HcclAddr *remote) {
  return with_lock(conn, connect_to, remote);
}

HcclResult HcclRawListen(HcclConn conn, int backlog) {
  (void)backlog;
  return with_lock(conn, listen_on, NULL);
}

HcclResult HcclRawAccept(HcclConn listener, HcclAddr *peer, HcclConn *conn) {
  if (!peer || !conn) return misuse("null_pointer", HCCL_E_PTR);
  HcclResult result;
  connection *c = begin_call(listener, KIND_CONN, &result), *accepted = NULL;
  if (!c) return result;
  pthread_mutex_lock(&standin_lock);
  result = c->state == LISTENING ? (HcclResult)scripted("accept", 0, 0)
                                 : misuse("accept_out_of_turn", HCCL_E_PARA);
  if (!result) result = next_client(c, &accepted);
  if (!result) {
    accepted->local = c->local;
    establish(accepted);
    *peer = accepted->peer;
    *conn = make_handle(accepted, KIND_CONN, 0);
  }
  pthread_mutex_unlock(&standin_lock);
  return end_call(c, result);
}

int StandinArrive(const char *peer) {
  pthread_mutex_lock(&standin_lock);
  connection *c = is_solo() ? new_connection() : NULL;
  bool arrived = c && inet_pton(AF_INET, peer, &c->peer.ipv4) == 1 && map_lanes(c, -1);
  if (arrived) {
    static uint32_t arrivals;
    c->state = ARRIVING;
    c->arrival = ++arrivals;
  } else if (c) {
    free_connection(c);
  }
  pthread_mutex_unlock(&standin_lock);
  return !arrived;
}

int StandinInject(const char *peer, const void *data, size_t bytes) {
  uint32_t ipv4;
  if (inet_pton(AF_INET, peer, &ipv4) != 1) return 1;
  pthread_mutex_lock(&standin_lock);
  connection *target = NULL;
  for (connection *c = connections; c < connections + MAX_HANDLES; c++) {
    if (is_open(c) && c->solo && c->peer.ipv4 == ipv4 && (!target || c->arrival > target->arrival))
      target = c;
  }
  notice *n = target ? &target->in->notices[target->in->posted % RING] : NULL;
  void *copy = n && n->state != NOTICE_POSTED ? malloc(bytes + 1) : NULL;
  if (copy) {
    if (bytes) memcpy(copy, data, bytes);
    free((void *)(uintptr_t)n->address);
    n->address = (uintptr_t)copy;
    n->bytes = (uint32_t)bytes;
    n->state = NOTICE_POSTED;
    target->in->posted++;
  }
  pthread_mutex_unlock(&standin_lock);
  return !copy;
}
