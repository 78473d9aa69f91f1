// A worker's side of a data set. podlink/dataset.h has the rules.
#ifndef PODLINK_DATASET_SERVING_HPP
#define PODLINK_DATASET_SERVING_HPP

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "podlink/dataset_tasks.hpp"
#include "podlink/node.hpp"

namespace podlink::dataset {

// The other fields of PodlinkDatasetSpec. Empty and zero select the default.
struct WorkerOptions {
  std::string version;
  bool keyed = false;
  int32_t threads = 0;
};

// Serves a data set with a function, on threads of its own. The function must give the same for the
// same request on every worker, and may get a request more than once. Its failure or exception
// reaches the reader in that batch's turn.
//
// Destroying a worker closes it and waits for the calls that are running, so none of them may do
// so.
class Worker {
 public:
  // An epoch has `length` batches.
  static StatusOr<Worker> ServeBatches(const Node &node, const std::string &name, int64_t length,
                                       BatchFunction make, const WorkerOptions &options = {}) {
    return Serve(node, name, length, std::move(make), nullptr, options);
  }
  // An epoch has `splits` parts, each with any number of batches.
  static StatusOr<Worker> ServeSplits(const Node &node, const std::string &name, int64_t splits,
                                      SplitFunction open, const WorkerOptions &options = {}) {
    return Serve(node, name, splits, nullptr, std::move(open), options);
  }

  // Takes no more work, makes and delivers what it has accepted, and closes.
  Status Drain(Within within = {}) const {
    return internal::Call(PodlinkServedDatasetDrain, handle(), within.timeout_us(),
                          within.cancellation());
  }
  // Frees the name, and calls OnCancel of the open splits. Readers take their work elsewhere.
  Status Close() const {
    return tasks_ ? tasks_->Close() : errors::InvalidArgument("the worker has been moved from");
  }
  // A JSON object.
  StatusOr<std::string> Stats() const {
    return internal::FetchString(PodlinkServedDatasetStats, handle());
  }

  PodlinkServedDataset handle() const { return tasks_ ? tasks_->handle() : 0; }

 private:
  struct Stopper {
    void operator()(internal::DatasetTasks *tasks) const {
      if (tasks->Stop()) delete tasks;
    }
  };

  Worker() = default;

  static StatusOr<Worker> Serve(const Node &node, const std::string &name, int64_t count,
                                BatchFunction make, SplitFunction open,
                                const WorkerOptions &options) {
    if (!make && !open) return errors::InvalidArgument("the data set's function is null");
    PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the data set's name"));
    auto spec = PODLINK_INIT(PodlinkDatasetSpec);
    PODLINK_RETURN_IF_ERROR(internal::OptionText(options.version, "version", &spec.version));
    spec.count = count;
    spec.splits = static_cast<bool>(open);
    spec.keyed = options.keyed;
    spec.threads = options.threads;
    Handle served;
    PODLINK_RETURN_IF_ERROR(
        internal::Call(PodlinkNodeServeDataset, node.handle(), name.c_str(), &spec, served.out()));
    Worker worker;
    worker.tasks_.reset(new internal::DatasetTasks(std::move(make), std::move(open)));
    PODLINK_RETURN_IF_ERROR(worker.tasks_->Start(std::move(served), std::max(options.threads, 1)));
    return worker;
  }

  std::unique_ptr<internal::DatasetTasks, Stopper> tasks_;
};

// Has the readers of `name` at this node use the workers on other ports of its host. It is for a
// supervisor of several processes. Call it again to change them.
inline Status Delegate(const Node &node, const std::string &name,
                       const std::vector<uint16_t> &ports) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the data set's name"));
  const uint16_t none = 0;  // NULL would stop the delegation
  return internal::Call(PodlinkNodeDelegateDataset, node.handle(), name.c_str(),
                        ports.empty() ? &none : ports.data(), ports.size());
}

inline Status StopDelegating(const Node &node, const std::string &name) {
  PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the data set's name"));
  return internal::Call(PodlinkNodeDelegateDataset, node.handle(), name.c_str(), nullptr,
                        size_t{0});
}

}  // namespace podlink::dataset

#endif
