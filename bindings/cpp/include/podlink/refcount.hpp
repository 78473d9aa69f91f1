// Reference counting, with the names of TensorFlow's refcount.h.
#ifndef PODLINK_REFCOUNT_HPP
#define PODLINK_REFCOUNT_HPP

#include <atomic>
#include <cstdint>
#include <memory>

namespace podlink::core {

// Made with `new`, which gives the first reference. The last Unref deletes it.
class RefCounted {
 public:
  RefCounted() = default;
  RefCounted(const RefCounted &) = delete;
  RefCounted &operator=(const RefCounted &) = delete;

  void Ref() const { references_.fetch_add(1, std::memory_order_relaxed); }
  // Returns true if that was the last reference.
  bool Unref() const {
    if (references_.fetch_sub(1, std::memory_order_acq_rel) != 1) return false;
    delete this;
    return true;
  }
  int64_t RefCount() const { return references_.load(std::memory_order_acquire); }
  bool RefCountIsOne() const { return RefCount() == 1; }

 protected:
  virtual ~RefCounted() = default;

 private:
  mutable std::atomic<int64_t> references_{1};
};

// The rest serves any class with Ref and Unref, so TensorFlow's own too.
struct RefCountDeleter {
  template <typename T>
  void operator()(const T *object) const {
    object->Unref();
  }
};

// Owns one reference.
template <typename T>
class RefCountPtr : public std::unique_ptr<T, RefCountDeleter> {
 public:
  using std::unique_ptr<T, RefCountDeleter>::unique_ptr;

  [[nodiscard]] RefCountPtr GetNewRef() const {
    if (*this) this->get()->Ref();
    return RefCountPtr(this->get());
  }
};

template <typename T>
[[nodiscard]] RefCountPtr<T> GetNewRef(T *object) {
  if (object) object->Ref();
  return RefCountPtr<T>(object);
}

// Drops a reference, which may be null, at the end of a scope.
class ScopedUnref {
 public:
  explicit ScopedUnref(const RefCounted *object) : object_(object, Drop<RefCounted>) {}
  template <typename T>
  explicit ScopedUnref(const T *object) : object_(object, Drop<T>) {}
  ScopedUnref(const ScopedUnref &) = delete;
  ScopedUnref &operator=(const ScopedUnref &) = delete;

 private:
  template <typename T>
  static void Drop(const void *object) {
    static_cast<const T *>(object)->Unref();
  }

  std::unique_ptr<const void, void (*)(const void *)> object_;
};

}  // namespace podlink::core

#endif
