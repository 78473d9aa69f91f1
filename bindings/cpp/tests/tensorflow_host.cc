// A program with both podlink and TensorFlow in it, whose classes have the same names.
// tests/frameworks/test_tensorflow_host.py builds and runs it.
#include <iostream>

#include "tensorflow/core/framework/tensor.h"

#include "podlink/podlink.h"
#include "podlink/podlink.hpp"

namespace {

// Lends TensorFlow's memory to podlink, without a copy.
podlink::StatusOr<podlink::Tensor> Lend(const tensorflow::Tensor &vector) {
  const int64_t shape[] = {vector.NumElements()};
  return podlink::Tensor::Hold({vector.data(), vector.TotalBytes(), shape, 1,
                                podlink::ToDType(podlink::DT_FLOAT), 0,
                                [](void *kept) { delete static_cast<tensorflow::Tensor *>(kept); },
                                new tensorflow::Tensor(vector)});
}

class Once : public podlink::data::TaskIterator {
 public:
  explicit Once(tensorflow::Tensor tensor) : tensor_(std::move(tensor)) {}

  podlink::Status GetNext(std::vector<podlink::Tensor> &element, bool &end_of_sequence) override {
    if ((end_of_sequence = std::exchange(done_, true))) return podlink::OkStatus();
    podlink::StatusOr<podlink::Tensor> lent = Lend(tensor_);
    if (lent.ok()) element.push_back(*lent);
    return lent.status();
  }
  int64_t Cardinality() const override { return 1; }

 private:
  tensorflow::Tensor tensor_;
  bool done_ = false;
};

}  // namespace

int main() {
  tensorflow::Tensor made(tensorflow::DT_FLOAT, {3});
  made.flat<float>().setConstant(2.5F);
  podlink::FirstComeFirstServedTaskRunner runner(std::make_unique<Once>(made));
  podlink::GetElementResult result;
  std::cout << runner.GetNext(result) << '\n';

  podlink::GrpcResponseCache cache;
  cache.QueueRequest(1, 1, [&](const podlink::Tensor &tensor, bool, const podlink::Status &) {
    std::cout << tensor.flat<float>()(2)
              << (tensor.data() == made.data() ? " shared\n" : " copied\n");
  });
  cache.OnRequestFinished(1, result.components.at(0), false, podlink::OkStatus());

  podlink::Node worker = *podlink::Node::Listen("127.0.0.1:0"), trainer = *podlink::Node::Create();
  podlink::Feed feed = *podlink::Feed::Serve(worker, "train", std::make_unique<Once>(made));
  podlink::Reader reader = *podlink::Reader::Open(trainer, "train", {worker.address()});
  for (const auto &batch : reader) std::cout << batch->at(0).flat<float>()(2) << " fed\n";
}
