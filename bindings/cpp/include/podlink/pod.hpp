// Compiling once for a whole pod. podlink/pod.h has the rules.
#ifndef PODLINK_POD_HPP
#define PODLINK_POD_HPP

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "podlink/handle.hpp"
#include "podlink/pod.h"

namespace podlink {

// Any thread may call any method. Destroying it cancels its calls.
class Pod {
 public:
  // Read-only bytes. Copies share them, and they outlive the pod.
  class Program {
   public:
    std::string_view bytes() const { return bytes_; }

   private:
    friend class Pod;
    explicit Program(const PodlinkBytes &fetched)
        : owner_(std::make_shared<Handle>(fetched.owner)), bytes_(fetched.data, fetched.size) {}
    explicit Program(std::shared_ptr<std::string> compiled) : owner_(compiled), bytes_(*compiled) {}

    std::shared_ptr<void> owner_;
    std::string_view bytes_;
  };

  static StatusOr<Pod> Host(PodlinkNode node, const std::vector<int32_t> &devices_per_host,
                            const PodlinkPodOptions *options = nullptr) {
    Pod pod;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkPodHost, node, devices_per_host.data(),
                                           devices_per_host.size(), options, pod.handle_.out()));
    return pod;
  }

  static StatusOr<Pod> Join(PodlinkNode node, const std::string &address,
                            const PodlinkPodOptions *options = nullptr, const Within &within = {}) {
    Pod pod;
    PODLINK_RETURN_IF_ERROR(internal::CheckText(address, "the address"));
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkPodJoin, node, address.c_str(), options,
                                           within.timeout_us(), within.cancellation(),
                                           pod.handle_.out()));
    return pod;
  }

  // Of all who ask for a key, one runs `compile`, on its own thread. Its failure, or its exception
  // as UNKNOWN, goes to that caller and to all who were waiting. `within` bounds the wait for the
  // program, and again the handing in of a compiled one.
  StatusOr<Program> CompileIfAbsent(std::string_view key,
                                    const std::function<StatusOr<std::string>()> &compile,
                                    const Within &within = {}) const {
    if (!compile) return errors::InvalidArgument("CompileIfAbsent: the compiler is null");
    PodlinkBytes theirs{};
    Handle turn;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkPodBegin, handle_.get(), key.data(), key.size(),
                                           within.timeout_us(), within.cancellation(), &theirs,
                                           turn.out()));
    if (!turn.get()) return Program(theirs);

    auto ours = std::make_shared<std::string>();
    PodlinkError failure;
    auto run = [&] {
      StatusOr<std::string> result = compile();
      if (result.ok()) *ours = *std::move(result);
      return Status(result.status());
    };
    if (internal::Report(&failure, run) != PODLINK_OK) {
      // If the host does not hear of it, a waiter takes over.
      PodlinkPodFail(turn.get(), &failure, within.timeout_us(), within.cancellation(), nullptr);
      return Status(failure);
    }
    bool accepted = false;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkPodComplete, turn.get(), ours->data(),
                                           ours->size(), within.timeout_us(), within.cancellation(),
                                           &accepted, &theirs));
    return accepted ? Program(ours) : Program(theirs);
  }

  // The JSON of PodlinkPodStats.
  StatusOr<std::string> Stats() const {
    return internal::FetchString(PodlinkPodStats, handle_.get());
  }

 private:
  Pod() = default;
  Handle handle_;
};

}  // namespace podlink

#endif
