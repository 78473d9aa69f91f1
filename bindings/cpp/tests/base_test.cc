#include <sys/wait.h>
#include <unistd.h>

#include "expect.hpp"
#include "podlink/tensor.hpp"

namespace podlink {
namespace {

TEST(Status, SurvivesTheCInterface) {
  EXPECT_EQ(errors::NotFound("cache ", 7).ToString(), "NOT_FOUND: cache 7");
  PodlinkError described;
  Status(error::DATA_LOSS, std::string(5000, 'x'), std::string(200, 'T')).CopyTo(&described);
  Status cut(described);
  EXPECT_TRUE(errors::IsDataLoss(cut));
  EXPECT_EQ(cut.message().size(), sizeof described.message - 1);
  EXPECT_EQ(cut.type(), std::string(sizeof described.type - 1, 'T'));
  EXPECT_FALSE(StatusOr<int>(OkStatus()).ok());
}

TEST(StatusOr, StartsUnknownAndConverts) {
  StatusOr<int> number;
  EXPECT_TRUE(errors::IsUnknown(number.status()));
  EXPECT_EQ(StatusOr<double>(number).status(), number.status());
  EXPECT_EQ(number.value_or(3), 3);
  number.emplace(4);
  EXPECT_EQ(StatusOr<double>(number), StatusOr<double>(4.0));
  EXPECT_NE(number, StatusOr<int>(5));
  EXPECT_NE(number, StatusOr<int>());
}

TEST(Within, RoundsUpAndSaturates) {
  EXPECT_EQ(Within().timeout_us(), PODLINK_FOREVER);
  EXPECT_EQ(Within(std::chrono::nanoseconds(1)).timeout_us(), 1);
  EXPECT_EQ(Within(std::chrono::seconds(-1)).timeout_us(), 0);
  EXPECT_EQ(Within(std::chrono::hours::max()).timeout_us(), PODLINK_FOREVER);
}

TEST(Tensor, CopiesShareAndMovesEmpty) {
  Tensor first(DT_FLOAT, {2, 3});
  Tensor copy = first;
  first.flat<float>()(5) = 1.5F;
  Tensor moved = std::move(first);
  EXPECT_EQ(first.data(), nullptr);
  EXPECT_EQ(copy.flat<float>()(5), 1.5F);
  EXPECT_EQ(copy.shape(), TensorShape({2, 3}));
  EXPECT_EQ(copy.NumElements(), 6);
  EXPECT_EQ(copy.flat<int32_t>().size(), 0U);
  EXPECT_EQ(Tensor(uint16_t{3}).dtype(), DT_UINT16);
  EXPECT_EQ(Tensor(true).dtype(), DT_BOOL);
}

TEST(Tensor, ABadShapeIsRefused) {
  EXPECT_TRUE(errors::IsInvalidArgument(Tensor::Allocate(DT_INT8, {-1}).status()));
  EXPECT_FALSE(Tensor(DT_INT8, {-1}).IsInitialized());
}

TEST(Tensor, LentMemoryLastsThroughDLPack) {
  int64_t value = 9;
  auto poison = [](void *context) { *static_cast<int64_t *>(context) = -1; };
  DLManagedTensorVersioned *managed =
      *Tensor::Hold({&value, 8, nullptr, 0, ToDType(DT_INT64), 0, poison, &value})->ToDLPack();
  EXPECT_EQ(value, 9);
  EXPECT_EQ(Tensor::FromDLPack(managed)->data(), &value);
  EXPECT_EQ(value, -1);
}

TEST(Handle, DoesNothingInAForkedChild) {
  Tensor tensor(int64_t{4});
  pid_t child = fork();
  if (child == 0) {
    tensor = Tensor();
    _exit(errors::IsFailedPrecondition(Tensor::Allocate(DT_INT8, {}).status()) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(tensor.scalar<int64_t>()(), 4);
}

}  // namespace
}  // namespace podlink
