#include "podlink/tensor.hpp"

#include "../../../capi/dlpack_abi.h"
#include "expect.hpp"

namespace podlink {
namespace {

TEST(Tensor, OneThatIsKeptDoesNotKeepItsBatch) {
  static char image[1 << 16], label[] = "cat";
  const int64_t sizes[] = {sizeof image, sizeof label};
  bool image_released = false;
  auto release = [](void *released) { *static_cast<bool *>(released) = true; };
  const PodlinkTensor tensors[] = {
      {image, sizeof image, &sizes[0], 1, ToDType(DT_INT8), 0, release, &image_released},
      {label, sizeof label, &sizes[1], 1, ToDType(DT_INT8), 0, nullptr, nullptr}};
  const PodlinkBatch batch{tensors, 2, nullptr, 0, 0, false};
  PodlinkBatchList list{&batch, 1, 0}, held{};
  ASSERT_EQ(PodlinkBatchListHold(&list, &held, nullptr), PODLINK_OK);

  Tensor kept = internal::TakeBatch(*held.batches).at(1);
  EXPECT_TRUE(image_released);
  EXPECT_STREQ(kept.tensor_data().data(), "cat");
  EXPECT_EQ(kept.shape(), TensorShape({4}));
}

TEST(Tensor, KeepsTheReadOnlyFlagOfDLPack) {
  int8_t item = 0;
  for (bool read_only : {false, true}) {
    DLManagedTensorVersioned in{};
    in.major = DLPACK_MAJOR, in.flags = read_only ? DLPACK_READ_ONLY : 0;
    in.data = &item, in.device_type = DLPACK_CPU, in.bits = 8, in.lanes = 1;
    Tensor tensor = *Tensor::FromDLPack(&in);
    EXPECT_EQ(tensor.IsReadOnly(), read_only);
    DLManagedTensorVersioned *out = *tensor.ToDLPack();
    EXPECT_EQ(out->flags, in.flags);
    out->deleter(out);
  }
}

}  // namespace
}  // namespace podlink
