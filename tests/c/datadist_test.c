#include "podlink/datadist.h"

#include <arpa/inet.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "check.h"

_Static_assert(sizeof(PodlinkDataDistAllocateRequest) == 298, "LLM-DataDist's layout");
_Static_assert(sizeof(PodlinkDataDistCopyRequest) == 44, "LLM-DataDist's layout");
_Static_assert(sizeof(PodlinkDataDistSwitchRoleRequest) == 12, "LLM-DataDist's layout");
_Static_assert(sizeof(PodlinkDataDistPullRequest) == 116, "LLM-DataDist's layout");
_Static_assert(sizeof(PodlinkDataDistPushRequest) == 104, "LLM-DataDist's layout");

enum { PROMPT = 1, DECODER = 2, AMPLE_US = 60000000, UINT8 = 4 };
#define NONE PODLINK_DATADIST_NONE
#define PACKED(request) &(request), sizeof(request)

#define CHECK_ANSWER(call, want, part)                                                     \
  do {                                                                                     \
    PodlinkError error_;                                                                   \
    int32_t code_ = (PodlinkErrorSet(&error_, PODLINK_OK, ""), (call));                    \
    if (code_ != (want) || !strstr(error_.message, part))                                  \
      FAIL("%s gave %d \"%s\", want %d \"%s\"", #call, code_, error_.message, want, part); \
  } while (0)
#define CHECK_DONE(call) CHECK_ANSWER(call, PODLINK_LINK_OK, "")

typedef struct {
  atomic_int out;
  int limit;
} pool;

static void *allocate(void *user_data, int32_t data_type, const int64_t *shape, int32_t rank,
                      size_t bytes) {
  pool *p = user_data;
  CHECK(data_type == UINT8 && rank == 2 && shape[0] == 3 && shape[1] == 4 && bytes == 12);
  void *data = NULL;
  if (p->out == p->limit || posix_memalign(&data, PODLINK_DATADIST_ALIGNMENT, bytes)) return NULL;
  p->out++;
  return data;
}

static void release(void *user_data, void *data) {
  free(data);
  ((pool *)user_data)->out--;
}

static PodlinkDataDistAllocator allocator_of(pool *p) {
  return (PodlinkDataDistAllocator){sizeof(PodlinkDataDistAllocator), allocate, release, p};
}

/* Cache 1 has two tensors of three rows of four bytes. Row 0 is request 7. */
static const struct __attribute__((packed)) {
  PodlinkDataDistAllocateRequest head;
  uint64_t id;
} cache = {{.cache_id = 1,
            .tensor_count = 2,
            .data_type = UINT8,
            .rank = 2,
            .shape = {3, 4},
            .id_count = 1},
           7};
static const PodlinkDataDistDeallocateRequest cache_id = {1};

static PodlinkNode new_node(const char *fabric) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  options.fabric = fabric;
  PodlinkNode node;
  CHECK_OK(PodlinkNodeCreate(&options, &node, ERROR));
  return node;
}

static void link_nodes(PodlinkNode prompt, PodlinkNode decoder) {
  PodlinkDataDistSwitchRoleRequest role = {PODLINK_ROLE_PROMPT, htonl(INADDR_LOOPBACK), 0};
  CHECK_DONE(PodlinkDataDistSwitchRole(prompt, PACKED(role), ERROR));
  PodlinkBytes address;
  CHECK_OK(PodlinkNodeAddress(prompt, &address, ERROR));
  struct {
    UpdateLinkReqInfo head;
    PodlinkLinkEntry entry;
    PodlinkAddressPair pair;
  } request = {{PODLINK_OP_LINK, 1, AMPLE_US, 0},
               {DECODER, PROMPT, 1},
               {role.ip, 0, role.ip, atoi(strchr(address.data, ':') + 1)}};
  CHECK_OK(PodlinkRelease(address.owner, ERROR));
  int32_t results[PODLINK_MAX_LINK_ENTRIES];
  CHECK_EQ(HandleLinkReq(decoder, &request.head, sizeof request, results, 0), PODLINK_LINK_OK);
  CHECK_EQ(results[0], PODLINK_LINK_OK);
  CHECK_ANSWER(PodlinkDataDistSwitchRole(decoder, PACKED(role), ERROR), PODLINK_LINK_LINKS_EXIST,
               "unlink");
}

