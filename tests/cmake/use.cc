#include <cstdio>

#include <podlink/node.hpp>

int main() {
  std::puts(PodlinkVersion());
  return podlink::Node::Create().status().raw_code();
}
