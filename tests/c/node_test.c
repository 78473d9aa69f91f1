#include <arpa/inet.h>
#include <pthread.h>
#include <stdatomic.h>

#include "check.h"
#include "podlink/datadist.h"

static PodlinkNode open_node(PodlinkNodeOptions options, char address[64]) {
  options.listen = "127.0.0.1:0";
  options.fabric = "tcp";
  PodlinkNode node;
  PodlinkBytes text;
  CHECK_OK(PodlinkNodeCreate(&options, &node, ERROR));
  CHECK_OK(PodlinkNodeAddress(node, &text, ERROR));
  CHECK_EQ(strlen(text.data), text.size);
  strcpy(address, text.data);
  CHECK_OK(PodlinkRelease(text.owner, ERROR));
  return node;
}

static void links_are_checked_and_unlinked(void) {
  char address[64], unused[64];
  PodlinkNode server = open_node(PODLINK_INIT(PodlinkNodeOptions), address);
  PodlinkNode client = open_node(PODLINK_INIT(PodlinkNodeOptions), unused);
  PodlinkPeer peer;
  CHECK_OK(PodlinkNodeLink(client, address, TIMEOUT_US, 0, &peer, ERROR));
  CHECK_OK(PodlinkPeerCheck(peer, TIMEOUT_US, 0, ERROR));

  PodlinkBytes json;
  CHECK_OK(PodlinkNodeRemoteStats(client, address, TIMEOUT_US, 0, &json, ERROR));
  CHECK_CONTAINS(json.data, "\"dialed\":false");
  CHECK_OK(PodlinkRelease(json.owner, ERROR));

  CHECK_OK(PodlinkPeerUnlink(peer, false, TIMEOUT_US, 0, ERROR));
  CHECK_FAILS(PodlinkPeerCheck(peer, TIMEOUT_US, 0, ERROR), PODLINK_UNAVAILABLE, "unlinked");
  CHECK_OK(PodlinkRelease(client, ERROR));
  CHECK_OK(PodlinkRelease(peer, ERROR));
  CHECK_OK(PodlinkRelease(server, ERROR));
}

static void packed_requests_link_check_and_unlink(void) {
  char address[64], unused[64];
  PodlinkNode server = open_node(PODLINK_INIT(PodlinkNodeOptions), address);
  PodlinkNode client = open_node(PODLINK_INIT(PodlinkNodeOptions), unused);
  uint32_t loopback = htonl(INADDR_LOOPBACK);
  struct {
    UpdateLinkReqInfo head;
    PodlinkLinkEntry entry;
    PodlinkAddressPair pair;
  } request = {{PODLINK_OP_LINK, 1, TIMEOUT_US, 0},
               {1, 2, 1},
               {loopback, 0, loopback, (uint16_t)atoi(strchr(address, ':') + 1)}};
  CHECK_EQ(sizeof request, 20 + 20 + 12);
  PodlinkCheckLinkRequest check = {2, TIMEOUT_US};
  int32_t results[PODLINK_MAX_LINK_ENTRIES] = {-1, -1};

  CHECK_EQ(HandleLinkReq(client, &request.head, sizeof request, results, 0), PODLINK_LINK_OK);
  CHECK(results[0] == PODLINK_LINK_OK && results[1] == -1);
  CHECK_EQ(PodlinkHandleCheckLinkReq(client, &check, sizeof check), PODLINK_LINK_OK);
  HandleLinkReq(client, &request.head, sizeof request, results, 0);
  CHECK_EQ(results[0], PODLINK_LINK_ALREADY_LINKED);

  request.head.operation = PODLINK_OP_UNLINK;
  CHECK_EQ(HandleLinkReq(client, &request.head, sizeof request, results, 0), PODLINK_LINK_OK);
  CHECK_EQ(PodlinkHandleCheckLinkReq(client, &check, sizeof check), PODLINK_LINK_NOT_LINKED);
  CHECK_OK(PodlinkRelease(client, ERROR));
  CHECK_EQ(HandleLinkReq(client, &request.head, sizeof request, results, 0),
           PODLINK_LINK_INVALID_PARAMETER);
  CHECK_OK(PodlinkRelease(server, ERROR));
}

