#include <stdio.h>

#include <podlink/podlink.h>

int main(void) {
  puts(PodlinkVersion());
  return PodlinkPing(NULL);
}
