// The threads that make the batches of a served data set, and the functions that they call.
#ifndef PODLINK_DATASET_TASKS_HPP
#define PODLINK_DATASET_TASKS_HPP

#include <pthread.h>
#include <signal.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "podlink/dataset.h"
#include "podlink/source.hpp"

namespace podlink {
namespace dataset {

// Names a batch or a split.
struct Request {
  int64_t epoch = 0;
  int64_t index = 0;
  // The reader's, if the data set is keyed.
  Batch key;
};

// The batch's tensors are shared with the readers, so do not write to them afterwards.
using BatchFunction = std::function<StatusOr<Batch>(const Request &)>;
// The iterator's calls never overlap, but may come from any of the threads. It is destroyed when it
// ends or fails, or when its reader has gone. Its Cardinality is not asked.
using SplitFunction = std::function<StatusOr<std::unique_ptr<AnyTaskIterator>>(const Request &)>;

}  // namespace dataset

namespace internal {

// Does the tasks of one served data set, with one of the two functions.
class DatasetTasks {
 public:
  DatasetTasks(dataset::BatchFunction make, dataset::SplitFunction open)
      : make_(std::move(make)), open_(std::move(open)) {}

  PodlinkServedDataset handle() const { return served_.get(); }

  // Call Stop afterwards, even if this fails.
  Status Start(Handle served, int32_t threads) {
    served_ = std::move(served);
    threads_.reserve(static_cast<size_t>(threads));
    // As on the library's own threads, the host's signals must not land here.
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int failure = 0;
    for (int32_t i = 0; i < threads && failure == 0; i++) {
      pthread_t thread;  // a std::thread that cannot start ends a program without exceptions
      if ((failure = pthread_create(&thread, nullptr, Run, this)) == 0) threads_.push_back(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (failure == 0) return {};
    return errors::ResourceExhausted("start thread ", threads_.size() + 1, " of the data set's ",
                                     threads, ": ", std::generic_category().message(failure));
  }

  // Waits for no task, so the user's function may call it.
  Status Close() {
    // This comes first, or a cancelled split's end could reach a reader.
    Status status = Call(PodlinkServedDatasetClose, handle());
    if (!IsForked(status)) CloseSplits();
    return status;
  }

  // Closes, and waits for the threads. It returns false in a forked child, which has none of them.
  bool Stop() {
    if (IsForked(Close())) return false;
    for (pthread_t thread : threads_) pthread_join(thread, nullptr);
    return true;
  }

 private:
  struct Task {
    PodlinkTask handle = 0;
    PodlinkTaskInfo info = PODLINK_INIT(PodlinkTaskInfo);
    PodlinkBatchList keys{};
    std::shared_ptr<const Handle> key_owner;
    bool more = true, end = false;

    dataset::Request RequestAt(size_t i) const {
      return {info.epoch, info.index + static_cast<int64_t>(i) * info.stride,
              i < keys.count ? ShareBatch(keys.batches[i], key_owner) : Batch()};
    }
    Status Put(PodlinkBatch batch) {
      PodlinkBatchList list{&batch, 1, 0};
      return Call(PodlinkTaskPut, handle, &list, &more);
    }
  };

  static bool IsForked(const Status &closing) { return errors::IsFailedPrecondition(closing); }

  static void *Run(void *context) {
    auto &self = *static_cast<DatasetTasks *>(context);
    while (self.DoNext()) {
    }
    self.Close().IgnoreError();
    return nullptr;
  }

  // Returns false once the data set is closed.
  bool DoNext() {
    Task task;
    PodlinkCode code = PodlinkServedDatasetNextTask(handle(), PODLINK_FOREVER, 0, &task.handle,
                                                    &task.info, &task.keys, nullptr);
    // After a lack of memory or handles the reader has been told, and a later task may succeed.
    if (code != PODLINK_OK) return code == PODLINK_RESOURCE_EXHAUSTED;
    PodlinkError failure;
    code = Report(&failure, [&] {
      task.key_owner = std::make_shared<const Handle>(Handle(task.keys.owner));
      return task.info.stream == 0 ? MakeBatches(task) : ReadSplit(task);
    });
    if (code != PODLINK_OK || task.end || task.info.count == 0) TakeSplit(task.info.stream);
    PodlinkTaskFinish(task.handle, task.end, code == PODLINK_OK ? nullptr : &failure, nullptr);
    return true;
  }

  Status MakeBatches(Task &task) const {
    std::vector<PodlinkTensor> room;
    for (size_t i = 0; task.more; i++) {
      PODLINK_ASSIGN_OR_RETURN(Batch made, make_(task.RequestAt(i)));
      PODLINK_ASSIGN_OR_RETURN(auto batch, DescribeBatch(made.tensors(), room, made.structure()));
      PODLINK_RETURN_IF_ERROR(task.Put(batch));
    }
    return {};
  }

  Status ReadSplit(Task &task) {
    if (task.info.count == 0) return {};
    PODLINK_ASSIGN_OR_RETURN(std::shared_ptr<Puller> split, SplitOf(task));
    while (task.more) {
      PodlinkBatch batch{};
      PODLINK_RETURN_IF_ERROR(split->Next(&batch, &task.end));
      if (task.end) break;
      PODLINK_RETURN_IF_ERROR(task.Put(batch));
    }
    return {};
  }

  // The user's code runs outside the lock, here and below.
  StatusOr<std::shared_ptr<Puller>> SplitOf(const Task &task) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      if (closed_) return errors::Cancelled("the data set is closed");
      if (auto found = splits_.find(task.info.stream); found != splits_.end()) return found->second;
    }
    PODLINK_ASSIGN_OR_RETURN(auto iterator, open_(task.RequestAt(0)));
    if (!iterator) return errors::InvalidArgument("the split's iterator is null");
    PODLINK_ASSIGN_OR_RETURN(std::shared_ptr<Puller> split, Puller::Create(std::move(iterator)));
    std::lock_guard<std::mutex> lock(mutex_);
    if (closed_) return errors::Cancelled("the data set is closed");
    return splits_[task.info.stream] = split;
  }

  using Splits = std::map<uint64_t, std::shared_ptr<Puller>>;

  Splits::node_type TakeSplit(uint64_t stream) {
    std::lock_guard<std::mutex> lock(mutex_);
    return splits_.extract(stream);
  }

  // A split that is being read lives until that task is over.
  void CloseSplits() {
    Splits splits;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      closed_ = true;
      splits.swap(splits_);
    }
    for (auto &split : splits) split.second->Cancel();
  }

  const dataset::BatchFunction make_;
  const dataset::SplitFunction open_;
  Handle served_;
  std::vector<pthread_t> threads_;

  std::mutex mutex_;
  Splits splits_;
  bool closed_ = false;
};

}  // namespace internal
}  // namespace podlink

#endif
