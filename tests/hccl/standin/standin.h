/* A stand-in for libhccd.so that carries messages between processes of one host.
 *
 * It works as the real one does. A send posts only a notice, here in shared memory. The receiver
 * reads the data from the sender's memory as it posts its receive, and that finishes the send.
 * Peers find each other through an abstract Unix socket named after the address, so no address
 * ever reaches a network.
 *
 * What would corrupt memory in the real library is refused here, and reported as misuse: on stderr
 * and as an event. A transfer through a registration that has outlived its memory is reported too,
 * but succeeds, on the old pages. Each copy of the file that a process loads counts as a process of
 * its own. */
#ifndef STANDIN_H
#define STANDIN_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>
#include <sys/uio.h>

#include "hccd.h"

/* ---- For tests. Addresses are dotted text. ---- */

/* Joins a private network; until then that is $HCCD_STANDIN_NETWORK. On the network "solo" there
 * are no peers: every Connect succeeds, every send finishes at once, and the test plays the
 * clients. */
HCCD_API void StandinJoin(const char *network);
/* Replaces the script, and starts to record events. Each line is "CALL PEER PORT VALUE...", with *
 * for any peer and 0 for any local port. A matching call takes the next value, and the last one
 * repeats. A value is an HcclResult, where 0 lets the call go ahead; for "test" also pending, done,
 * status_error or count_two; for "open" also null; for "imrecv" also pending, which posts a receive
 * that never runs. Returns 0, or the number of the line that it does not understand. */
HCCD_API int StandinScript(const char *script);
/* Moves the events so far into text, one a line, as far as they fit. Returns the bytes written. */
HCCD_API size_t StandinEvents(char *text, size_t capacity);
/* Describes the present in the same way: "open IP", "listening IP:PORT" and "unread IP". A global
 * registration is "registered BYTES", or "used BYTES" if it has uses. Any other is
 * "leftover BYTES". */
HCCD_API size_t StandinState(char *text, size_t capacity);
/* On the solo network, a client connects, or sends a message. Both return 0 on success. */
HCCD_API int StandinArrive(const char *peer);
HCCD_API int StandinInject(const char *peer, const void *data, size_t bytes);

/* ---- Internal. ---- */

enum {
  MAX_CONNECTIONS = 512,
  MAX_HANDLES = 1024,
  MAX_SENDS = 96,
  MAX_RECEIVES = 512,
  ACKNOWLEDGEMENTS_PER_LOOK = 32,
  MAX_HANDSHAKES = 16,
  REQUEST_POOL = 2048,
  RING = 1024
};

typedef enum {
  NOTICE_FREE,
  NOTICE_POSTED,
  NOTICE_READ,
  NOTICE_COLLECTED,
  NOTICE_FAILED
} notice_state;

typedef struct registration registration;

typedef struct {
  uint64_t address;
  uint32_t bytes;
  _Atomic uint32_t state;
} notice;

/* One direction of a connection, in memory that both ends map. */
typedef struct {
  _Alignas(64) _Atomic uint32_t posted;
  _Alignas(64) _Atomic bool sender_closed;
  _Alignas(64) notice notices[RING];
} lane;

typedef struct {
  uint32_t sequence;
  registration *used;
} outbound;

typedef struct {
  enum { INBOUND_FREE, INBOUND_PROBED, INBOUND_STALLED, INBOUND_READ, INBOUND_FAILED } state;
  uint32_t sequence, bytes;
  registration *used;
} inbound;

typedef enum { OPENED, BOUND, CONNECTING, LISTENING, ARRIVING, CONNECTED } conn_state;

typedef struct {
  int socket;
  time_t began;
} handshake;

typedef struct {
  _Atomic uint32_t generation; /* odd while the handle is open */
  atomic_flag in_call;
  conn_state state;
  bool dialed, solo;
  uint32_t arrival; /* counts the clients of the solo network, which send on their newest */
  HcclAddr local, peer;

  int socket; /* listens, or shakes hands */
  handshake handshakes[MAX_HANDSHAKES];
  int handshake_count;

  lane *lanes, *out, *in;
  pid_t peer_pid;
  int peer_memory;            /* the peer's /proc/self/mem */
  uint32_t probed, collected; /* every send before `collected` is */
  int sends, receives, leaked_requests;
  outbound *outbox; /* RING of each */
  inbound *inbox;
} connection;

/* handles.c. The lock guards the table, the script and the events. The data path does without. */
typedef enum { KIND_CONN = 1, KIND_MESSAGE, KIND_SEND, KIND_RECEIVE } handle_kind;
extern pthread_mutex_t standin_lock;
extern connection connections[MAX_HANDLES];
bool is_open(const connection *c);
connection *new_connection(void);
void free_connection(connection *c);
int established_count(void);
void *make_handle(const connection *c, handle_kind kind, uint32_t sequence);
handle_kind kind_of(const void *handle);
uint32_t sequence_of(const void *handle);
/* Returns the connection that a handle belongs to, or NULL after it has reported misuse. Pair it
 * with end_call. */
connection *begin_call(const void *handle, handle_kind kind, HcclResult *refusal);
HcclResult end_call(connection *c, HcclResult result);

/* script.c. These take the lock as they need it, which is recursive. */
enum { SCRIPT_PENDING = -1, SCRIPT_STATUS_ERROR = -2, SCRIPT_COUNT_TWO = -3, SCRIPT_NULL = -4 };
int scripted(const char *call, uint32_t peer, uint16_t local_port);
extern _Atomic bool recording;
void record(const char *format, ...) __attribute__((format(printf, 1, 2)));
HcclResult misuse(const char *kind, HcclResult result);
typedef struct {
  char text[16];
} ip_text;
ip_text dotted(uint32_t ipv4);

/* pages.c */
typedef struct {
  char *start;
  size_t bytes;
  char *old; /* what they held at keep_pages */
  bool replaced;
} pages;
bool can_pin(const pages *p);
bool share_a_page(const pages *a, const pages *b);
/* Once other memory is mapped at the address of kept pages, were_replaced is true. */
void keep_pages(pages *p);
bool were_replaced(pages *p);
void release_pages(pages *p);

/* memory.c. The table has a lock of its own, which is taken after the other. */
/* Finds or makes the registration for a buffer, and points `data` to the pages that it holds.
 * Returns false if the memory cannot be registered. An empty buffer needs none. */
bool take_use(void **data, size_t bytes, registration **used);
void end_use(registration *used, bool given_back);
/* These three need standin_lock. A connection joins as it is built. */
bool table_admits(uint32_t ipv4);
void join_table(uint32_t ipv4);
void leave_table(void);
void describe_memory(char *text, size_t capacity, size_t *used);
void append_line(char *text, size_t capacity, size_t *used, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

#endif
