// A decoder pulls a request's row with LLM-DataDist's requests. Both nodes are in this process.
#include <algorithm>
#include <iostream>

#include <podlink/datadist.hpp>

using namespace std::chrono_literals;
namespace datadist = podlink::datadist;

podlink::Status Run() {
  constexpr uint64_t kPromptId = 1, kDecoderId = 2, kRequestId = 7;
  constexpr int64_t kCacheId = 1;
  datadist::AllocateRequest cache{kCacheId, 2, datadist::ItemType::kFloat, {1, 16, 64}};

  PODLINK_ASSIGN_OR_RETURN(auto decoder_node, podlink::Node::Create());
  const datadist::Service decoder(decoder_node);
  PODLINK_RETURN_IF_ERROR(decoder.Allocate(cache).status());

  PODLINK_ASSIGN_OR_RETURN(auto prompt_node, podlink::Node::Listen("127.0.0.1:0"));
  const datadist::Service prompt(prompt_node);
  cache.ids = {kRequestId};
  PODLINK_RETURN_IF_ERROR(prompt.Allocate(cache).status());
  PODLINK_ASSIGN_OR_RETURN(auto computed, prompt.Get(kCacheId, 1));
  std::fill_n(computed.flat<float>().data(), computed.NumElements(), 1.5F);
  PODLINK_RETURN_IF_ERROR(prompt.Deallocate(kCacheId));  // the key keeps it until it is pulled

  PODLINK_ASSIGN_OR_RETURN(auto pair,
                           podlink::ParseAddressPair("127.0.0.1", prompt_node.address()));
  podlink::LinkRequest link(podlink::LinkOperation::kLink, 1min);
  link.Add(kDecoderId, kPromptId, {pair});
  PODLINK_RETURN_IF_ERROR(podlink::LinkReqHandler(decoder_node).Run(link).at(0));

  PODLINK_RETURN_IF_ERROR(
      decoder.Pull({kPromptId, datadist::Key::Request(kRequestId), {kCacheId, 0}}, 1min));
  PODLINK_ASSIGN_OR_RETURN(auto pulled, decoder.Get(kCacheId, 1));
  std::cout << "decoder: the row starts with " << pulled.flat<float>()(0) << '\n';
  return podlink::OkStatus();
}

int main() {
  podlink::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