static void each_entry_has_its_reason(void) {
  char address[64], unused[64];
  PodlinkNode server = open_node(PODLINK_INIT(PodlinkNodeOptions), address);
  PodlinkNode client = open_node(PODLINK_INIT(PodlinkNodeOptions), unused);
  uint32_t loopback = htonl(INADDR_LOOPBACK);
  struct {
    struct UpdateLinkReqInfo head;
    struct Peer {
      PodlinkLinkEntry entry;
      PodlinkAddressPair pair;
    } peers[3];
  } request = {.head = {PODLINK_OP_LINK, 3, TIMEOUT_US, 0}};
  uint16_t port = (uint16_t)atoi(strchr(address, ':') + 1);
  for (int i = 0; i < 3; i++)
    request.peers[i] = (struct Peer){{1, 2, 1}, {loopback, 0, loopback, port}};
  int32_t results[PODLINK_MAX_LINK_ENTRIES];
  PodlinkError reasons[3], error;
  memset(reasons, 'x', sizeof reasons);

  CHECK_EQ(PodlinkHandleLinkReq(client, &request, sizeof request, results, 0, 0, reasons, 2, NULL),
           PODLINK_LINK_OK);
  CHECK(results[0] == PODLINK_LINK_OK && reasons[0].code == PODLINK_OK && !*reasons[0].message);
  CHECK(results[1] == PODLINK_LINK_DUPLICATE && reasons[1].code == PODLINK_INVALID_ARGUMENT);
  CHECK_CONTAINS(reasons[1].message, "entry 0 has the same id");
  CHECK(results[2] == PODLINK_LINK_DUPLICATE && *reasons[2].message == 'x');

  CHECK_EQ(PodlinkHandleLinkReq(client, &request, 19, results, 0, 0, NULL, 0, &error),
           PODLINK_LINK_INVALID_PARAMETER);
  CHECK_CONTAINS(error.message, "it has 19 bytes");
  PodlinkDataDistSwitchRoleRequest mix = {PODLINK_ROLE_MIX, 0, 0};
  CHECK_OK(PodlinkRelease(server, ERROR));
  server = open_node(PODLINK_INIT(PodlinkNodeOptions), address);
  CHECK_OK(PodlinkDataDistSwitchRole(server, &mix, sizeof mix, ERROR));
  PodlinkHandleLinkReq(server, &request, sizeof request, results, 0, 0, reasons, 3, NULL);
  CHECK_CONTAINS(reasons[2].message, "mix role");
  CHECK_OK(PodlinkRelease(server, ERROR));
  CHECK_OK(PodlinkRelease(client, ERROR));
  CHECK_EQ(PodlinkHandleLinkReq(client, &request, sizeof request, results, 0, 0, NULL, 0, &error),
           PODLINK_LINK_INVALID_PARAMETER);
  CHECK_CONTAINS(error.message, "handle");
}

static void the_first_options_are_enough(void) {
  PodlinkNodeOptions options;
  memset(&options, 0xff, sizeof options); /* what lies past the size must not be read */
  options.struct_size = offsetof(PodlinkNodeOptions, fabric);
  options.listen = "127.0.0.3:0";
  PodlinkNode node;
  PodlinkBytes address;
  CHECK_OK(PodlinkNodeCreate(&options, &node, ERROR));
  CHECK_OK(PodlinkNodeAddress(node, &address, ERROR));
  CHECK_CONTAINS(address.data, "127.0.0.3:");
  CHECK_OK(PodlinkRelease(address.owner, ERROR));
  CHECK_OK(PodlinkRelease(node, ERROR));
}

static void options_from_a_later_version_pass_unless_they_ask_for_more(void) {
  struct {
    PodlinkNodeOptions known;
    uint64_t later[64]; /* more than the struct will ever grow */
  } options = {{.struct_size = sizeof options}, {0}};
  PodlinkNode node;
  CHECK_OK(PodlinkNodeCreate(&options.known, &node, ERROR));
  CHECK_OK(PodlinkRelease(node, ERROR));
  options.later[63] = 1;
  CHECK_FAILS(PodlinkNodeCreate(&options.known, &node, ERROR), PODLINK_INVALID_ARGUMENT,
              "does not have");
  CHECK_EQ(node, 0);
}

