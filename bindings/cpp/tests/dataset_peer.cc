// The C++ end of tests/python/test_cpp_datasets.py. It is built without exceptions.
//
//   dataset_peer serve                            prints its address, and serves until its input
//   ends dataset_peer read ADDRESS NAME STEPS [STATE]  prints up to STEPS batches, and then the
//   state
#include <iostream>

#include "podlink/dataset.hpp"

namespace podlink::dataset {
namespace {

StatusOr<Batch> MakeBatch(const Request &request) {
  if (request.epoch == 9) return errors::DataLoss("bad record");
  Tensor ids(DT_INT64, {request.index});
  ids.flat<int64_t>().setConstant(request.epoch);
  return Batch::FromNamed({{"index", Tensor(request.index)}, {"tokens.ids", ids}});
}

// Split s has s + 1 batches.
class Split : public TaskIterator {
 public:
  explicit Split(int64_t split) : split_(split) {}
  std::vector<std::string> TensorNames() const override { return {"n"}; }
  int64_t Cardinality() const override { return split_ + 1; }
  Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    end_of_sequence = next_ == Cardinality();
    element.emplace_back(10 * split_ + next_++);
    return {};
  }

 private:
  int64_t split_, next_ = 0;
};

// A Python list arrives as a tensor for each number.
Batch SumOfKey(const Request &request) {
  int64_t sum = 0;
  for (const Tensor &number : request.key.tensors()) sum += number.scalar<int64_t>()();
  return Batch({Tensor(sum)});
}

Status Serve(const Node &node) {
  auto open = [](const Request &request) { return std::make_unique<Split>(request.index); };
  PODLINK_ASSIGN_OR_RETURN(auto a, Worker::ServeBatches(node, "batches", 6, MakeBatch, {"v1"}));
  PODLINK_ASSIGN_OR_RETURN(auto b, Worker::ServeSplits(node, "splits", 3, open));
  PODLINK_ASSIGN_OR_RETURN(auto c, Worker::ServeBatches(node, "keyed", 0, SumOfKey, {"", true}));
  std::cout << node.address() << std::endl;
  std::cin.get();
  return {};
}

// Prints a batch of whole numbers as a JSON object, with the items of each tensor.
Status Print(const Batch &batch) {
  PODLINK_ASSIGN_OR_RETURN(auto names, batch.Names());
  for (size_t i = 0; i < names.size(); i++) {
    std::cout << (i == 0 ? "{\"" : ",\"") << names[i] << "\":[";
    const char *comma = "";
    for (int64_t item : batch.tensors()[i].flat<int64_t>())
      std::cout << std::exchange(comma, ",") << item;
    std::cout << ']';
  }
  std::cout << "}\n";
  return {};
}

Status Read(const Node &node, const std::vector<std::string> &words) {
  PODLINK_ASSIGN_OR_RETURN(auto data, Dataset::Open(node, words.at(1), {words.at(0)}));
  if (words.size() > 3) PODLINK_RETURN_IF_ERROR(data.LoadState(words[3]));
  auto key = [](int64_t index) { return Batch::FromNamed({{"seed", Tensor(7 * index)}}); };
  Reader pass = words[1] == "keyed" ? data.Pass(kInfiniteCardinality, key) : data.Pass();
  Batch batch;
  bool end = false;
  for (int steps = std::stoi(words.at(2)); steps > 0 && !end; steps--) {
    PODLINK_RETURN_IF_ERROR(pass.GetNext(batch, end));
    if (!end) PODLINK_RETURN_IF_ERROR(Print(batch));
  }
  PODLINK_ASSIGN_OR_RETURN(std::string state, data.State());
  std::cout << state << '\n';
  return {};
}

Status Run(const std::string &role, const std::vector<std::string> &words) {
  PODLINK_ASSIGN_OR_RETURN(auto node, Node::Listen("127.0.0.1:0"));
  return role == "serve" ? Serve(node) : Read(node, words);
}

}  // namespace
}  // namespace podlink::dataset

int main(int argc, char **argv) {
  podlink::Status status = podlink::dataset::Run(argv[1], {argv + 2, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
