#include "podlink/tensor.hpp"

#include <numeric>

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

Tensor Counting(const TensorShape &shape) {
  Tensor tensor(DT_INT32, shape);
  std::iota(tensor.flat<int32>().begin(), tensor.flat<int32>().end(), 0);
  return tensor;
}

std::string Values(const Tensor &tensor) { return tensor.SummarizeValue(-1); }

TEST(Tensor, HasViewsOfEachRank) {
  const Tensor cube = Counting({2, 3, 4});
  EXPECT_EQ((cube.tensor<int32, 3>()(1, 2, 1)), 21);
  EXPECT_EQ((cube.shaped<int32, 2>({4, 6})(2, 1)), 13);
  EXPECT_EQ(cube.unaligned_flat<int32>()(23), 23);
  using Two = std::array<int64_t, 2>;
  EXPECT_EQ(cube.flat_inner_dims<int32>().dimensions(), (Two{6, 4}));
  EXPECT_EQ(cube.flat_outer_dims<int32>().dimensions(), (Two{2, 12}));
  EXPECT_EQ(Counting({5}).flat_inner_dims<int32>().dimensions(), (Two{1, 5}));
  EXPECT_EQ(Counting({5}).flat_outer_dims<int32>().dimensions(), (Two{5, 1}));

  Tensor grid(DT_INT32, {2, 3});
  TTypes<int32>::Matrix matrix = grid.matrix<int32>();
  matrix.setZero().setValues({{1, 2}, {3}});
  matrix(1, 2) = 9;
  EXPECT_EQ(Values(grid), "[1 2 0][3 0 9]");
  EXPECT_EQ(Complaint([&] { matrix.setValues({{1, 2, 3, 4}}); }),
            "set 4 values along axis 1, whose size is 3");
  EXPECT_EQ(Complaint([&] { cube.matrix<int32>(); }),
            "view a tensor of shape [2,3,4] as [2,3,4] with 2 axes: the two do not agree");
  EXPECT_NE(Complaint([&] { cube.shaped<int32, 2>({-4, -6}); }), "none");
}

TEST(Tensor, AssigningToAnAccessorCopiesTheItems) {
  Tensor row = Counting({5});
  row.Slice(1, 5).flat<int32>() = row.Slice(0, 4).flat<int32>();
  EXPECT_EQ(Values(row), "0 0 1 2 3");
  row.Slice(0, 3).flat<int32>() = std::as_const(row).Slice(2, 5).flat<int32>();
  EXPECT_EQ(Values(row), "1 2 3 2 3");
  EXPECT_NE(Complaint([&] { row.flat<int32>() = Counting({4}).flat<int32>(); }), "none");
}

TEST(Tensor, AnAccessorOfAnotherTypeNamesBoth) {
  Tensor number(int64_t{1});
  const std::string both = "the tensor's items are int64, but the accessor asks for float";
  EXPECT_EQ(number.flat<float>().size(), 0U);
  EXPECT_EQ(Complaint([&] { number.scalar<float>()(); }), both);
  EXPECT_EQ(Complaint([&] { number.flat<float>()[0]; }), both);
  EXPECT_EQ(Complaint([&] { number.vec<float>().setZero(); }), both);
  EXPECT_EQ(Complaint([&] { number.unaligned_flat<float>(); }), both);
  EXPECT_EQ(Complaint([&] { number.matrix<float>(); }), both);
  EXPECT_EQ(Complaint([] { Tensor().scalar<float>()(); }), "the tensor is not initialized");
  EXPECT_EQ(Complaint([] { Tensor(DT_FLOAT).scalar<float>()(); }), "the tensor has no items");

  testing::internal::CaptureStderr();
  EXPECT_EQ(number.flat<float>().data(), nullptr);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "podlink: data() is null: " + both + "\n");
}

