#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "check.h"

static void version_and_code_names(void) {
  CHECK(strcmp(PodlinkVersion(), PODLINK_VERSION) == 0);
  CHECK(strcmp(PodlinkCodeName(PODLINK_UNAUTHENTICATED), "UNAUTHENTICATED") == 0);
  CHECK(strcmp(PodlinkCodeName(-1), "UNKNOWN") == 0);
  CHECK_OK(PodlinkPing(ERROR));
}

static void long_text_is_cut_between_characters(void) {
  char text[8001] = "x";
  while (strlen(text) < 7990) strcat(text, "\xe2\x82\xac");
  PodlinkError error;
  CHECK_EQ(PodlinkErrorSet(&error, PODLINK_ABORTED, text + 1), PODLINK_ABORTED);
  size_t size = strlen(error.message);
  CHECK(size < sizeof error.message && size > sizeof error.message - 8);
  CHECK(strcmp(error.message + size - 6, "\xe2\x82\xac...") == 0);
}

static void a_released_handle_stays_stale_when_its_slot_is_reused(void) {
  PodlinkCancellation first, second;
  CHECK_OK(PodlinkCancellationCreate(&first, ERROR));
  CHECK_OK(PodlinkRelease(first, ERROR));
  CHECK_OK(PodlinkCancellationCreate(&second, ERROR));
  CHECK_FAILS(PodlinkCancel(first, ERROR), PODLINK_INVALID_ARGUMENT,
              "PodlinkCancel: the cancellation is closed");
  CHECK_FAILS(PodlinkRelease(first, ERROR), PODLINK_INVALID_ARGUMENT, "was released");
  CHECK_OK(PodlinkCancel(second, ERROR));
  CHECK_OK(PodlinkRelease(second, ERROR));
  CHECK_OK(PodlinkRelease(0, ERROR));
  CHECK_FAILS(PodlinkRelease(UINT64_MAX, ERROR), PODLINK_INVALID_ARGUMENT, "not a handle");
}

enum { RACED = 5000, RACERS = 3 };
static PodlinkCancellation raced[RACED];
static atomic_int releases;

static void *use_and_release(void *unused) {
  for (int i = 0; i < RACED; i++) {
    PodlinkCode code = PodlinkCancel(raced[i], NULL);
    CHECK(code == PODLINK_OK || code == PODLINK_INVALID_ARGUMENT);
    if (PodlinkRelease(raced[i], NULL) == PODLINK_OK) releases++;
  }
  return unused;
}

static void exactly_one_of_racing_releases_succeeds(void) {
  for (int i = 0; i < RACED; i++) CHECK_OK(PodlinkCancellationCreate(&raced[i], ERROR));
  pthread_t threads[RACERS];
  for (int i = 0; i < RACERS; i++) pthread_create(&threads[i], NULL, use_and_release, NULL);
  for (int i = 0; i < RACERS; i++) pthread_join(threads[i], NULL);
  CHECK_EQ(releases, RACED);
}

static void a_forked_child_is_refused_and_the_parent_unharmed(void) {
  PodlinkCancellation cancellation;
  CHECK_OK(PodlinkCancellationCreate(&cancellation, ERROR));
  pid_t child = fork();
  if (child == 0) {
    CHECK_FAILS(PodlinkRelease(cancellation, ERROR), PODLINK_FAILED_PRECONDITION, "spawn");
    _exit(0);
  }
  int status;
  CHECK_EQ(waitpid(child, &status, 0), child);
  CHECK_EQ(status, 0);
  CHECK_OK(PodlinkRelease(cancellation, ERROR));
}

int main(void) {
  RUN(version_and_code_names);
  RUN(long_text_is_cut_between_characters);
  RUN(a_released_handle_stays_stale_when_its_slot_is_reused);
  RUN(exactly_one_of_racing_releases_succeeds);
  RUN(a_forked_child_is_refused_and_the_parent_unharmed);
}
