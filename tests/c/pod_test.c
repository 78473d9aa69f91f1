#include "podlink/pod.h"

#include <pthread.h>
#include <stdatomic.h>

#include "check.h"

#define FOREVER PODLINK_FOREVER, 0

static PodlinkCompilationKey key_of(const char *prefix) {
  PodlinkCompilationKey key = PODLINK_INIT(PodlinkCompilationKey);
  key.prefix = prefix;
  key.prefix_bytes = strlen(prefix);
  return key;
}

static PodlinkCode add(PodlinkCompilation compilation, PodlinkFetchTarget target, const char *code,
                       PodlinkError *error) {
  PodlinkProgram program = PODLINK_INIT(PodlinkProgram);
  program.data = program.metadata = code;
  program.size = strlen(code);
  program.metadata_bytes = 1;
  program.may_modify_variables = true;
  return PodlinkCompilationAddProgram(compilation, target, &program, error);
}

static PodlinkCode compile_two_cores(void *calls, PodlinkCompilation compilation,
                                     PodlinkError *error) {
  ++*(int *)calls;
  CHECK_OK(add(compilation, PODLINK_FETCH_MAIN, "zero", ERROR));
  CHECK_OK(add(compilation, PODLINK_FETCH_MAIN, "one", ERROR));
  return add(compilation, PODLINK_FETCH_SHARDING, "shard", error);
}

static PodlinkCode compile_badly(void *text, PodlinkCompilation compilation, PodlinkError *error) {
  CHECK_OK(add(compilation, PODLINK_FETCH_MAIN, "half", ERROR));
  return PodlinkErrorSet(error, PODLINK_UNIMPLEMENTED, text);
}

static PodlinkCode fingerprint(void *calls, const void **data, size_t *size, PodlinkError *error) {
  (void)error;
  ++*(int *)calls;
  *data = "print";
  *size = 5;
  return PODLINK_OK;
}

static void check_and_release(const void *data, size_t size, PodlinkHandle owner,
                              const char *want) {
  CHECK_EQ(size, strlen(want));
  CHECK(memcmp(data, want, size) == 0);
  CHECK_OK(PodlinkRelease(owner, ERROR));
}

static void check_entry(PodlinkEntryRef entry, const char *want) {
  PodlinkProgram program = PODLINK_INIT(PodlinkProgram);
  CHECK_OK(CompilationCacheEntryRefGet(entry, &program, ERROR));
  check_and_release(program.data, program.size, program.owner, want);
}

static void a_key_is_compiled_once_and_evicted_with_its_last_reference(void) {
  PodlinkCompilationCache cache;
  PodlinkRefHolder holder;
  CHECK_FAILS(PodlinkCompilationCacheCreate(-1, &cache, ERROR), PODLINK_INVALID_ARGUMENT, "-1");
  CHECK_OK(PodlinkCompilationCacheCreate(100, &cache, ERROR));
  CHECK_OK(MakePerStepRefHolder(cache, &holder, ERROR));

  int compilations = 0, fingerprints = 0;
  PodlinkCompilationKey key = key_of("p");
  key.has_guaranteed_const = true;
  key.guaranteed_const_fingerprint = fingerprint;
  key.user_data = &fingerprints;
  int64_t uid, again;
  PodlinkCoreList list;
  CHECK_FAILS(CompileIfKeyAbsent(cache, &key, 0, &uid, &list, compile_badly, "op", FOREVER, ERROR),
              PODLINK_UNIMPLEMENTED, "op");
  CHECK_OK(CompileIfKeyAbsent(cache, &key, holder, &uid, NULL, compile_two_cores, &compilations,
                              FOREVER, ERROR));
  CHECK_OK(CompileIfKeyAbsent(cache, &key, 0, &again, &list, compile_two_cores, &compilations, 0, 0,
                              ERROR));
  CHECK(uid == again && compilations == 1 && fingerprints == 2 && list.count == 2);
  CHECK(!list.cores[0].has_sharding && list.cores[1].has_sharding);
  CHECK(list.cores[1].may_modify_variables && strcmp(list.cores[1].proto_key, "p||print:1") == 0);

  PodlinkEntryRef entry;
  CHECK_OK(TpuCompilationCacheLookup(cache, "p||print:1", 10, &entry, ERROR));
  check_entry(entry, "one");
  CHECK_FAILS(MarkEntryForEviction(cache, uid, ERROR), PODLINK_INTERNAL, "manual");
  CHECK_OK(TpuCompilationCacheRelease(cache, uid, ERROR));
  CHECK_FAILS(TpuCompilationCacheRelease(cache, uid, ERROR), PODLINK_FAILED_PRECONDITION, "manual");
  CHECK_OK(MarkEntryForEviction(cache, uid, ERROR));
  CHECK_OK(PodlinkRelease(holder, ERROR));
  CHECK_OK(ToSubEntryRef(entry, PODLINK_FETCH_SHARDING, ERROR));
  check_entry(entry, "shard");
  CHECK_OK(PodlinkRelease(entry, ERROR));

  PodlinkCoreList gone;
  CHECK_FAILS(GetKeysFromUid(cache, uid, &gone, ERROR), PODLINK_NOT_FOUND, "uid");
  CHECK_OK(PodlinkRelease(cache, ERROR));
  check_and_release(list.cores[1].metadata, list.cores[1].metadata_bytes, list.owner, "o");
}

