// TensorFlow's TPU compilation cache, for programs that are opaque bytes.
#ifndef PODLINK_COMPILATION_CACHE_HPP
#define PODLINK_COMPILATION_CACHE_HPP

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "podlink/compilation_cache.h"
#include "podlink/resource_mgr.hpp"

namespace podlink {

// Never looked at. Pass null.
class SessionMetadata;

namespace tpu {

inline constexpr char kCompilationCacheResourceName[] = "tpu_compilation_cache";

enum CompilationCacheFetchTarget : PodlinkFetchTarget {
  INVALID = PODLINK_FETCH_INVALID,
  MAIN = PODLINK_FETCH_MAIN,
  SHARDING = PODLINK_FETCH_SHARDING,
  UNSHARDING = PODLINK_FETCH_UNSHARDING,
};

// With guaranteed constants a key matches the entry that has its prefix and session or, failing
// that, its prefix and fingerprint, which is only then computed.
struct TpuCompilationCacheKey {
  TpuCompilationCacheKey() = default;
  explicit TpuCompilationCacheKey(std::string key_prefix) : prefix(std::move(key_prefix)) {}

  // For people to read. To look a program up, use the proto keys that the cache returns.
  std::string ToString() const {
    if (!has_guaranteed_const) return prefix;
    return prefix + "|" + session_handle + "|" +
           (guaranteed_const_fingerprint ? guaranteed_const_fingerprint() : "");
  }

  std::string prefix;
  bool has_guaranteed_const = false;
  std::string session_handle;
  std::function<std::string()> guaranteed_const_fingerprint;
  std::string debug_string;
};

// One core's program. Copies share the bytes, which stay valid whatever becomes of the cache.
class TpuCompilationCacheEntry {
 public:
  TpuCompilationCacheEntry() { program_.is_empty = true; }
  // Takes over the program's owner.
  explicit TpuCompilationCacheEntry(const PodlinkProgram &program)
      : program_(program), owner_(std::make_shared<Handle>(program.owner)) {}

  // True for a variant that the core does not have.
  bool is_empty() const { return program_.is_empty; }
  std::string_view program() const {
    return {static_cast<const char *>(program_.data), program_.size};
  }
  std::string_view compiler_metadata() const {
    return {static_cast<const char *>(program_.metadata), program_.metadata_bytes};
  }
  bool may_modify_variables() const { return program_.may_modify_variables; }

 private:
  PodlinkProgram program_{};
  std::shared_ptr<Handle> owner_;
};

// Points at one program. From a cache, it pins the entry and can switch to another variant.
class CompilationCacheEntryRef {
 public:
  explicit CompilationCacheEntryRef(Handle pin) : pin_(std::move(pin)) {}
  explicit CompilationCacheEntryRef(TpuCompilationCacheEntry fetched)
      : fetched_(std::move(fetched)) {}

  TpuCompilationCacheEntry get() const {
    auto program = PODLINK_INIT(PodlinkProgram);
    if (!pin_.get() || CompilationCacheEntryRefGet(pin_.get(), &program, nullptr)) return fetched_;
    return TpuCompilationCacheEntry(program);
  }

  Status ToSubEntryRef(CompilationCacheFetchTarget fetch_target) {
    if (!pin_.get())
      return errors::FailedPrecondition("a fetched program cannot switch; look the target up");
    return internal::Call(::ToSubEntryRef, pin_.get(), fetch_target);
  }

 private:
  Handle pin_;
  TpuCompilationCacheEntry fetched_;
};

// Takes what a compiler makes. It copies the bytes, and lasts until the compiler returns.
class TpuProgramGroupInterface {
 public:
  explicit TpuProgramGroupInterface(PodlinkCompilation compilation) : compilation_(compilation) {}

  // Starts the next core.
  Status AddProgram(std::string_view program, bool may_modify_variables = false,
                    std::string_view metadata = {}) {
    return Add(MAIN, program, may_modify_variables, metadata);
  }
  // These belong to the latest core.
  Status AddShardingProgram(std::string_view program) { return Add(SHARDING, program, false, {}); }
  Status AddUnshardingProgram(std::string_view program) {
    return Add(UNSHARDING, program, false, {});
  }

 private:
  Status Add(CompilationCacheFetchTarget target, std::string_view code, bool may_modify_variables,
             std::string_view metadata) {
    auto program = PODLINK_INIT(PodlinkProgram);
    program.data = code.data(), program.size = code.size();
    program.metadata = metadata.data(), program.metadata_bytes = metadata.size();
    program.may_modify_variables = may_modify_variables;
    return internal::Call(PodlinkCompilationAddProgram, compilation_, target, &program);
  }

  PodlinkCompilation compilation_;
};

// Collects the references of one step, drops them when it ends, and keeps the cache alive.
class CompilationRefHolder : public ResourceBase {
 public:
  explicit CompilationRefHolder(PodlinkCompilationCache cache) {
    MakePerStepRefHolder(cache, handle_.out(), nullptr);  // fails only where compiling would
  }
  ~CompilationRefHolder() override = default;
  std::string DebugString() const override { return "The cache references of one step"; }
  PodlinkRefHolder handle() const { return handle_.get(); }

 private:
  Handle handle_;
};

// podlink/compilation_cache.h has the rules. Any thread may call any method.
class TpuCompilationCacheInterface : public ResourceBase {
 public:
  // If the budget is refused, every call says why.
  explicit TpuCompilationCacheInterface(int64_t max_cache_size) {
    status_ = internal::Call(PodlinkCompilationCacheCreate, max_cache_size, handle_.out());
  }
  std::string DebugString() const override { return "A cache of compiled programs"; }
  const Status &status() const { return status_; }
  PodlinkCompilationCache handle() const { return handle_.get(); }

