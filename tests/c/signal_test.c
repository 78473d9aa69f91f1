/* The host's signals stay the host's. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "check.h"
#include "podlink/podlink.h"

#define EACH_SIGNAL(name)                                                                    \
  for (int all_[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGALRM, SIGTERM, SIGSTKFLT, SIGCHLD, \
                     SIGPROF, SIGURG, SIGIO, SIGWINCH, SIGRTMIN, SIGRTMAX, 0},               \
           *at_ = all_, name;                                                                \
       (name = *at_); at_++)

static PodlinkNode server, client;
static PodlinkPeer peer;
static atomic_int handled;
static atomic_bool done;

static sigset_t every_signal(void) {
  sigset_t set;
  sigemptyset(&set);
  EACH_SIGNAL(number) sigaddset(&set, number);
  return set;
}

static void *use_the_library(void *unused) {
  PodlinkBytes json;
  CHECK_OK(PodlinkPeerCheck(peer, TIMEOUT_US, 0, ERROR));
  CHECK_OK(PodlinkNodeStats(client, &json, ERROR));
  CHECK(json.data[0] == '{' && json.data[json.size - 1] == '}');
  CHECK_CONTAINS(json.data, "\"state\":\"up\"");
  CHECK_OK(PodlinkRelease(json.owner, ERROR));
  return unused;
}

/* A thread's first call is the one that sets it up for Go. */
static void blocked_signals_stay_pending_whoever_calls_the_library(void) {
  sigset_t set = every_signal();
  pthread_sigmask(SIG_BLOCK, &set, NULL);
  int waiting = signalfd(-1, &set, SFD_NONBLOCK);
  EACH_SIGNAL(number) {
    kill(getpid(), number);
    pthread_t caller;
    pthread_create(&caller, NULL, use_the_library, NULL);
    pthread_join(caller, NULL);
    use_the_library(NULL);
    struct signalfd_siginfo info;
    CHECK_EQ(read(waiting, &info, sizeof info), sizeof info);
    CHECK_EQ(info.ssi_signo, number);

    kill(getpid(), number);
    use_the_library(NULL);
    CHECK_EQ(sigtimedwait(&set, NULL, &(struct timespec){0}), number);
  }
  close(waiting);
  pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

static void handle_with_a_large_frame(int number) {
  volatile char frame[100000];
  for (size_t i = 0; i < sizeof frame; i += 8) frame[i] = (char)number;
  handled++;
}

static void *pester(void *caller) {
  sigset_t set = every_signal();
  pthread_sigmask(SIG_BLOCK, &set, NULL);
  while (!done) EACH_SIGNAL(number) {
      kill(getpid(), number);
      pthread_kill(*(pthread_t *)caller, number);
      usleep(200);
    }
  return NULL;
}

static void a_handler_may_interrupt_calls(int flags) {
  EACH_SIGNAL(number) {
    struct sigaction action = {.sa_handler = handle_with_a_large_frame, .sa_flags = flags};
    action.sa_mask = every_signal();
    sigaction(number, &action, NULL);
  }
  pthread_t self = pthread_self(), pest;
  handled = done = 0;
  pthread_create(&pest, NULL, pester, &self);
  while (handled < 3000) use_the_library(NULL);
  done = true;
  pthread_join(pest, NULL);
}

__attribute__((unused)) static void a_handler_on_the_signal_stack_may_interrupt_calls(void) {
  a_handler_may_interrupt_calls(SA_ONSTACK);
}

__attribute__((unused)) static void a_plain_handler_may_interrupt_calls(void) {
  a_handler_may_interrupt_calls(SA_RESTART);
}

static void *cancel_once_handled(void *cancellation) {
  sigset_t set = every_signal();
  pthread_sigmask(SIG_BLOCK, &set, NULL);
  for (handled = 0; handled < 20; usleep(5000)) kill(getpid(), SIGTERM);
  CHECK_OK(PodlinkCancel(*(PodlinkCancellation *)cancellation, ERROR));
  return NULL;
}

__attribute__((unused)) static void a_blocked_call_lets_handlers_run(void) {
  PodlinkDispatcher idle;
  PodlinkCancellation cancellation;
  CHECK_OK(PodlinkDispatcherCreate(&idle, ERROR));
  CHECK_OK(PodlinkCancellationCreate(&cancellation, ERROR));
  signal(SIGTERM, handle_with_a_large_frame);
  pthread_t canceller;
  pthread_create(&canceller, NULL, cancel_once_handled, &cancellation);
  CHECK_FAILS(PodlinkDispatcherRun(idle, TIMEOUT_US, cancellation, ERROR), PODLINK_CANCELLED, "");
  pthread_join(canceller, NULL);
  CHECK_OK(PodlinkRelease(cancellation, ERROR));
  CHECK_OK(PodlinkRelease(idle, ERROR));
}

static PodlinkCode fork_a_child(void *context, PodlinkCall call,
                                const PodlinkFunctionRequest *request, PodlinkError *error) {
  (void)context, (void)call, (void)request, (void)error;
  pid_t child = fork();
  if (child == 0) {
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    _exit(sigismember(&mask, SIGTERM));
  }
  int status;
  CHECK_EQ(waitpid(child, &status, 0), child);
  CHECK_EQ(status, 0);
  return PODLINK_OK;
}

static void the_child_of_a_callback_can_be_terminated(void) {
  PodlinkExposure exposure;
  PodlinkBatchList outputs;
  CHECK_OK(PodlinkNodeExpose(server, &(PodlinkFunction){.name = "fork", .run = fork_a_child},
                             &exposure, ERROR));
  CHECK_OK(PodlinkPeerCall(peer, "fork", &(PodlinkBatchList){0}, TIMEOUT_US, 0, &outputs, ERROR));
  CHECK_OK(PodlinkRelease(outputs.owner, ERROR));
  CHECK_OK(PodlinkRelease(exposure, ERROR));
}

int main(void) {
  PodlinkNodeOptions options = PODLINK_INIT(PodlinkNodeOptions);
  PodlinkBytes address;
  options.listen = "127.0.0.1:0";
  options.fabric = "tcp";
  CHECK_OK(PodlinkNodeCreate(&options, &server, ERROR));
  CHECK_OK(PodlinkNodeCreate(&options, &client, ERROR));
  CHECK_OK(PodlinkNodeAddress(server, &address, ERROR));
  CHECK_OK(PodlinkNodeLink(client, address.data, TIMEOUT_US, 0, &peer, ERROR));

  RUN(blocked_signals_stay_pending_whoever_calls_the_library);
  RUN(the_child_of_a_callback_can_be_terminated);
#ifndef __SANITIZE_THREAD__  /* it holds handlers back while a thread is in Go */
#ifndef __SANITIZE_ADDRESS__ /* it gives each thread a small signal stack of its own */
  RUN(a_handler_on_the_signal_stack_may_interrupt_calls);
#endif
#ifdef __x86_64__
  RUN(a_plain_handler_may_interrupt_calls);
#endif
  RUN(a_blocked_call_lets_handlers_run);
#endif

  PodlinkHandle handles[] = {peer, address.owner, client, server};
  for (size_t i = 0; i < sizeof handles / sizeof *handles; i++)
    CHECK_OK(PodlinkRelease(handles[i], ERROR));
  return 0;
}
