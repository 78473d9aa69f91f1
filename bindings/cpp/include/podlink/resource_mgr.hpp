// TensorFlow's manager of reference-counted resources.
#ifndef PODLINK_RESOURCE_MGR_HPP
#define PODLINK_RESOURCE_MGR_HPP

#include <string>
#include <typeinfo>

#include "podlink/handle.hpp"
#include "podlink/pod_state.h"
#include "podlink/refcount.hpp"

namespace podlink {

class ResourceBase : public core::RefCounted {
 public:
  virtual std::string DebugString() const = 0;
  virtual int64_t MemoryUsed() const { return 0; }

 protected:
  ~ResourceBase() override = default;
};

// Maps a container, a type and a name to a resource, and holds one reference to each until it is
// deleted or the manager is destroyed. Any thread may call any method.
class ResourceMgr {
 public:
  explicit ResourceMgr(std::string default_container = "localhost")
      : default_container_(std::move(default_container)) {
    status_ = internal::CheckText(default_container_, "the default container");
    status_.Update(
        internal::Call(PodlinkResourceMgrCreate, default_container_.c_str(), handle_.out()));
  }

  const std::string &default_container() const { return default_container_; }

  // Takes over a reference, even if it fails because the name is taken.
  template <typename T>
  Status Create(const std::string &container, const std::string &name, T *resource) {
    return Put(ResourceMgrCreate, container, typeid(T).name(), name, resource);
  }

  // Create that drops an earlier resource. No reader finds the name empty in between.
  template <typename T>
  Status Replace(const std::string &container, const std::string &name, T *resource) {
    return Put(PodlinkResourceMgrReplace, container, typeid(T).name(), name, resource);
  }

  // Gives a reference that the caller must drop.
  template <typename T, bool use_dynamic_cast = false>
  Status Lookup(const std::string &container, const std::string &name, T **resource) const {
    return Get(ResourceMgrLookup, container, name, resource);
  }

  // Lookup that first calls `creator(T **)` if there is no such resource. The manager takes over
  // the reference that this gives. Other callers of the name wait, and try in turn if it fails.
  template <typename T, bool use_dynamic_cast = false, typename Creator>
  Status LookupOrCreate(const std::string &container, const std::string &name, T **resource,
                        Creator creator, const Within &within = {}) {
    auto create = [](void *context, PodlinkResource *out, PodlinkError *error) noexcept {
      return internal::Report(error, [&]() -> Status {
        T *made = nullptr;
        PODLINK_RETURN_IF_ERROR((*static_cast<Creator *>(context))(&made));
        if (!made) return errors::Internal("the creator of a resource returned OK, but made none");
        return Wrap(made, out);
      });
    };
    if (resource) *resource = nullptr;
    return Get(PodlinkResourceMgrLookupOrCreate, container, name, resource, +create,
               static_cast<void *>(&creator), within.timeout_us(), within.cancellation());
  }

  // Drops the manager's reference.
  template <typename T>
  Status Delete(const std::string &container, const std::string &name) {
    return At(ResourceMgrDelete, container, typeid(T).name(), name);
  }

  // Delete for all that is in a container, which need not exist.
  Status Cleanup(const std::string &container) {
    PODLINK_RETURN_IF_ERROR(status_);
    PODLINK_RETURN_IF_ERROR(internal::CheckText(container, "the container"));
    return internal::Call(PodlinkResourceMgrCleanup, handle_.get(), container.c_str());
  }
  // Cleanup for every container.
  void Clear() { PodlinkResourceMgrClear(handle_.get(), nullptr); }

 private:
  template <typename Function, typename... Rest>
  Status At(Function function, const std::string &container, const char *type,
            const std::string &name, Rest... rest) const {
    PODLINK_RETURN_IF_ERROR(status_);
    PODLINK_RETURN_IF_ERROR(internal::CheckText(container, "the container"));
    PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the resource's name"));
    return internal::Call(function, handle_.get(), container.c_str(), type, name.c_str(), rest...);
  }

  template <typename Function>
  Status Put(Function function, const std::string &container, const char *type,
             const std::string &name, ResourceBase *resource) {
    if (!resource) return errors::InvalidArgument("create \"", name, "\": the resource is null");
    Handle reference;  // if the manager takes it, releasing it again is refused, and harmless
    PODLINK_RETURN_IF_ERROR(Wrap(resource, reference.out()));
    return At(function, container, type, name, reference.get());
  }

  template <typename Function, typename T, typename... Rest>
  Status Get(Function function, const std::string &container, const std::string &name, T **resource,
             Rest... rest) const {
    if (!resource) return errors::InvalidArgument("look up \"", name, "\": the output is null");
    Handle found;
    void *object = nullptr;
    PODLINK_RETURN_IF_ERROR(At(function, container, typeid(T).name(), name, rest..., found.out()));
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkResourceObject, found.get(), &object));
    // Types that are private to two files can have the same name.
    T *typed = dynamic_cast<T *>(static_cast<ResourceBase *>(object));
    if (!typed) return errors::NotFound("resource \"", name, "\" is of another type");
    typed->Ref();
    *resource = typed;
    return {};
  }

  // Takes over a reference, even if it fails.
  static Status Wrap(ResourceBase *resource, PodlinkResource *out) {
    Status status = internal::Call(PodlinkResourceCreate, resource, Drop, out);
    if (!status.ok()) resource->Unref();
    return status;
  }

  static void Drop(void *resource) noexcept { static_cast<ResourceBase *>(resource)->Unref(); }

  std::string default_container_;
  Status status_;
  Handle handle_;
};

}  // namespace podlink

#endif