static void *fetch_until_cancelled(void *argument) {
  PodlinkHandle *handles = argument;
  PodlinkLogLevel level;
  PodlinkBytes text;
  CHECK_FAILS(PodlinkLogFetch(handles[0], PODLINK_FOREVER, handles[1], &level, &text, ERROR),
              PODLINK_CANCELLED, "");
  return NULL;
}

static void a_wait_ends_by_time_out_or_cancellation(void) {
  PodlinkHandle handles[2];
  PodlinkLogLevel level;
  PodlinkBytes text;
  CHECK_OK(PodlinkLogCreate(PODLINK_LOG_INFO, NULL, NULL, &handles[0], ERROR));
  CHECK_OK(PodlinkCancellationCreate(&handles[1], ERROR));
  for (int64_t timeout_us = 0; timeout_us <= 1000; timeout_us += 1000) {
    CHECK_FAILS(PodlinkLogFetch(handles[0], timeout_us, handles[1], &level, &text, ERROR),
                PODLINK_DEADLINE_EXCEEDED, "");
  }
  pthread_t thread;
  pthread_create(&thread, NULL, fetch_until_cancelled, handles);
  CHECK_OK(PodlinkCancel(handles[1], ERROR));
  pthread_join(thread, NULL);
  CHECK_FAILS(PodlinkLogFetch(handles[0], INT64_MAX, handles[1], &level, &text, ERROR),
              PODLINK_CANCELLED, "");
  for (int i = 0; i < 2; i++) CHECK_OK(PodlinkRelease(handles[i], ERROR));
}

typedef struct {
  PodlinkLog log;
  bool release_from_callback;
  atomic_int records;
} Sink;

static void count_record(PodlinkLogLevel level, const char *text, void *user_data) {
  Sink *sink = user_data;
  CHECK(level >= PODLINK_LOG_DEBUG && level <= PODLINK_LOG_ERROR && strlen(text) > 0);
  if (sink->release_from_callback) CHECK_OK(PodlinkRelease(sink->log, ERROR));
  sink->records++;
}

static void log_some_links(Sink *sink) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  CHECK_OK(PodlinkLogCreate(PODLINK_LOG_DEBUG, count_record, sink, &sink->log, ERROR));
  options.log = sink->log;
  char address[64], unused[64];
  PodlinkNode server = open_node(PODLINK_INIT(PodlinkNodeOptions), address);
  PodlinkNode client = open_node(options, unused);
  PodlinkPeer peer;
  CHECK_OK(PodlinkNodeLink(client, address, TIMEOUT_US, 0, &peer, ERROR));
  CHECK_OK(PodlinkPeerUnlink(peer, false, TIMEOUT_US, 0, ERROR));
  CHECK_OK(PodlinkRelease(peer, ERROR));
  CHECK_OK(PodlinkRelease(client, ERROR));
  CHECK_OK(PodlinkRelease(server, ERROR));
}

static void releasing_a_log_delivers_what_is_queued(void) {
  Sink sink = {0};
  log_some_links(&sink);
  CHECK_OK(PodlinkRelease(sink.log, ERROR));
  CHECK(sink.records > 0);
}

static void a_log_callback_may_release_its_log(void) {
  static Sink sink = {.release_from_callback = true};
  log_some_links(&sink);
  CHECK_EVENTUALLY(sink.records == 1);
}

int main(void) {
  RUN(links_are_checked_and_unlinked);
  RUN(packed_requests_link_check_and_unlink);
  RUN(each_entry_has_its_reason);
  RUN(the_first_options_are_enough);
  RUN(options_from_a_later_version_pass_unless_they_ask_for_more);
  RUN(a_wait_ends_by_time_out_or_cancellation);
  RUN(releasing_a_log_delivers_what_is_queued);
  RUN(a_log_callback_may_release_its_log);
}
