// Caches and uploads in a GPU's memory from C++ and C, against NVIDIA's own header.
#include <cuda.h>
#include <semaphore.h>

#include <algorithm>

#include "expect.hpp"
#include "podlink/kv_hold.hpp"
#include "podlink/upload.hpp"

namespace podlink {
namespace {

using namespace std::chrono_literals;
using Bytes = std::vector<uint8_t>;

constexpr size_t kBytes = 4 * 64;

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    CUcontext context = nullptr;
    ASSERT_EQ(cuInit(0), CUDA_SUCCESS);
    ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
    ASSERT_EQ(cuCtxSetCurrent(context), CUDA_SUCCESS);
    ASSERT_EQ(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), CUDA_SUCCESS);
    sem_init(&resume_, 0, 0);
  }

  void *Filled(uint8_t byte) {
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAlloc(&address, kBytes), CUDA_SUCCESS);
    EXPECT_EQ(cuMemsetD8Async(address, byte, kBytes, stream_), CUDA_SUCCESS);
    return reinterpret_cast<void *>(address);
  }
  // Queues a write that waits for resume_.
  void FillLate(void *memory, uint8_t byte) {
    auto stall = [](void *resume) { sem_wait(static_cast<sem_t *>(resume)); };
    ASSERT_EQ(cuLaunchHostFunc(stream_, stall, &resume_), CUDA_SUCCESS);
    ASSERT_EQ(cuMemsetD8Async(Address(memory), byte, kBytes, stream_), CUDA_SUCCESS);
  }
  static Bytes Read(void *memory) {
    Bytes bytes(kBytes);
    EXPECT_EQ(cuMemcpyDtoH(bytes.data(), Address(memory), kBytes), CUDA_SUCCESS);
    return bytes;
  }
  static CUdeviceptr Address(void *memory) { return reinterpret_cast<CUdeviceptr>(memory); }
  static Node Open() {
    NodeOptions options;
    options.listen = "127.0.0.1:0";
    return *Node::Create(options);
  }

  CUstream stream_ = nullptr;
  sem_t resume_;
  Node server_ = Open(), client_ = Open();
};

TEST_F(GpuTest, HoldsAndPullsFollowTheirStreams) {
  void *source = Filled(1), *destination = Filled(2);
  Cache served = *Cache::RegisterCuda(server_, "kv", {source}, DT_UINT8, {4, 64}, stream_);
  Cache local = *Cache::RegisterCuda(client_, "", {destination}, DT_UINT8, {4, 64}, stream_);
  EXPECT_TRUE(local.tensors().empty());
  Peer peer = *client_.Link(server_.address(), 1min);
  TransferOptions options;
  options.timeout = 1min;
  options.stream = Stream::None();

  FillLate(source, 3);
  ASSERT_OK(PublishHold("r", served, {0, 1, 2, 3}, 1min, nullptr, stream_));
  Transfer held = *PullHeld(peer, "r", local, {3, 2, 1, 0}, options);
  EXPECT_EQ(*held.Poll(100ms), TransferState::kRunning);
  sem_post(&resume_);
  ASSERT_OK(held.Wait());
  EXPECT_EQ(Read(destination), Bytes(kBytes, 3));

  FillLate(destination, 4);
  options.stream = stream_;
  Transfer pull = *RemoteCache::Open(peer, "kv")->Pull({0}, local, {3}, options);
  EXPECT_EQ(*pull.Poll(100ms), TransferState::kRunning);
  sem_post(&resume_);
  ASSERT_OK(pull.Wait());
  Bytes want(kBytes - 64, 4);
  want.resize(kBytes, 3);
  EXPECT_EQ(Read(destination), want);
}

TEST_F(GpuTest, ViewsAndRegionsShareOneAllocation) {
  auto *memory = static_cast<uint8_t *>(Filled(0));
  Bytes source = {1, 2, 3, 4}, want(kBytes);
  Cache served = *Cache::Register(server_, "kv", {source.data()}, DT_UINT8, {1, 4});
  Cache view =
      *Cache::RegisterStridedCuda(client_, "", {memory + 6}, DT_UINT8, {4, 4}, {64, -2}, stream_);
  Cache region = *Cache::RegisterRegionCuda(client_, "", memory + 200, 8, stream_);
  Peer peer = *client_.Link(server_.address(), 1min);
  RemoteCache remote = *RemoteCache::Open(peer, "kv");
  ASSERT_OK(remote.Pull({0}, view, {1})->Wait());
  ASSERT_OK(remote.PullRanges(region, {{3, 7, 1}})->Wait());
  want[70] = 1, want[68] = 2, want[66] = 3, want[64] = want[207] = 4;
  EXPECT_EQ(Read(memory), want);
  EXPECT_FALSE(Cache::RegisterRegionCuda(client_, "", source.data(), 4).ok());
}

TEST_F(GpuTest, EachLentTensorIsReleasedOnceEvenIfTheCallFails) {
  const int64_t shape[] = {4, 64};
  int releases = 0;
  auto count = [](void *counter) { ++*static_cast<int *>(counter); };
  PodlinkTensor tensors[2];
  for (PodlinkTensor &tensor : tensors)
    tensor = {Filled(0), kBytes, shape, 2, {PODLINK_UINT, 8}, 0, count, &releases};
  auto options = PODLINK_INIT(PodlinkCacheOptions);
  options.device = PODLINK_DEVICE_CUDA;
  options.stream = Stream(stream_).handle();
  auto add = [&](PodlinkCache *cache) {
    return PodlinkCacheRegister(server_.handle(), "kv", tensors, 2, &options, cache, nullptr);
  };

  PodlinkCache cache = 0, refused = 0;
  ASSERT_EQ(add(&cache), PODLINK_OK);
  EXPECT_EQ(releases, 0);
  EXPECT_EQ(add(&refused), PODLINK_ALREADY_EXISTS);
  EXPECT_EQ(releases, 2);
  tensors[1].data = &releases;
  EXPECT_EQ(add(&refused), PODLINK_INVALID_ARGUMENT);
  EXPECT_EQ(releases, 4);
  options.device = 99;
  EXPECT_EQ(add(&refused), PODLINK_INVALID_ARGUMENT);
  EXPECT_EQ(releases, 6);
  ASSERT_EQ(PodlinkRelease(cache, nullptr), PODLINK_OK);
  EXPECT_EQ(releases, 8);
}

TEST_F(GpuTest, AnUploadFollowsItsStream) {
  Tensor tensor(DT_UINT8, {kBytes});
  std::fill_n(tensor.flat<uint8_t>().begin(), kBytes, 5);
  void *memory = Filled(1);
  FillLate(memory, 2);
  Upload upload = *Upload::Start({std::move(tensor)}, PODLINK_DEVICE_CUDA, {memory}, stream_);
  EXPECT_EQ(upload.Wait(100ms).code(), StatusCode::kDeadlineExceeded);
  sem_post(&resume_);
  ASSERT_OK(upload.Wait(1min));
  EXPECT_EQ(Read(memory), Bytes(kBytes, 5));
}

TEST_F(GpuTest, TheThreadKeepsItsContext) {
  void *memory = Filled(0);
  ASSERT_EQ(cuCtxSetCurrent(nullptr), CUDA_SUCCESS);
  ASSERT_OK(Cache::RegisterCuda(server_, "kv", {memory}, DT_UINT8, {4, 64}, stream_).status());
  CUdeviceptr unused = 0;
  EXPECT_EQ(cuMemAlloc(&unused, 1), CUDA_ERROR_INVALID_CONTEXT);
}

}  // namespace
}  // namespace podlink
