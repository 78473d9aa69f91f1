// Built without exceptions, a misuse prints its message and aborts. build/cpp.mk checks the output.
#include <unistd.h>

#include <csignal>

#include "podlink/tensor.hpp"

int main() {
  std::signal(SIGABRT, [](int) { _exit(write(STDERR_FILENO, "aborted", 7) < 0); });
  podlink::Tensor number(1);
  if (number.flat<float>().size() != 0) return 1;
  number.scalar<float>()() = 2;
}