static void an_unfinished_compilation_is_unseen_and_passes_on(void) {
  PodlinkCompilationCache cache;
  CHECK_OK(PodlinkCompilationCacheCreate(100, &cache, ERROR));
  PodlinkCompilationKey key = key_of("k");
  PodlinkEntryRef entry;
  PodlinkCompilation first, second;
  CHECK_OK(PodlinkCompilationBegin(cache, &key, 0, 0, &entry, &first, ERROR));
  CHECK_OK(add(first, PODLINK_FETCH_MAIN, "first", ERROR));
  CHECK_FAILS(TpuCompilationCacheLookup(cache, "k:0", 3, &entry, ERROR), PODLINK_NOT_FOUND, "k:0");
  CHECK_FAILS(PodlinkCompilationBegin(cache, &key, 1000, 0, &entry, &second, ERROR),
              PODLINK_DEADLINE_EXCEEDED, "\"k\"");
  CHECK_OK(PodlinkRelease(first, ERROR));

  CHECK_OK(PodlinkCompilationBegin(cache, &key, 0, 0, &entry, &second, ERROR));
  CHECK_OK(PodlinkRelease(cache, ERROR));
  CHECK_OK(add(second, PODLINK_FETCH_MAIN, "second", ERROR));
  CHECK_OK(PodlinkCompilationComplete(second, &entry, ERROR));
  CHECK_OK(PodlinkRelease(second, ERROR));
  check_entry(entry, "second");
  CHECK_OK(PodlinkRelease(entry, ERROR));
}

static void count(void *ends) { ++*(int *)ends; }

static void a_manager_holds_the_hosts_own_objects(void) {
  PodlinkResourceMgr manager;
  PodlinkResource resource;
  int ends = 0;
  void *object;
  CHECK_OK(PodlinkResourceMgrCreate("home", &manager, ERROR));
  CHECK_OK(PodlinkResourceCreate(&ends, count, &resource, ERROR));
  CHECK_OK(ResourceMgrCreate(manager, NULL, "T", "n", resource, ERROR));
  CHECK_OK(PodlinkResourceCreate(&ends, count, &resource, ERROR));
  CHECK_FAILS(ResourceMgrCreate(manager, "home", "T", "n", resource, ERROR), PODLINK_ALREADY_EXISTS,
              "\"n\"");
  CHECK_EQ(ends, 1);

  CHECK_OK(ResourceMgrLookup(manager, NULL, "T", "n", &resource, ERROR));
  CHECK_OK(PodlinkRelease(manager, ERROR));
  CHECK_FAILS(MarkEntryForEviction(resource, 0, ERROR), PODLINK_INVALID_ARGUMENT, "not a compil");
  CHECK_OK(PodlinkResourceObject(resource, &object, ERROR));
  CHECK(object == &ends && ends == 1);
  CHECK_OK(PodlinkRelease(resource, ERROR));
  CHECK_EQ(ends, 2);
}

static void a_pod_state_serves_its_cache_and_survives_a_failed_replacement(void) {
  PodlinkResourceMgr manager;
  PodlinkCompilationCache cache;
  PodlinkPodState state;
  CHECK_OK(PodlinkResourceMgrCreate(NULL, &manager, ERROR));
  CHECK_OK(PodlinkCompilationCacheCreate(100, &cache, ERROR));
  CHECK(!HasTPUPodState(0) && !HasTPUPodState(manager) && !HasTPUPodState(cache));
  CHECK_FAILS(GetTPUPodState(0, &state, ERROR), PODLINK_INTERNAL, "manager");
  CHECK_FAILS(GetTPUPodState(manager, &state, ERROR), PODLINK_FAILED_PRECONDITION, "none");
  PodlinkCompilationKey key = key_of("k");
  int64_t uid;
  CHECK_OK(
      CompileIfKeyAbsent(cache, &key, 0, &uid, NULL, compile_two_cores, &(int){0}, FOREVER, ERROR));

  PodlinkBytes address, config, untouched = {.size = 7};
  int32_t port, devices[] = {8, 4};
  CHECK_OK(GetServerAddressAndPort(&address, &port, ERROR));
  CHECK_OK(ConstructTpuPodState(manager, devices, 2, cache, &config, ERROR));
  CHECK_CONTAINS(config.data, address.data);
  CHECK_CONTAINS(config.data, "[8,4]");

  PodlinkNodeOptions taken = PODLINK_INIT(PodlinkNodeOptions);
  taken.listen = address.data;
  CHECK_OK(PodlinkPodStateConfigure(&taken, ERROR));
  CHECK(ConstructTpuPodState(manager, devices, 2, cache, &untouched, NULL) != PODLINK_OK);
  CHECK(untouched.size == 7 && HasTPUPodState(manager));

  PodlinkRpcLookup client;
  PodlinkProgram program = PODLINK_INIT(PodlinkProgram);
  CHECK_OK(PodlinkRpcLookupCreate(address.data, 0, &client, ERROR));
  CHECK_OK(GetTpuProgram(client, "k:0", 3, &program, PODLINK_FETCH_SHARDING, FOREVER, ERROR));
  CHECK(program.is_empty);
  CHECK_OK(PodlinkRelease(program.owner, ERROR));
  CHECK_OK(GetTpuProgramByUid(client, uid, 1, &program, PODLINK_FETCH_MAIN, FOREVER, ERROR));
  CHECK_OK(PodlinkRelease(client, ERROR));

  /* With the state gone, its port can be had again. */
  CHECK_OK(ResourceMgrDelete(manager, NULL, PODLINK_POD_STATE_TYPE, PODLINK_POD_STATE_NAME, ERROR));
  CHECK_OK(ConstructTpuPodState(manager, devices, 2, cache, &untouched, ERROR));
  CHECK_OK(PodlinkPodStateConfigure(NULL, ERROR));
  PodlinkHandle rest[] = {manager, cache, address.owner, config.owner, untouched.owner};
  for (size_t i = 0; i < sizeof rest / sizeof *rest; i++) CHECK_OK(PodlinkRelease(rest[i], ERROR));
  check_and_release(program.data, program.size, program.owner, "one");
}

