// tf.data service's task runners, with the names and signatures of task_runner.h in TensorFlow.
#ifndef PODLINK_TASK_RUNNER_HPP
#define PODLINK_TASK_RUNNER_HPP

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "podlink/message.hpp"
#include "podlink/source.hpp"
#include "podlink/task_runner.h"

namespace podlink {

// So that tensorflow::data::X becomes podlink::data::X, and code can be written inside it.
namespace data {
using namespace ::podlink;
}

class GetElementRequest : public internal::proto::Message<GetElementRequest> {
  PODLINK_FIELD(int64_t, task_id);
  PODLINK_FIELD(int64_t, consumer_index);
  PODLINK_FIELD(int64_t, round_index);
  PODLINK_FIELD(bool, skipped_previous_round);
  PODLINK_FIELD(bool, allow_skip);
  PODLINK_FIELD(std::string, trainer_id);

 public:
  enum OptionalConsumerIndexCase { OPTIONAL_CONSUMER_INDEX_NOT_SET = 0, kConsumerIndex = 2 };
  OptionalConsumerIndexCase optional_consumer_index_case() const {
    return has_consumer_index() ? kConsumerIndex : OPTIONAL_CONSUMER_INDEX_NOT_SET;
  }
  enum OptionalRoundIndexCase { OPTIONAL_ROUND_INDEX_NOT_SET = 0, kRoundIndex = 3 };
  OptionalRoundIndexCase optional_round_index_case() const {
    return has_round_index() ? kRoundIndex : OPTIONAL_ROUND_INDEX_NOT_SET;
  }
};

class TaskDef : public internal::proto::Message<TaskDef> {
  PODLINK_FIELD(int64_t, task_id);
  PODLINK_FIELD(int64_t, num_consumers);
  PODLINK_FIELD(std::string, worker_address);
  PODLINK_FIELD(bool, use_cross_trainer_cache);

 public:
  enum OptionalNumConsumersCase { OPTIONAL_NUM_CONSUMERS_NOT_SET = 0, kNumConsumers = 7 };
  OptionalNumConsumersCase optional_num_consumers_case() const {
    return has_num_consumers() ? kNumConsumers : OPTIONAL_NUM_CONSUMERS_NOT_SET;
  }
};

namespace experimental {
class WorkerConfig : public internal::proto::Message<WorkerConfig> {
  PODLINK_FIELD(int64_t, cross_trainer_cache_size_bytes);
  // podlink's own; see PodlinkWorkerConfig.
  PODLINK_FIELD(int64_t, prefetch_elements);
  PODLINK_FIELD(int64_t, prefetch_bytes);
};
}  // namespace experimental

struct GetElementResult {
  GetElementResult() = default;
  GetElementResult(GetElementResult &&) = default;
  GetElementResult &operator=(GetElementResult &&) = default;

  // The copy shares the tensors' memory.
  GetElementResult Copy() const { return *this; }
  // What the element counts for in a cross-trainer cache.
  size_t EstimatedMemoryUsageBytes() const {
    size_t bytes = 10 + 32 * components.size();
    for (const Tensor &tensor : components) bytes += tensor.TotalBytes();
    return bytes;
  }

  // Read-only if they come from a caching or round-robin runner, which share the memory.
  std::vector<Tensor> components;
  int64_t element_index = 0;
  bool end_of_sequence = false;
  bool skip = false;

 private:
  GetElementResult(const GetElementResult &) = default;
};

// Any thread may call any method. Destroying a runner cancels it, and waits up to 250 ms for a
// GetNext of its iterator; if that takes longer, the iterator is destroyed when it has returned.
class TaskRunner {
 public:
  static Status Create(const experimental::WorkerConfig &worker_config, const TaskDef &task_def,
                       std::unique_ptr<AnyTaskIterator> iterator, std::unique_ptr<TaskRunner> &out);

  virtual ~TaskRunner() = default;
  virtual Status GetNext(const GetElementRequest &request, GetElementResult &result) = 0;
  virtual void Cancel() = 0;
  virtual std::shared_ptr<model::Model> model() const = 0;
};

// What the three runners have in common. If a constructor fails, every GetNext says why.
class BasicTaskRunner : public TaskRunner {
 public:
  // The runner that `task_def` selects, for any source.
  BasicTaskRunner(const experimental::WorkerConfig &worker_config, const TaskDef &task_def,
                  const Source &source)
      : status_(Start(worker_config, task_def, source)) {}

  Status GetNext(const GetElementRequest &request, GetElementResult &result) override {
    return GetNext(request, result, Within());
  }

