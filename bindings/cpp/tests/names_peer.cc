// The C++ end of tests/python/test_structure_names.py.
//
//   names_peer read ADDRESS   prints each batch of the feed "train"
//   names_peer call ADDRESS   prints what the function "echo" makes of a named batch
//   names_peer serve NAME...  prints its address, and serves until its input ends
#include <iostream>

#include "podlink/feed.hpp"
#include "podlink/master.hpp"

namespace podlink {
namespace {

using Names = std::vector<std::string>;
constexpr std::chrono::minutes kTimeout(1);
constexpr char kDigits[] = "0123456789abcdef";

// Prints a line with the name and the bytes of each tensor, and then an empty line.
Status Print(const Batch &batch) {
  PODLINK_ASSIGN_OR_RETURN(Names names, batch.Names());
  for (size_t i = 0; i < names.size(); i++) {
    Tensor tensor = batch.tensors()[i];
    if (names.size() <= 100) {  // each Find reads the whole structure
      PODLINK_ASSIGN_OR_RETURN(tensor, batch.Find(names[i]));
    }
    std::string line = names[i] + '\t';
    for (unsigned char byte : tensor.tensor_data())
      line.append(1, kDigits[byte / 16]).append(1, kDigits[byte % 16]);
    std::cout << line << '\n';
  }
  std::cout << '\n';
  return {};
}

Status Read(const Node &node, const std::string &address) {
  ReadOptions options;
  options.connect_timeout = kTimeout;
  PODLINK_ASSIGN_OR_RETURN(auto reader, Reader::Open(node, "train", {address}, options));
  Batch batch;
  for (bool end = false;;) {
    PODLINK_RETURN_IF_ERROR(reader.GetNext(batch, end));
    if (end) return {};
    PODLINK_RETURN_IF_ERROR(Print(batch));
  }
}

Status Call(const Node &node, const std::string &address) {
  PODLINK_ASSIGN_OR_RETURN(auto peer, node.Link(address, kTimeout));
  PODLINK_ASSIGN_OR_RETURN(
      auto input, Batch::FromNamed({{"a", Tensor(uint8_t{1})}, {"b[0]", Tensor(uint8_t{2})}}));
  PODLINK_ASSIGN_OR_RETURN(auto outputs, CallPeerWithBatches(peer.handle(), "echo", {input}));
  return Print(outputs.at(0));
}

// Gives one element, in which each tensor holds its position.
class Positions : public TaskIterator {
 public:
  explicit Positions(Names names) : names_(std::move(names)) {}
  Names TensorNames() const override { return names_; }
  int64_t Cardinality() const override { return 1; }
  Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    end_of_sequence = std::exchange(given_, true);
    while (!end_of_sequence && element.size() < names_.size()) element.emplace_back(element.size());
    return {};
  }

 private:
  Names names_;
  bool given_ = false;
};

Status Swap(const CallContext &, const std::vector<Batch> &inputs, std::vector<Batch> *outputs) {
  PODLINK_ASSIGN_OR_RETURN(Tensor x, inputs.at(0).Find("x"));
  PODLINK_ASSIGN_OR_RETURN(Tensor y, inputs.at(0).Find("y"));
  PODLINK_ASSIGN_OR_RETURN(outputs->emplace_back(), Batch::FromNamed({{"x", y}, {"y", x}}));
  return {};
}

Status Serve(const Node &node, const Names &names) {
  PODLINK_ASSIGN_OR_RETURN(auto feed,
                           Feed::Serve(node, "train", std::make_unique<Positions>(names)));
  PODLINK_ASSIGN_OR_RETURN(auto exposure, ExposeWithBatches(node.handle(), "swap", Swap));
  std::cout << node.address() << std::endl;
  std::cin.get();
  return {};
}

Status Run(const std::string &role, const Names &arguments) {
  PODLINK_ASSIGN_OR_RETURN(auto node, Node::Listen("127.0.0.1:0"));
  if (role == "serve") return Serve(node, arguments);
  return (role == "read" ? Read : Call)(node, arguments.at(0));
}

}  // namespace
}  // namespace podlink

int main(int argc, char **argv) {
  podlink::Status status = podlink::Run(argv[1], {argv + 2, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
