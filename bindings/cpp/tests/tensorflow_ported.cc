// Callers in the style of TensorFlow's own, with its real macros and helpers, and with `tensorflow`
// renamed. Unlike tensorflow_host.cc, it includes the optional header first.
#include "podlink/tensorflow.hpp"

#include <gtest/gtest.h>

#include "absl/strings/str_cat.h"
#include "podlink/pod_state.hpp"
#include "podlink/task_runner.hpp"
#include "tensorflow/core/platform/env.h"
#include "tensorflow/core/platform/errors.h"
#include "tensorflow/core/platform/mutex.h"
#include "tensorflow/core/platform/statusor.h"

using namespace tensorflow;

namespace podlink {
namespace data {
namespace {

class Letters : public AbslTaskIterator {
 public:
  absl::Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    end_of_sequence = false;
    if (next_ > 'b') return errors::OutOfRange("no letter after ", 'b');
    element.push_back(Tensor(string(1, next_++)));
    return absl::OkStatus();
  }
  int64_t Cardinality() const override { return kUnknownCardinality; }

 private:
  char next_ = 'a';
};

template <typename T>
StatusOr<T> Take(TaskRunner &runner) {
  GetElementResult result;
  TF_RETURN_IF_ERROR(runner.GetNext(GetElementRequest(), result));
  if (result.end_of_sequence) return absl::OutOfRangeError("the end");
  return result.components[0].unaligned_flat<T>().data()[0];
}

absl::StatusOr<tstring> TakeTwo(TaskRunner &runner) {
  TF_ASSIGN_OR_RETURN(tstring first, Take<tstring>(runner));
  TF_ASSIGN_OR_RETURN(tstring second, Take<tstring>(runner));
  return first + second;
}

Status Skip(TaskRunner &runner) {
  GetElementResult result;
#ifdef ABSL_RETURN_IF_ERROR  // not in TensorFlow 2.19
  ABSL_RETURN_IF_ERROR(runner.GetNext(GetElementRequest(), result));
#else
  TF_RETURN_IF_ERROR(runner.GetNext(GetElementRequest(), result));
#endif
  return OkStatus();
}

TEST(RenamedToPodlink, TensorFlowsMacrosTakePodlinksResults) {
  FirstComeFirstServedTaskRunner runner(std::make_unique<Letters>());
  StatusOr<tstring> both;
  absl::WrapUnique(Env::Default()->StartThread({}, "reader", [&] { both = TakeTwo(runner); }));
  TF_ASSERT_OK_AND_ASSIGN(tstring text, both);
  EXPECT_EQ(text, "ab");
  EXPECT_EQ(TakeTwo(runner).status(), absl::OutOfRangeError("no letter after b"));
  EXPECT_EQ(Skip(runner).message(), "no letter after b");
  EXPECT_TRUE(absl::IsOutOfRange(Skip(runner)));
  EXPECT_EQ(absl::StrCat("got ", errors::Aborted("stop")), "got ABORTED: stop");
  EXPECT_EQ(Skip(runner).code(), absl::StatusCode::kOutOfRange);
  EXPECT_EQ(Status(absl::StatusCode::kAborted, "stop"), errors::Aborted("stop"));
}

// The wheel lacks Abseil's matchers. These are the two things that they ask of a result.
TEST(RenamedToPodlink, AMatcherFindsTheStatusAndComparesItsCode) {
  struct MatchedCode {
    MatchedCode(absl::StatusCode given) : code(given) {}
    explicit operator int() const { return static_cast<int>(code); }
    absl::StatusCode code;
  };
  const StatusOr<int> result = errors::NotFound("gone");
  const MatchedCode code = GetStatus(result).code();
  EXPECT_TRUE(code == error::NOT_FOUND);
  EXPECT_FALSE(code == error::ABORTED);
}

TEST(RenamedToPodlink, ThePodStateIsFoundAndCleanedUp) {
  ResourceMgr manager;
  TpuPodState *state = nullptr;
  TF_CHECK_OK(manager.LookupOrCreate<TpuPodState>(
      manager.default_container(), kTpuPodStateResourceName, &state, [](TpuPodState **made) {
        *made = new TpuPodState(-1, nullptr);
        return absl::OkStatus();
      }));
  core::RefCountPtr<TpuPodState> owned(state);
  EXPECT_TRUE(HasTPUPodState(&manager));
  TF_CHECK_OK(manager.Cleanup(manager.default_container()));
  EXPECT_EQ(GetTPUPodState(&manager, &state).code(), error::FAILED_PRECONDITION);
}

}  // namespace
}  // namespace data
}  // namespace podlink