  // The caller gains a reference: in the holder, or a manual one if that is null. Any output may
  // be null. An exception from a callback becomes UNKNOWN, here and for the waiters.
  Status CompileIfKeyAbsent(const TpuCompilationCacheKey &key, const SessionMetadata *,
                            CompilationRefHolder *per_step_ref_holder, int64_t *uid,
                            std::vector<std::string> *proto_key,
                            std::vector<std::string> *sharding_key,
                            std::vector<bool> *may_modify_variables,
                            std::vector<std::string> *hlo_metadatas,
                            const std::function<Status(TpuProgramGroupInterface *)> &compile,
                            const Within &within = {}) {
    Callbacks callbacks{key, compile, {}};
    auto c_key = PODLINK_INIT(PodlinkCompilationKey);
    c_key.prefix = key.prefix.data(), c_key.prefix_bytes = key.prefix.size();
    c_key.has_guaranteed_const = key.has_guaranteed_const;
    c_key.session_handle = key.session_handle.data();
    c_key.session_handle_bytes = key.session_handle.size();
    if (key.guaranteed_const_fingerprint) c_key.guaranteed_const_fingerprint = Fingerprint;
    c_key.user_data = &callbacks;
    c_key.debug_string = key.debug_string.c_str();

    int64_t unwanted;
    PodlinkCoreList cores{};
    PODLINK_RETURN_IF_ERROR(Call(::CompileIfKeyAbsent, &c_key,
                                 per_step_ref_holder ? per_step_ref_holder->handle() : 0,
                                 uid ? uid : &unwanted, &cores, compile ? Compile : nullptr,
                                 &callbacks, within.timeout_us(), within.cancellation()));
    Handle owner(cores.owner);
    Collect(cores, proto_key, ProtoKey);
    Collect(cores, sharding_key,
            [](const PodlinkCore &core) { return core.has_sharding ? ProtoKey(core) : ""; });
    Collect(cores, may_modify_variables,
            [](const PodlinkCore &core) { return core.may_modify_variables; });
    Collect(cores, hlo_metadatas, [](const PodlinkCore &core) {
      return std::string_view(static_cast<const char *>(core.metadata), core.metadata_bytes);
    });
    return {};
  }

  // End it with Unref or delete.
  CompilationRefHolder *MakePerStepRefHolder() { return new CompilationRefHolder(handle()); }

  Status Release(int64_t uid) { return Call(TpuCompilationCacheRelease, uid); }
  Status MarkEntryForEviction(int64_t uid) { return Call(::MarkEntryForEviction, uid); }
  Status DisableCompilation(bool disabled = true) {
    return Call(PodlinkCompilationCacheDisable, disabled);
  }

  Status Lookup(const std::string &proto_key, std::unique_ptr<CompilationCacheEntryRef> *entry) {
    return Pin(entry, TpuCompilationCacheLookup, proto_key.data(), proto_key.size());
  }
  Status Lookup(int64_t uid, int proto_index, std::unique_ptr<CompilationCacheEntryRef> *entry) {
    return Pin(entry, TpuCompilationCacheLookupByUid, uid, proto_index);
  }

  Status GetKeysFromUid(int64_t uid, std::vector<std::string> *keys) {
    PodlinkCoreList cores{};
    PODLINK_RETURN_IF_ERROR(Call(::GetKeysFromUid, uid, &cores));
    Handle owner(cores.owner);
    Collect(cores, keys, ProtoKey);
    return {};
  }

 private:
  struct Callbacks {
    const TpuCompilationCacheKey &key;
    const std::function<Status(TpuProgramGroupInterface *)> &compile;
    std::string fingerprint;
  };

  static PodlinkCode Fingerprint(void *context, const void **data, size_t *size,
                                 PodlinkError *error) noexcept {
    return internal::Report(error, [&, callbacks = static_cast<Callbacks *>(context)] {
      callbacks->fingerprint = callbacks->key.guaranteed_const_fingerprint();
      *data = callbacks->fingerprint.data(), *size = callbacks->fingerprint.size();
      return OkStatus();
    });
  }

  static PodlinkCode Compile(void *context, PodlinkCompilation compilation,
                             PodlinkError *error) noexcept {
    TpuProgramGroupInterface group(compilation);
    return internal::Report(error,
                            [&] { return static_cast<Callbacks *>(context)->compile(&group); });
  }

  static std::string ProtoKey(const PodlinkCore &core) {
    return {core.proto_key, core.proto_key_bytes};
  }

  template <typename T, typename Field>
  static void Collect(const PodlinkCoreList &cores, std::vector<T> *list, Field field) {
    if (!list) return;
    list->clear();
    for (size_t i = 0; i < cores.count; i++) list->push_back(T(field(cores.cores[i])));
  }

  template <typename Function, typename... Arguments>
  Status Call(Function function, Arguments... arguments) {
    return status_.ok() ? internal::Call(function, handle(), arguments...) : status_;
  }

  template <typename Function, typename... Arguments>
  Status Pin(std::unique_ptr<CompilationCacheEntryRef> *entry, Function lookup,
             Arguments... arguments) {
    if (!entry) return errors::InvalidArgument("Lookup: the output is null");
    entry->reset();
    Handle pin;
    PODLINK_RETURN_IF_ERROR(Call(lookup, arguments..., pin.out()));
    *entry = std::make_unique<CompilationCacheEntryRef>(std::move(pin));
    return {};
  }

  Status status_;
  Handle handle_;
};

}  // namespace tpu
}  // namespace podlink

#endif
