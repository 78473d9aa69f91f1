// A prefill node holds a request's blocks, and a decode node pulls them. Both are in this process.
#include <algorithm>
#include <iostream>

#include <podlink/podlink.hpp>

using namespace std::chrono_literals;

podlink::Status Run() {
  constexpr size_t kTensors = 4;
  constexpr int64_t kBlockItems = 16 * 128;
  const podlink::TensorShape shape = {64, kBlockItems};

  PODLINK_ASSIGN_OR_RETURN(auto prefill, podlink::Node::Listen("127.0.0.1:0"));
  PODLINK_ASSIGN_OR_RETURN(
      auto computed, podlink::Cache::Allocate(prefill, "", kTensors, podlink::DT_FLOAT, shape));
  for (podlink::Tensor tensor : computed.tensors())
    std::fill_n(&tensor.flat<float>()(7 * kBlockItems), kBlockItems, 1.5F);
  PODLINK_RETURN_IF_ERROR(podlink::PublishHold("request 1", computed, {7, 9}, 60s));

  PODLINK_ASSIGN_OR_RETURN(auto decode, podlink::Node::Create());
  PODLINK_ASSIGN_OR_RETURN(
      auto cache, podlink::Cache::Allocate(decode, "", kTensors, podlink::DT_FLOAT, shape));
  PODLINK_ASSIGN_OR_RETURN(auto peer, decode.Link(prefill.address()));
  PODLINK_ASSIGN_OR_RETURN(auto transfer, podlink::PullHeld(peer, "request 1", cache, {0, 1}));
  PODLINK_RETURN_IF_ERROR(transfer.Wait());
  std::cout << "decode: block 0 starts with " << cache.tensor(3).flat<float>()(0) << '\n';

  PODLINK_ASSIGN_OR_RETURN(auto event, podlink::NextCacheEvent(prefill));
  std::cout << "prefill: the blocks of " << event.key << " are free again\n";
  return podlink::OkStatus();
}

int main() {
  podlink::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