// Here `Status` and `absl::Status` are one type, so each of these needs no edit.
namespace podlink::abseil {
namespace data {
namespace {

class Numbers : public TaskIterator {
 public:
  absl::Status GetNext(std::vector<Tensor> &element, bool &end_of_sequence) override {
    end_of_sequence = false;
    element = {Tensor{next_++}};
    return next_ < 3 ? absl::OkStatus() : errors::DataLoss("torn");
  }
  int64_t Cardinality() const override { return kInfiniteCardinality; }
  StatusOr<std::vector<Tensor>> Save() override { return std::vector<Tensor>{Tensor(next_)}; }
  Status Restore(const std::vector<Tensor> &saved) override {
    next_ = saved[0].scalar<int64_t>()();
    return OkStatus();
  }

 private:
  int64_t next_ = 0;
};

TEST(RenamedToAbseil, BothSpellingsOfStatusOverride) {
  std::unique_ptr<TaskIterator> iterator = std::make_unique<Numbers>();
  TF_CHECK_OK(iterator->Restore({Tensor(int64{1})}));
  TF_ASSERT_OK_AND_ASSIGN(std::vector<Tensor> saved, iterator->Save());
  EXPECT_EQ(saved[0].scalar<int64>()(), 1);

  std::unique_ptr<TaskRunner> runner;
  TF_CHECK_OK(
      TaskRunner::Create(experimental::WorkerConfig(), TaskDef(), std::move(iterator), runner));
  mutex mu;
  mutex_lock lock(mu);
  GetElementResult result;
  Status status = runner->GetNext(GetElementRequest(), result);
  EXPECT_EQ(result.components.at(0).scalar<int64>()(), 1);
  status.Update(runner->GetNext(GetElementRequest(), result));
  errors::AppendToMessage(&status, "at ", 2);
  EXPECT_EQ(status, absl::Status(error::DATA_LOSS, "torn\n\tat 2"));
  EXPECT_TRUE(errors::IsDataLoss(status));
}

TEST(RenamedToAbseil, AnErrorsPartsReadAsInStrCat) {
  Status status = errors::Internal(absl::Hex(255), ' ', uint8{65}, " ", TensorShape({2, 3}));
  errors::AppendToMessage(&status, absl::Dec(7, absl::kZeroPad2));
  EXPECT_EQ(status.message(), "ff 65 [2,3]\n\t07");
}

TEST(RenamedToAbseil, TensorFlowsStringMakesATensorButCannotViewOne) {
  const Tensor word(tensorflow::tstring("a\0b", 3));
  EXPECT_EQ(word.scalar<tstring>()(), string("a\0b", 3));
  EXPECT_THROW(word.flat<tensorflow::tstring>(), std::invalid_argument);
}

}  // namespace

namespace experimental {
static_assert(std::is_same_v<WorkerConfig, podlink::experimental::WorkerConfig>);
}
namespace model {
static_assert(std::is_same_v<Model, podlink::model::Model>);
}
}  // namespace data

namespace tpu {
namespace {

TEST(RenamedToAbseil, ALookupIsAResourceThatFetchesFromThePodState) {
  ResourceMgr manager;
  auto *cache = new TpuCompilationCacheInterface(1 << 20);
  TF_CHECK_OK(manager.Create("pod", kCompilationCacheResourceName, cache));
  string address, config;
  int port = 0;
  TF_CHECK_OK(GetServerAddressAndPort(&address, &port));
  TF_CHECK_OK(ConstructTpuPodState(&manager, {8}, cache, &config));

  TpuCompilationCacheKey key("train");
  EXPECT_EQ(key.ToString(), "train");
  key.has_guaranteed_const = true;
  key.session_handle = "session";
  key.guaranteed_const_fingerprint = [] { return "print"; };
  TF_CHECK_OK(cache->CompileIfKeyAbsent(
      key, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
      [](TpuProgramGroupInterface *group) -> Status { return group->AddProgram("code"); }));

  TpuCompilationCacheRpcLookup first(address, 1 << 20);
  auto *lookup = new TpuCompilationCacheRpcLookup(std::move(first));
  TF_CHECK_OK(manager.Create("pod", "lookup", lookup));
  std::unique_ptr<CompilationCacheEntryRef> entry;
  TF_CHECK_OK(lookup->Lookup(key.ToString() + ":0", &entry, CompilationCacheFetchTarget::MAIN));
  EXPECT_EQ(entry->get().program(), "code");
}

}  // namespace
}  // namespace tpu
}  // namespace podlink::abseil

static_assert(std::is_same_v<podlink::abseil::data::Status, absl::Status>);
static_assert(std::is_same_v<podlink::abseil::data::TaskRunner, podlink::TaskRunner>);