  // A call that times out or is cancelled consumes nothing.
  Status GetNext(const GetElementRequest &request, GetElementResult &result, Within within) {
    PODLINK_RETURN_IF_ERROR(status_);
    PODLINK_RETURN_IF_ERROR(internal::CheckText(request.trainer_id(), "trainer_id"));
    PodlinkGetElementRequest asked{sizeof asked,          request.consumer_index(),
                                   request.round_index(), request.skipped_previous_round(),
                                   request.allow_skip(),  request.trainer_id().c_str()};
    auto answer = PODLINK_INIT(PodlinkGetElementResult);
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkTaskRunnerGetNextWithin, handle_.get(), &asked,
                                           within.timeout_us(), within.cancellation(), &answer));
    result.components = internal::TakeBatch(answer.components);
    result.element_index = answer.element_index;
    result.end_of_sequence = answer.end_of_sequence;
    result.skip = answer.skip;
    return {};
  }

  void Cancel() override { TaskRunnerCancel(handle_.get(), nullptr); }
  std::shared_ptr<model::Model> model() const override { return model_; }

  // Whether the runner could be made.
  const Status &status() const { return status_; }
  // The runner's counters as a JSON object.
  StatusOr<std::string> Stats() const {
    return internal::FetchString(PodlinkTaskRunnerStats, handle_.get());
  }

 protected:
  // What Create passes to a constructor.
  struct Plan {
    experimental::WorkerConfig config;
    TaskDef task;
    int64_t cardinality = kUnknownCardinality;
  };

  BasicTaskRunner(std::unique_ptr<AnyTaskIterator> iterator, const Plan &plan)
      : model_(iterator ? iterator->model() : nullptr) {
    StatusOr<Source> source = Source::FromIterator(std::move(iterator), plan.cardinality);
    status_ = source.ok() ? Start(plan.config, plan.task, *source) : source.status();
  }

 private:
  friend class TaskRunner;

  Status Start(const experimental::WorkerConfig &worker_config, const TaskDef &task_def,
               const Source &source) {
    PodlinkWorkerConfig config{sizeof config, worker_config.cross_trainer_cache_size_bytes(),
                               worker_config.prefetch_elements(), worker_config.prefetch_bytes()};
    PodlinkTaskDef task{sizeof task, task_def.num_consumers(), task_def.has_num_consumers(),
                        task_def.use_cross_trainer_cache()};
    return internal::Call(TaskRunnerCreate, &config, &task, source.handle(), handle_.out());
  }

  Handle handle_;
  std::shared_ptr<model::Model> model_;
  Status status_;
};

// Gives each outcome of the iterator to exactly one call, in order.
class FirstComeFirstServedTaskRunner : public BasicTaskRunner {
 public:
  explicit FirstComeFirstServedTaskRunner(std::unique_ptr<AnyTaskIterator> iterator)
      : BasicTaskRunner(std::move(iterator), {}) {}

  using BasicTaskRunner::GetNext;
  Status GetNext(GetElementResult &result) { return GetNext(GetElementRequest(), result); }

 private:
  friend class TaskRunner;
  FirstComeFirstServedTaskRunner(const Plan &plan, std::unique_ptr<AnyTaskIterator> iterator)
      : BasicTaskRunner(std::move(iterator), plan) {}
};

// Lets each trainer read a sliding window of one endless stream at its own pace.
class CachingTaskRunner : public BasicTaskRunner {
 public:
  explicit CachingTaskRunner(std::unique_ptr<AnyTaskIterator> iterator, size_t max_cache_size_bytes)
      : BasicTaskRunner(std::move(iterator), PlanFor(max_cache_size_bytes)) {}

 private:
  friend class TaskRunner;
  CachingTaskRunner(const Plan &plan, std::unique_ptr<AnyTaskIterator> iterator)
      : BasicTaskRunner(std::move(iterator), plan) {}

  static Plan PlanFor(size_t bytes) {
    Plan plan;
    plan.task.set_use_cross_trainer_cache(true);
    // A size of 0 would select the default, and 1 holds just as little.
    plan.config.set_cross_trainer_cache_size_bytes(
        static_cast<int64_t>(std::clamp<size_t>(bytes, 1, INT64_MAX)));
    return plan;
  }
};

// Serves consumers in lockstep: each round gives the next element to each of them.
class RoundRobinTaskRunner : public BasicTaskRunner {
 public:
  RoundRobinTaskRunner(std::unique_ptr<AnyTaskIterator> iterator, int64_t num_consumers,
                       std::string /*worker_address*/)
      : BasicTaskRunner(std::move(iterator), PlanFor(num_consumers)) {}

 private:
  friend class TaskRunner;
  RoundRobinTaskRunner(const Plan &plan, std::unique_ptr<AnyTaskIterator> iterator)
      : BasicTaskRunner(std::move(iterator), plan) {}

  static Plan PlanFor(int64_t num_consumers) {
    Plan plan;
    plan.task.set_num_consumers(num_consumers);
    return plan;
  }
};

inline Status TaskRunner::Create(const experimental::WorkerConfig &worker_config,
                                 const TaskDef &task_def, std::unique_ptr<AnyTaskIterator> iterator,
                                 std::unique_ptr<TaskRunner> &out) {
  BasicTaskRunner::Plan plan{worker_config, task_def};
  std::unique_ptr<BasicTaskRunner> runner;
  if (task_def.has_num_consumers()) {
    if (iterator) plan.cardinality = iterator->Cardinality();
    runner.reset(new RoundRobinTaskRunner(plan, std::move(iterator)));
  } else if (task_def.use_cross_trainer_cache()) {
    runner.reset(new CachingTaskRunner(plan, std::move(iterator)));
  } else {
    runner.reset(new FirstComeFirstServedTaskRunner(plan, std::move(iterator)));
  }
  PODLINK_RETURN_IF_ERROR(runner->status());
  out = std::move(runner);
  return {};
}

}  // namespace podlink

#endif