static PodlinkPod host, member;
static atomic_int turns;

static bool waiting(const char *figure) {
  PodlinkBytes stats;
  CHECK_OK(PodlinkPodStats(host, &stats, ERROR));
  bool found = strstr(stats.data, figure);
  CHECK_OK(PodlinkRelease(stats.owner, ERROR));
  return found;
}

static void *ask(void *pod) {
  PodlinkBytes program;
  PodlinkPodTurn turn;
  CHECK_OK(PodlinkPodBegin(*(PodlinkPod *)pod, "k", 1, FOREVER, &program, &turn, ERROR));
  if (turn) {
    bool accepted;
    turns++;
    CHECK_OK(PodlinkPodComplete(turn, "program", 7, FOREVER, &accepted, &program, ERROR));
    CHECK(accepted && !program.owner);
    CHECK_OK(PodlinkRelease(turn, ERROR));
  } else {
    check_and_release(program.data, program.size, program.owner, "program");
  }
  return NULL;
}

static void *expect_failure(void *pod) {
  PodlinkBytes program;
  PodlinkPodTurn turn;
  CHECK_FAILS(PodlinkPodBegin(*(PodlinkPod *)pod, "k", 1, FOREVER, &program, &turn, ERROR),
              PODLINK_UNIMPLEMENTED, "no such op");
  return NULL;
}

/* Takes the turn, lets eight threads wait, and then fails with `status`, or gives up if NULL. */
static void end_turn_while_eight_wait(void *(*waiter)(void *), const PodlinkError *status) {
  PodlinkBytes program;
  PodlinkPodTurn turn;
  pthread_t threads[8];
  CHECK_OK(PodlinkPodBegin(member, "k", 1, FOREVER, &program, &turn, ERROR));
  for (int i = 0; i < 8; i++) pthread_create(&threads[i], NULL, waiter, i % 2 ? &host : &member);
  CHECK_EVENTUALLY(waiting("\"waiting\":8"));
  if (status) CHECK_OK(PodlinkPodFail(turn, status, FOREVER, ERROR));
  CHECK_OK(PodlinkRelease(turn, ERROR));
  for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
}

static void waiters_share_an_error_and_one_takes_over_a_released_turn(void) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  options.fabric = "tcp";
  PodlinkNode nodes[2];
  PodlinkBytes address;
  for (int i = 0; i < 2; i++) CHECK_OK(PodlinkNodeCreate(&options, &nodes[i], ERROR));
  CHECK_OK(PodlinkNodeAddress(nodes[0], &address, ERROR));
  CHECK_OK(PodlinkPodHost(nodes[0], (int32_t[]){8}, 1, NULL, &host, ERROR));
  CHECK_OK(PodlinkPodJoin(nodes[1], address.data, NULL, FOREVER, &member, ERROR));

  PodlinkError failure = {.code = PODLINK_UNIMPLEMENTED, .message = "no such op"};
  end_turn_while_eight_wait(expect_failure, &failure);
  end_turn_while_eight_wait(ask, NULL);
  CHECK_EQ(turns, 1);
  PodlinkHandle all[] = {address.owner, nodes[0], nodes[1], host, member};
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) CHECK_OK(PodlinkRelease(all[i], ERROR));
}

int main(void) {
  RUN(a_key_is_compiled_once_and_evicted_with_its_last_reference);
  RUN(an_unfinished_compilation_is_unseen_and_passes_on);
  RUN(a_manager_holds_the_hosts_own_objects);
  RUN(a_pod_state_serves_its_cache_and_survives_a_failed_replacement);
  RUN(waiters_share_an_error_and_one_takes_over_a_released_turn);
  return 0;
}