TEST(Tensor, SlicesAndReshapesShareTheMemory) {
  Tensor grid = Counting({4, 2}), rows = grid.Slice(1, 3), row = rows.SubSlice(1), line;
  ASSERT_TRUE(line.CopyFrom(rows, {4}));
  EXPECT_FALSE(line.CopyFrom(grid, {7}));
  EXPECT_FALSE(line.CopyFrom(Tensor(), {0}));
  Tensor deep = tensor::DeepCopy(rows);
  EXPECT_TRUE(row.SharesBufferWith(grid));
  EXPECT_FALSE(deep.SharesBufferWith(grid));
  EXPECT_EQ(grid.Slice(4, 4).shape(), TensorShape({0, 2}));
  EXPECT_EQ(Complaint([&] { grid.Slice(3, 5); }),
            "a tensor of shape [4,2] has no rows from 3 up to 5");
  EXPECT_NE(Complaint([&] { grid.SubSlice(INT64_MAX); }), "none");

  grid.matrix<int32>()(2, 0) = -1;
  grid = rows = Tensor();
  EXPECT_EQ(Values(row), "-1 5");
  EXPECT_EQ(Values(line), "2 3 -1 5");
  EXPECT_EQ(Values(deep), "[2 3][4 5]");
  tensor::DeepCopy(deep, &line);
  EXPECT_EQ(Values(row), "4 5");
  EXPECT_NE(Complaint([&] { tensor::DeepCopy(deep, &row); }), "none");
}

TEST(Tensor, DescribesItself) {
  EXPECT_EQ(Counting({3, 2}).DebugString(),
            "Tensor<type: int32 shape: [3,2] values: [0 1][2...]...>");
  EXPECT_EQ(Tensor(0.1F).DebugString(), "Tensor<type: float shape: [] values: 0.1>");
  EXPECT_EQ(Values(Tensor("a\"\n\1")), "a\\\"\\n\\001");
  std::vector<int64_t> sizes;
  for (int64_t size : Counting({3, 2}).shape().dim_sizes()) sizes.push_back(size);
  TensorShape shape(sizes);
  shape.AddDim(7);
  shape.InsertDim(0, 1);
  shape.RemoveDim(1);
  EXPECT_EQ(shape.DebugString(), "[1,2,7]");
  EXPECT_EQ(Complaint([&] { shape.set_dim(3, 1); }), "the shape [1,2,7] has no axis 3");
}

TEST(Strings, AreWrittenInPlaceAndPackedAsTheyThenAre) {
  Tensor words(DT_STRING, {2, 2}), copy = words, last = words.SubSlice(1);
  tstring &item = copy.matrix<tstring>()(1, 0);
  item = "old";
  EXPECT_EQ(Values(*Tensor::Hold(last.view())), "old ");
  Tensor deep = tensor::DeepCopy(words);
  item = {"n\0w", 3};
  EXPECT_EQ(Values(*Tensor::Hold(last.view())), "n\\000w ");
  EXPECT_EQ(words.flat<tstring>()(2), item);
  EXPECT_EQ(deep.flat<tstring>()(2), "old");
  EXPECT_EQ(words.NumElements(), 4);
  EXPECT_EQ(words.TotalBytes(), words.view().data_bytes);
  EXPECT_EQ(Tensor::Hold(Tensor(DT_STRING, {3, 0}).view())->shape(), TensorShape({3, 0}));

  EXPECT_TRUE(errors::IsInvalidArgument(words.ToDLPack().status()));
  EXPECT_NE(Complaint([&] { words.data(); }), "none");
  for (const TensorShape &bad : {TensorShape{-1}, TensorShape{1LL << 40, 1LL << 40}})
    EXPECT_TRUE(errors::IsInvalidArgument(Tensor::Allocate(DT_STRING, bad).status()));
}

TEST(Strings, ManyThreadsCanRead) {
  const Tensor text(std::string(1000, 'x'));
  std::vector<std::thread> threads(4);
  for (auto &thread : threads) {
    thread = std::thread([text] {
      for (int i = 0; i < 50; i++)
        EXPECT_EQ(Tensor::Hold(text.view())->tensor_data(), text.tensor_data());
    });
  }
  for (auto &thread : threads) thread.join();
}

}  // namespace
}  // namespace podlink
