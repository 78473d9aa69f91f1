/* Calls the four core functions: QueueRequest, OnRequestFinished, TaskRunnerGetNext and
 * HandleLinkReq. */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <podlink/podlink.h>

static PodlinkError error;

static void check(PodlinkCode code) {
  if (code == PODLINK_OK) return;
  fprintf(stderr, "%s: %s\n", PodlinkCodeName(code), error.message);
  exit(1);
}

/* With no owner and no release function, the library copies it. */
static PodlinkTensor scalar(int64_t *value) {
  return (PodlinkTensor){.data = value, .data_bytes = sizeof *value, .dtype = {PODLINK_INT, 64}};
}

static void respond(const PodlinkTensor *tensor, bool is_dead, const PodlinkError *status,
                    void *who) {
  if (status->code != PODLINK_OK || is_dead) {
    printf("%s got no value: %s\n", (char *)who, status->message);
  } else {
    printf("%s got %" PRId64 "\n", (char *)who, *(const int64_t *)tensor->data);
  }
}

static void answer_a_request_once(void) {
  PodlinkResponseCache cache;
  check(PodlinkResponseCacheCreate(NULL, &cache, &error));
  const int64_t request_id = GetUniqueRequestId(), step_id = 1;
  char *callers[] = {"the request", "its retry"};
  for (int i = 0; i < 2; i++) {
    if (QueueRequest(cache, request_id, step_id, respond, callers[i])) continue;
    int64_t answer = 42;
    const PodlinkTensor tensor = scalar(&answer);
    OnRequestFinished(cache, request_id, &tensor, false, NULL);
  }
  PodlinkRelease(cache, NULL);
}

static void read_a_task_runner(void) {
  PodlinkSource source;
  PodlinkTaskRunner runner;
  check(PodlinkSourceCreate(PODLINK_UNKNOWN_CARDINALITY, &source, &error));
  check(TaskRunnerCreate(NULL, NULL, source, &runner, &error));
  for (int64_t n = 0; n < 3; n++) {
    const PodlinkTensor tensor = scalar(&n);
    const PodlinkBatch element = {.tensors = &tensor, .count = 1};
    const PodlinkBatchList elements = {.batches = &element, .count = 1};
    check(PodlinkSourcePut(source, &elements, PODLINK_FOREVER, 0, &error));
  }
  check(PodlinkSourceEnd(source, NULL, &error));

  for (;;) {
    PodlinkGetElementResult result = PODLINK_INIT(PodlinkGetElementResult);
    check(TaskRunnerGetNext(runner, NULL, &result, &error));
    if (result.end_of_sequence) break;
    printf("element %" PRId64 "\n", *(const int64_t *)result.components.tensors[0].data);
    PodlinkRelease(result.components.owner, NULL);
  }
  PodlinkRelease(runner, NULL);
  PodlinkRelease(source, NULL);
}

static void link_two_nodes(void) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  PodlinkNode prompt, decoder;
  PodlinkBytes address;
  check(PodlinkNodeCreate(&options, &prompt, &error));
  check(PodlinkNodeCreate(NULL, &decoder, &error));
  check(PodlinkNodeAddress(prompt, &address, &error));
  const uint16_t port = (uint16_t)atoi(strchr(address.data, ':') + 1);
  PodlinkRelease(address.owner, NULL);

  const struct {
    UpdateLinkReqInfo head;
    PodlinkLinkEntry entry;
    PodlinkAddressPair pair;
  } request = {
      {.operation = PODLINK_OP_LINK, .count = 1, .timeout_us = 60000000},
      {.local_cluster_id = 7, .remote_cluster_id = 101, .pair_count = 1},
      {.remote_ip = inet_addr("127.0.0.1"), .remote_port = port},
  };
  int32_t results[PODLINK_MAX_LINK_ENTRIES];
  HandleLinkReq(decoder, &request.head, sizeof request, results, 0);
  printf("the link gave %d\n", results[0]);

  PodlinkError reason;
  PodlinkHandleLinkReq(decoder, &request, sizeof request, results, 0, 0, &reason, 1, NULL);
  printf("a second gave %d: %s\n", results[0], reason.message);
  PodlinkRelease(decoder, NULL);
  PodlinkRelease(prompt, NULL);
}

int main(void) {
  answer_a_request_once();
  read_a_task_runner();
  link_two_nodes();
  return 0;
}
