// A program with both podlink and PyTorch in it.
// tests/frameworks/test_torch_host.py builds it with plain_file.cc.
#include "podlink/torch.hpp"

#include <ATen/ops/_efficientzerotensor.h>
#include <ATen/ops/_neg_view.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include "expect.hpp"
#include "plain_file.hpp"
#include "podlink/kv.hpp"
#include "podlink/response_cache.hpp"

namespace podlink {
namespace {

std::string Seen(const at::Tensor &tensor) {
  StatusOr<Tensor> ours = Convert<Tensor>(tensor);
  return ours.ok() ? ours->SummarizeValue(-1) : ours.status().message();
}

TEST(Tensors, EachSharedTypeCrossesWithoutACopy) {
  const std::pair<at::ScalarType, std::string> types[] = {{at::kBool, "bool"},
                                                          {at::kChar, "int8"},
                                                          {at::kShort, "int16"},
                                                          {at::kInt, "int32"},
                                                          {at::kLong, "int64"},
                                                          {at::kByte, "uint8"},
                                                          {at::kUInt16, "uint16"},
                                                          {at::kUInt32, "uint32"},
                                                          {at::kUInt64, "uint64"},
                                                          {at::kHalf, "half"},
                                                          {at::kBFloat16, "bfloat16"},
                                                          {at::kFloat, "float"},
                                                          {at::kDouble, "double"},
                                                          {at::kComplexHalf, "complex32"},
                                                          {at::kComplexFloat, "complex64"},
                                                          {at::kComplexDouble, "complex128"},
                                                          {at::kFloat8_e4m3fn, "float8_e4m3fn"},
                                                          {at::kFloat8_e4m3fnuz, "float8_e4m3fnuz"},
                                                          {at::kFloat8_e5m2, "float8_e5m2"},
                                                          {at::kFloat8_e5m2fnuz, "float8_e5m2fnuz"},
                                                          {at::kFloat8_e8m0fnu, "float8_e8m0fnu"}};
  for (const auto &[type, name] : types) {
    at::Tensor rows = at::empty({3, 2}, type).slice(0, 1);
    Tensor ours = rows;
    EXPECT_EQ(DataTypeString(ours.dtype()), name);
    EXPECT_EQ(ours.shape(), TensorShape({2, 2}));
    at::Tensor back = ours;
    EXPECT_EQ(back.scalar_type(), type);
    EXPECT_EQ(back.data_ptr(), rows.data_ptr());
    back = Tensor(at::empty({0, 2}, type));
    EXPECT_EQ(back.sizes(), at::IntArrayRef({0, 2}));
  }
  EXPECT_EQ(Tensor(at::ones({}, at::kBFloat16)).scalar<at::BFloat16>()(), 1.F);
  EXPECT_FALSE(Convert<at::Tensor>(Tensor(at::Tensor()))->defined());
}

TEST(Tensors, MemoryLivesAsLongAsEitherSide) {
  float value = 1;
  bool freed = false;
  at::Tensor theirs = at::from_blob(&value, {}, [&](void *) { freed = true; });
  Tensor ours = theirs;
  theirs = ours;
  ours = Tensor();
  EXPECT_FALSE(freed);
  theirs.reset();
  EXPECT_TRUE(freed);

  theirs = at::arange(3);
  ours = theirs;
  EXPECT_THROW(theirs.resize_({1 << 20}), c10::Error);
  theirs.set_();
  EXPECT_EQ(ours.SummarizeValue(-1), "0 1 2");
}

TEST(Tensors, WhatCannotBeUsedInPlaceIsCopied) {
  at::Tensor grid = at::arange(4).view({2, 2});
  EXPECT_EQ(Seen(grid.t()), "[0 2][1 3]");
  EXPECT_EQ(Seen(grid[1][1].expand({3})), "3 3 3");
  EXPECT_EQ(Seen(at::_neg_view(grid)), "[0 -1][-2 -3]");
  EXPECT_EQ(Seen(at::_efficientzerotensor({2})), "0 0");
  EXPECT_EQ(Seen(at::ones({2}).requires_grad_().mul(3)), "3 3");
  at::Tensor imaginary = at::ones({}, at::kComplexFloat).mul(c10::complex<float>(0, 1));
  EXPECT_EQ(Tensor(imaginary.conj()).scalar<complex64>()(), complex64(0, -1));

  alignas(4) char bytes[5] = {0, 9};
  EXPECT_NE(Tensor(at::from_blob(bytes + 1, {}, at::kInt)).data(), bytes + 1);
  at::Tensor aligned =
      *Tensor::Hold({bytes + 1, 4, nullptr, 0, ToDType(DT_INT32), 0, [](void *) {}, nullptr});
  EXPECT_NE(aligned.data_ptr(), bytes + 1);
  EXPECT_EQ(aligned.item<int>(), 9);

  at::Tensor writable = ReadOnlySeven();
  EXPECT_EQ(writable.add_(1).item<int>(), 8);
}

TEST(Tensors, WhatHasNoCounterpartIsAnError) {
  EXPECT_EQ(Seen(at::empty({2}, at::kMeta)),
            "PyTorch's tensor is on the device meta; copy it to host memory first");
  EXPECT_EQ(Seen(at::ones({2}).to_sparse()), "PyTorch's tensor is not dense; pass its dense form");
  EXPECT_EQ(Seen(at::empty({2}, at::kBits8)), "podlink has no type for PyTorch's Bits8");
  at::Tensor shrunk = at::ones({4});
  shrunk.storage().set_nbytes(8);
  EXPECT_EQ(Seen(shrunk), "PyTorch's tensor needs 16 bytes, but its storage has 8");

  RpcResponseCache cache;
  Status answer;
  cache.QueueRequest(1, 1,
                     ResponseCallbackOf<at::Tensor>(
                         [&](const at::Tensor &, bool, const Status &status) { answer = status; }));
  cache.RequestFinished(1, Tensor("text"), false, OkStatus());
  EXPECT_EQ(answer, errors::InvalidArgument("PyTorch has no type for string"));
}

TEST(Parts, ACacheRefusesATensorThatHadToBeCopied) {
  Node node = *Node::Create();
  at::Tensor grid = at::arange(4).view({2, 2});
  EXPECT_EQ(Cache::Register(node, "plain", {grid})->tensor(0).data(), grid.data_ptr());
  for (const Tensor &copy : {Tensor(grid.t()), Tensor(grid.t()).Slice(0, 1)})
    EXPECT_TRUE(errors::IsInvalidArgument(Cache::Register(node, "copied", {copy}).status()));
}

TEST(Parts, AnIteratorGivesPyTorchsTensors) {
  struct Squares : TorchTaskIterator {
    Status GetNext(std::vector<at::Tensor> &element, bool &) override {
      element.push_back(at::arange(4).square());
      return OkStatus();
    }
    int64_t Cardinality() const override { return kInfiniteCardinality; }
  };
  at::Tensor squares = *LastOfFirstElement(std::make_unique<Squares>());
  EXPECT_EQ(squares.sum().item<int64_t>(), 14);
}

}  // namespace
}  // namespace podlink
