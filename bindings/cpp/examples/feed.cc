// A worker pushes batches from a thread, and a trainer reads them. Both are in this process.
#include <algorithm>
#include <future>
#include <iostream>

#include <podlink/podlink.hpp>

podlink::Status Produce(podlink::Source source) {
  for (int64_t step = 0; step < 100; step++) {
    PODLINK_ASSIGN_OR_RETURN(auto images, podlink::Tensor::Allocate(podlink::DT_FLOAT, {32, 784}));
    std::fill(images.flat<float>().begin(), images.flat<float>().end(), 0.5F);
    PODLINK_RETURN_IF_ERROR(source.Put({images, podlink::Tensor(step)}));
  }
  return source.End();
}

podlink::Status Train(const std::string &worker) {
  PODLINK_ASSIGN_OR_RETURN(auto node, podlink::Node::Create());
  PODLINK_ASSIGN_OR_RETURN(auto reader, podlink::Reader::Open(node, "train", {worker}));
  int64_t images = 0;
  for (const auto &batch : reader) {
    PODLINK_RETURN_IF_ERROR(batch.status());
    images += batch->at(0).dim_size(0);
  }
  std::cout << "read " << images << " images\n";
  return podlink::OkStatus();
}

podlink::Status Run() {
  PODLINK_ASSIGN_OR_RETURN(auto worker, podlink::Node::Listen("127.0.0.1:0"));
  PODLINK_ASSIGN_OR_RETURN(auto source, podlink::Source::Create());
  PODLINK_ASSIGN_OR_RETURN(auto feed, podlink::Feed::Serve(worker, "train", source));
  auto producer = std::async(std::launch::async, Produce, std::move(source));
  podlink::Status status = Train(worker.address());
  status.Update(feed.Close());  // stops the producer if the trainer failed
  status.Update(producer.get());
  return status;
}

int main() {
  podlink::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
