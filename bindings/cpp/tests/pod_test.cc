#include "podlink/pod.hpp"

#include <atomic>
#include <stdexcept>

#include "expect.hpp"
#include "podlink/pod_state.hpp"

namespace podlink {
namespace {

using Cache = tpu::TpuCompilationCacheInterface;
using EntryRef = std::unique_ptr<tpu::CompilationCacheEntryRef>;
using Strings = std::vector<std::string>;

Status TwoCores(tpu::TpuProgramGroupInterface *group) {
  PODLINK_RETURN_IF_ERROR(group->AddProgram("zero"));
  PODLINK_RETURN_IF_ERROR(group->AddProgram("one", true, "hlo"));
  return group->AddShardingProgram("shard");
}

Status NeverRuns(tpu::TpuProgramGroupInterface *) { return errors::Internal("compiled again"); }

Status Compile(Cache *cache, const tpu::TpuCompilationCacheKey &key,
               const std::function<Status(tpu::TpuProgramGroupInterface *)> &compile = TwoCores,
               int64_t *uid = nullptr, tpu::CompilationRefHolder *holder = nullptr) {
  return cache->CompileIfKeyAbsent(key, nullptr, holder, uid, nullptr, nullptr, nullptr, nullptr,
                                   compile);
}

class WithCache : public testing::Test {
 protected:
  Cache *cache = new Cache(0);
  core::ScopedUnref unref{cache};
  tpu::TpuCompilationCacheKey key{"k"};
  int64_t uid = -1;
  EntryRef entry;
};
using CompilationCache = WithCache;
using PodState = WithCache;

struct Counted : ResourceBase {
  explicit Counted(int *live) : live(live) { ++*live; }
  ~Counted() override { --*live; }
  std::string DebugString() const override { return "counted"; }
  int *live;
};

TEST(ResourceMgr, CreateTakesAReferenceLookupAddsOneAndDeleteDropsOne) {
  int live = 0;
  {
    ResourceMgr manager;
    auto *first = new Counted(&live);
    ASSERT_OK(manager.Create("c", "n", first));
    EXPECT_TRUE(errors::IsAlreadyExists(manager.Create("c", "n", new Counted(&live))));
    EXPECT_TRUE(
        errors::IsInvalidArgument(manager.Create("c", std::string("\0", 1), new Counted(&live))));
    EXPECT_EQ(live, 1);

    Counted *found = nullptr;
    Cache *other_type = nullptr;
    EXPECT_TRUE(errors::IsNotFound(manager.Lookup("c", "n", &other_type)));
    ASSERT_OK(manager.Lookup("c", "n", &found));
    EXPECT_EQ(found, first);
    EXPECT_FALSE(found->RefCountIsOne());
    EXPECT_OK(manager.Delete<Counted>("c", "n"));
    EXPECT_TRUE(errors::IsNotFound(manager.Delete<Counted>("c", "n")));
    EXPECT_TRUE(found->Unref());
    ASSERT_OK(manager.Create("c", "n", new Counted(&live)));
  }
  EXPECT_EQ(live, 0);
}

TEST_F(CompilationCache, DescribesAndFindsEachCore) {
  Strings proto_keys{"stale"}, sharding_keys, metadata, keys;
  std::vector<bool> may_modify;
  ASSERT_OK(cache->CompileIfKeyAbsent(key, nullptr, nullptr, &uid, &proto_keys, &sharding_keys,
                                      &may_modify, &metadata, TwoCores));
  EXPECT_EQ(proto_keys, (Strings{"k:0", "k:1"}));
  EXPECT_EQ(sharding_keys, (Strings{"", "k:1"}));
  EXPECT_EQ(may_modify, (std::vector<bool>{false, true}));
  EXPECT_EQ(metadata, (Strings{"", "hlo"}));
  ASSERT_OK(cache->GetKeysFromUid(uid, &keys));
  EXPECT_EQ(keys, proto_keys);

  ASSERT_OK(cache->Lookup("k:0", &entry));
  EXPECT_EQ(entry->get().program(), "zero");
  ASSERT_OK(cache->Lookup(uid, 1, &entry));
  EXPECT_EQ(entry->get().compiler_metadata(), "hlo");
  ASSERT_OK(entry->ToSubEntryRef(tpu::CompilationCacheFetchTarget::SHARDING));
  EXPECT_EQ(entry->get().program(), "shard");
  ASSERT_OK(entry->ToSubEntryRef(tpu::UNSHARDING));
  EXPECT_TRUE(entry->get().is_empty());
  EXPECT_TRUE(errors::IsInvalidArgument(entry->ToSubEntryRef(tpu::INVALID)));
  EXPECT_TRUE(errors::IsNotFound(cache->Lookup(uid, 2, &entry)));
  EXPECT_EQ(entry, nullptr);
}

TEST_F(CompilationCache, HoldersAndManualReferencesKeepMarkedEntries) {
  std::unique_ptr<tpu::CompilationRefHolder> holder(cache->MakePerStepRefHolder());
  ASSERT_OK(Compile(cache, key, TwoCores, &uid, holder.get()));
  EXPECT_TRUE(errors::IsFailedPrecondition(cache->Release(uid)));
  ASSERT_OK(Compile(cache, key, NeverRuns));
  EXPECT_TRUE(errors::IsInternal(cache->MarkEntryForEviction(uid)));
  ASSERT_OK(cache->Release(uid));
  ASSERT_OK(cache->MarkEntryForEviction(uid));

  ASSERT_OK(cache->Lookup(uid, 0, &entry));
  tpu::TpuCompilationCacheEntry kept = entry->get();
  entry.reset();
  holder.reset();
  EXPECT_TRUE(errors::IsNotFound(cache->Lookup(uid, 0, &entry)));
  EXPECT_EQ(kept.program(), "zero");
}

TEST_F(CompilationCache, ComputesAFingerprintOnlyIfTheSessionDoesNotMatch) {
  int computed = 0;
  key.has_guaranteed_const = true;
  key.guaranteed_const_fingerprint = [&] { return computed++, std::string(100, 'f'); };
  for (const char *session : {"a", "a", "b"}) {
    key.session_handle = session;
    EXPECT_OK(Compile(cache, key, computed ? NeverRuns : TwoCores));
  }
  EXPECT_EQ(computed, 2);
}

TEST_F(CompilationCache, AnExceptionIsAnErrorThatIsNotCached) {
  auto throws = [](tpu::TpuProgramGroupInterface *) -> Status { throw std::runtime_error("oops"); };
  EXPECT_EQ(Compile(cache, key, throws), errors::Unknown("oops"));
  ASSERT_OK(cache->DisableCompilation());
  EXPECT_TRUE(errors::IsNotFound(Compile(cache, key)));
  ASSERT_OK(cache->DisableCompilation(false));
  EXPECT_OK(Compile(cache, key));

  Cache refused(-1);
  EXPECT_TRUE(errors::IsInvalidArgument(Compile(&refused, key)));
}

TEST_F(PodState, IsAbsentFromANullOrEmptyManager) {
  ResourceMgr manager;
  TpuPodState *state = nullptr;
  std::string config = "untouched";
  EXPECT_TRUE(errors::IsInternal(GetTPUPodState(nullptr, &state)));
  EXPECT_TRUE(errors::IsInternal(ConstructTpuPodState(nullptr, {1}, cache, &config)));
  EXPECT_TRUE(errors::IsInvalidArgument(ConstructTpuPodState(&manager, {}, cache, &config)));
  EXPECT_TRUE(errors::IsFailedPrecondition(GetTPUPodState(&manager, &state)));
  EXPECT_FALSE(HasTPUPodState(nullptr));
  EXPECT_FALSE(HasTPUPodState(&manager));
  EXPECT_EQ(config, "untouched");
}

TEST_F(PodState, AHolderOfAReplacedStateKeepsItsServerRunning) {
  ResourceMgr manager;
  std::string address, config;
  int port = 0;
  ASSERT_OK(Compile(cache, key, TwoCores, &uid));
  ASSERT_OK(GetServerAddressAndPort(&address, &port));
  EXPECT_EQ(address, "127.0.0.1:" + std::to_string(port));
  ASSERT_OK(ConstructTpuPodState(&manager, {8, 4}, cache, &config));
  EXPECT_EQ(config, R"({"server_address":")" + address + R"(","devices_per_host":[8,4]})");

  TpuPodState *earlier = nullptr;
  ASSERT_OK(GetTPUPodState(&manager, &earlier));
  ASSERT_OK(ConstructTpuPodState(&manager, {2}, cache, &config));
  EXPECT_TRUE(HasTPUPodState(&manager));
  EXPECT_NE(earlier->DebugString().find("Pod state"), std::string::npos);

  tpu::TpuCompilationCacheRpcLookup client(address, 0);
  ASSERT_OK(client.Lookup(uid, 1, &entry, tpu::SHARDING));
  EXPECT_EQ(entry->get().program(), "shard");
  ASSERT_OK(client.Lookup("k:1", &entry, tpu::MAIN));
  EXPECT_TRUE(entry->get().may_modify_variables());
  EXPECT_TRUE(earlier->Unref());
  EXPECT_EQ(entry->get().program(), "one");
  EXPECT_FALSE(client.Lookup("k:0", &entry, tpu::MAIN, std::chrono::milliseconds(50)).ok());
}

TEST_F(PodState, CanBeMadeByHand) {
  ResourceMgr manager;
  std::string reserved, address;
  int port = 0;
  ASSERT_OK(GetServerAddressAndPort(&reserved, &port));
  auto service = std::make_unique<TpuCompilationCacheService>(cache);
  service->SetMemoryQuota(1 << 20);
  ASSERT_OK(service->Start(&address));
  EXPECT_EQ(address, reserved);
  ASSERT_OK(manager.Create(manager.default_container(), kTpuPodStateResourceName,
                           new TpuPodState(port, std::move(service))));
  EXPECT_TRUE(HasTPUPodState(&manager));
  EXPECT_TRUE(
      errors::IsNotFound(tpu::TpuCompilationCacheRpcLookup(address, 0).Lookup(1, 0, &entry)));
  EXPECT_TRUE((new TpuPodState(-1, nullptr))->Unref());

  TpuCompilationCacheService idle(cache), started(cache);
  ASSERT_OK(started.Start());
  EXPECT_FALSE(idle.Shutdown(60));
  EXPECT_TRUE(started.Shutdown(60));
}

TEST(Pod, ThreadsOnTwoNodesShareOneCompilationButNoFailure) {
  auto options = PODLINK_INIT(PodlinkNodeOptions);
  options.listen = "127.0.0.1:0";
  Handle first, second;
  ASSERT_OK(internal::Call(PodlinkNodeCreate, &options, first.out()));
  ASSERT_OK(internal::Call(PodlinkNodeCreate, nullptr, second.out()));
  Pod pods[] = {*Pod::Host(first.get(), {8, 8}),
                *Pod::Join(second.get(), *internal::FetchString(PodlinkNodeAddress, first.get()))};

  auto throws = []() -> StatusOr<std::string> { throw std::runtime_error("oops"); };
  EXPECT_EQ(pods[1].CompileIfAbsent("k", throws).status(), errors::Unknown("oops"));

  std::atomic<int> compilations{0};
  auto compile = [&]() -> StatusOr<std::string> {
    EXPECT_TRUE(Eventually([&] { return pods[0].Stats()->find("\"waiting\":7") + 1; }));
    return "program " + std::to_string(++compilations);
  };
  std::vector<std::thread> threads;
  for (int i = 0; i < 8; i++)
    threads.emplace_back(
        [&, i] { EXPECT_EQ(pods[i % 2].CompileIfAbsent("k", compile)->bytes(), "program 1"); });
  for (std::thread &thread : threads) thread.join();
  EXPECT_EQ(compilations, 1);
}

}  // namespace
}  // namespace podlink
