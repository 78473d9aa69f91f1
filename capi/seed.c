#include <stddef.h>
#include <sys/auxv.h>
#include <sys/random.h>

enum { kStartupRandomBytes = 16 };

/* The Go runtime seeds its generator from bytes that the kernel hands out at exec, and then
 * overwrites them. A fork copies them, so siblings that load the library after their fork would all
 * draw the same lives, sessions and ids. The priority puts this before the runtime's own start. */
__attribute__((constructor(101))) static void RenewStartupRandom(void) {
  unsigned char *bytes = (unsigned char *)getauxval(AT_RANDOM);
  if (bytes != NULL && getrandom(bytes, kStartupRandomBytes, 0) != kStartupRandomBytes) {
    for (int i = 0; i < kStartupRandomBytes; i++) bytes[i] = 0; /* the runtime reads /dev/urandom */
  }
}