static void transfer_over(const char *fabric) {
  PodlinkNode prompt = new_node(fabric), decoder = new_node(fabric);
  link_nodes(prompt, decoder);
  pool memory = {.limit = 2};
  PodlinkDataDistAllocator allocator = allocator_of(&memory);
  uint64_t from[2], to[2];
  CHECK_DONE(PodlinkDataDistAllocate(prompt, PACKED(cache), &allocator, from, 2, ERROR));
  CHECK_DONE(PodlinkDataDistAllocate(decoder, PACKED(cache), NULL, to, 2, ERROR));
  memcpy((void *)from[0], "aaaabbbbcccc", 12);
  memcpy((void *)from[1], "AAAABBBBCCCC", 12);
  CHECK_DONE(PodlinkDataDistDeallocate(prompt, PACKED(cache_id), ERROR));

  struct __attribute__((packed)) {
    PodlinkDataDistPullRequest head;
    uint64_t destination, source;
  } blocks = {{.request_id = 7,
               .prefix_id = NONE,
               .peer_cluster_id = PROMPT,
               .source_id = -1,
               .destination_id = 1,
               .timeout_us = AMPLE_US,
               .destination_block_count = 1,
               .source_block_count = 1},
              0,
              1};
  CHECK_DONE(PodlinkDataDistPull(decoder, PACKED(blocks), 0, ERROR));
  PodlinkDataDistPushRequest push = {.source_id = 1,
                                     .source_row = 2,
                                     .peer_cluster_id = DECODER,
                                     .timeout_us = AMPLE_US,
                                     .key_address = to[0] + 4,
                                     .value_address = to[1] + 4,
                                     .destination_id = -1,
                                     .tensors_per_layer = 2};
  CHECK_DONE(PodlinkDataDistPush(prompt, PACKED(push), 0, ERROR));
  push.key_address = 4096;
  CHECK_ANSWER(PodlinkDataDistPush(prompt, PACKED(push), 0, ERROR), PODLINK_LINK_INVALID_PARAMETER,
               "the peer answered");

  PodlinkDataDistPullRequest row = blocks.head;
  row.destination_block_count = row.source_block_count = 0;
  row.destination_row = 2;
  CHECK_EQ(memory.out, 2);
  CHECK_DONE(PodlinkDataDistPull(decoder, PACKED(row), 0, ERROR));
  CHECK_EVENTUALLY(memory.out == 0);
  CHECK_ANSWER(PodlinkDataDistPull(decoder, PACKED(row), 0, ERROR), PODLINK_LINK_CACHE_NOT_FOUND,
               "pull into cache 1 from cluster 1");

  PodlinkDataDistCopyRequest copy = {1, 1, 0, 2, 1, 2, 0};
  CHECK_DONE(PodlinkDataDistCopy(decoder, PACKED(copy), ERROR));
  CHECK(!memcmp((void *)to[0], "bbbbccccabba", 12) && !memcmp((void *)to[1], "BBBBCCCCABBA", 12));
  CHECK_OK(PodlinkRelease(decoder, ERROR));
  CHECK_OK(PodlinkRelease(prompt, ERROR));
}

static void transfers_on_tcp(void) { transfer_over("tcp"); }

static void transfers_on_shm(void) { transfer_over("shm"); }

static void host_memory_comes_back_once(void) {
  PodlinkNode node = new_node(NULL);
  pool memory = {.limit = 1};
  PodlinkDataDistAllocator allocator = allocator_of(&memory);
  CHECK_ANSWER(PodlinkDataDistAllocate(node, PACKED(cache), &allocator, NULL, 0, ERROR),
               PODLINK_LINK_OUT_OF_DEVICE_MEMORY, "allocator");
  CHECK_EQ(memory.out, 0);

  memory.limit = 2;
  CHECK_DONE(PodlinkDataDistAllocate(node, PACKED(cache), &allocator, NULL, 0, ERROR));
  CHECK_DONE(PodlinkDataDistDeallocate(node, PACKED(cache_id), ERROR));
  PodlinkDataDistRemoveIndexRequest key = {7, NONE, 0};
  CHECK_DONE(PodlinkDataDistRemoveIndex(node, PACKED(key), ERROR));
  CHECK_EQ(memory.out, 0);

  uint64_t addresses[2] = {0, 0};
  CHECK_DONE(PodlinkDataDistAllocate(node, PACKED(cache), &allocator, addresses, 1, ERROR));
  PodlinkDataDistGetRequest get = {1, 0};
  PodlinkTensor tensor;
  CHECK_DONE(PodlinkDataDistGet(node, PACKED(get), &tensor, ERROR));
  CHECK((uint64_t)tensor.data == addresses[0] && addresses[1] == 0 && tensor.shape[1] == 4);
  CHECK_OK(PodlinkRelease(node, ERROR));
  CHECK_EQ(memory.out, 1);
  CHECK_OK(PodlinkRelease(tensor.owner, ERROR));
  CHECK_EQ(memory.out, 0);
}

static void bad_arguments_are_invalid_parameters(void) {
  PodlinkNode node = new_node(NULL);
  PodlinkDataDistAllocator allocator = allocator_of(NULL);
  allocator.release = NULL;
  PodlinkDataDistGetRequest get = {1, 0};
  const int invalid = PODLINK_LINK_INVALID_PARAMETER;
  CHECK_ANSWER(PodlinkDataDistAllocate(node, PACKED(cache), &allocator, NULL, 0, ERROR), invalid,
               "release");
  CHECK_ANSWER(PodlinkDataDistAllocate(node, PACKED(cache), NULL, NULL, 2, ERROR), invalid,
               "addresses is NULL");
  CHECK_ANSWER(PodlinkDataDistCopy(node, NULL, 44, ERROR), invalid, "request is NULL");
  CHECK_ANSWER(PodlinkDataDistPull(node, PACKED(get), 0, ERROR), invalid, "16 bytes");
  CHECK_ANSWER(PodlinkDataDistPush(node, PACKED(get), node, ERROR), invalid, "cancellation");
  CHECK_ANSWER(PodlinkDataDistGet(node, PACKED(get), NULL, ERROR), invalid, "tensor is NULL");

  pid_t child = fork();
  if (child == 0) {
    CHECK_ANSWER(PodlinkDataDistDeallocate(node, PACKED(cache_id), ERROR), PODLINK_LINK_FAILED,
                 "fork");
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK_OK(PodlinkRelease(node, ERROR));
  CHECK_ANSWER(PodlinkDataDistDeallocate(node, PACKED(cache_id), ERROR), invalid, "closed");
}

int main(void) {
  RUN(transfers_on_tcp);
  RUN(transfers_on_shm);
  RUN(host_memory_comes_back_once);
  RUN(bad_arguments_are_invalid_parameters);
  return 0;
}
