// Two workers serve a data set. The trainer stops in mid-epoch, a worker leaves, and another
// trainer resumes from the state. All are in this process.
#include <iostream>

#include <podlink/dataset.hpp>

using podlink::dataset::Dataset, podlink::dataset::Worker;

constexpr int64_t kLength = 6;

// Every worker must make the same batch for the same epoch and index.
podlink::StatusOr<podlink::Batch> MakeBatch(const podlink::dataset::Request &request) {
  PODLINK_ASSIGN_OR_RETURN(auto images, podlink::Tensor::Allocate(podlink::DT_FLOAT, {32, 784}));
  images.flat<float>().setConstant(static_cast<float>(request.epoch));
  return podlink::Batch::FromNamed({{"images", images}, {"index", podlink::Tensor(request.index)}});
}

// Takes up to `steps` batches after `state`, if there is one, and returns the state after them.
podlink::StatusOr<std::string> Train(const std::vector<std::string> &workers,
                                     const std::string &state, int steps) {
  PODLINK_ASSIGN_OR_RETURN(auto node, podlink::Node::Create());
  PODLINK_ASSIGN_OR_RETURN(auto data, Dataset::Open(node, "train", workers));
  if (!state.empty()) PODLINK_RETURN_IF_ERROR(data.LoadState(state));
  std::cout << "read batches";
  for (const auto &batch : data.Pass()) {
    PODLINK_RETURN_IF_ERROR(batch.status());
    std::cout << ' ' << batch->at(1).scalar<int64_t>()();
    if (--steps == 0) break;
  }
  std::cout << '\n';
  return data.State();
}

podlink::Status Run() {
  PODLINK_ASSIGN_OR_RETURN(auto a, podlink::Node::Listen("127.0.0.1:0"));
  PODLINK_ASSIGN_OR_RETURN(auto b, podlink::Node::Listen("127.0.0.1:0"));
  PODLINK_ASSIGN_OR_RETURN(auto leaving, Worker::ServeBatches(a, "train", kLength, MakeBatch));
  PODLINK_ASSIGN_OR_RETURN(auto staying, Worker::ServeBatches(b, "train", kLength, MakeBatch));
  PODLINK_ASSIGN_OR_RETURN(auto state, Train({a.address(), b.address()}, "", 2));
  PODLINK_RETURN_IF_ERROR(leaving.Drain());
  return Train({a.address(), b.address()}, state, kLength).status();
}

int main() {
  podlink::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
