// Reference-counted resources, and TensorFlow's manager of them.
#ifndef PODLINK_RESOURCE_MGR_HPP
#define PODLINK_RESOURCE_MGR_HPP

#include <atomic>
#include <string>
#include <typeinfo>

#include "podlink/handle.hpp"
#include "podlink/pod_state.h"

namespace podlink {

// Made with `new`, which gives the first reference. The last Unref deletes it.
class ResourceBase {
 public:
  ResourceBase() = default;
  ResourceBase(const ResourceBase &) = delete;
  ResourceBase &operator=(const ResourceBase &) = delete;

  void Ref() const { references_.fetch_add(1, std::memory_order_relaxed); }
  // Returns true if that was the last reference.
  bool Unref() const {
    if (references_.fetch_sub(1, std::memory_order_acq_rel) != 1) return false;
    delete this;
    return true;
  }
  bool RefCountIsOne() const { return references_.load(std::memory_order_acquire) == 1; }
  virtual std::string DebugString() const = 0;

 protected:
  virtual ~ResourceBase() = default;

 private:
  mutable std::atomic<int64_t> references_{1};
};

namespace core {

// Drops a reference, which may be null, at the end of a scope.
class ScopedUnref {
 public:
  explicit ScopedUnref(const ResourceBase *resource) : resource_(resource) {}
  ScopedUnref(const ScopedUnref &) = delete;
  ScopedUnref &operator=(const ScopedUnref &) = delete;
  ~ScopedUnref() {
    if (resource_) resource_->Unref();
  }

 private:
  const ResourceBase *resource_;
};

}  // namespace core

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
  template <typename T>
  Status Lookup(const std::string &container, const std::string &name, T **resource) const {
    if (!resource) return errors::InvalidArgument("look up \"", name, "\": the output is null");
    Handle found;
    void *object = nullptr;
    PODLINK_RETURN_IF_ERROR(At(ResourceMgrLookup, container, typeid(T).name(), name, found.out()));
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkResourceObject, found.get(), &object));
    // Types that are private to two files can have the same name.
    T *typed = dynamic_cast<T *>(static_cast<ResourceBase *>(object));
    if (!typed) return errors::NotFound("resource \"", name, "\" is of another type");
    typed->Ref();
    *resource = typed;
    return {};
  }

  // Drops the manager's reference.
  template <typename T>
  Status Delete(const std::string &container, const std::string &name) {
    return At(ResourceMgrDelete, container, typeid(T).name(), name);
  }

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
    Status status = internal::Call(PodlinkResourceCreate, resource, Drop, reference.out());
    if (status.ok()) return At(function, container, type, name, reference.get());
    resource->Unref();
    return status;
  }

  static void Drop(void *resource) noexcept { static_cast<ResourceBase *>(resource)->Unref(); }

  std::string default_container_;
  Status status_;
  Handle handle_;
};

}  // namespace podlink

#endif
