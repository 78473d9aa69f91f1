// The iterators that users write, and that sources read.
#ifndef PODLINK_TASK_ITERATOR_HPP
#define PODLINK_TASK_ITERATOR_HPP

#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "podlink/convert.hpp"
#include "podlink/source.h"

namespace podlink {

inline constexpr int64_t kInfiniteCardinality = PODLINK_INFINITE_CARDINALITY;
inline constexpr int64_t kUnknownCardinality = PODLINK_UNKNOWN_CARDINALITY;

namespace model {
class Model;  // tf.data's autotuning model, of which podlink has none
}

namespace internal {
class Puller;
}

// What runners and feeds take. Derive from TaskIterator, or from a twin in an optional header.
class AnyTaskIterator {
 public:
  virtual ~AnyTaskIterator() = default;

  virtual int64_t Cardinality() const = 0;
  // Names the tensors of every element, as Batch::FromNamed does. It is asked once, before GetNext.
  virtual std::vector<std::string> TensorNames() const { return {}; }
  // Asks a GetNext that is blocked, or about to start, to return. It runs on another thread.
  virtual void OnCancel() noexcept {}
  virtual std::shared_ptr<model::Model> model() const { return nullptr; }

 private:
  friend class internal::Puller;
  virtual Status NextForLibrary(std::vector<Tensor> &element, bool &end_of_sequence) = 0;
};

// An override cannot change a method's types, so there is one of these for each set of them.
template <typename AnyTensor, typename AnyStatus = Status,
          typename Saved = StatusOr<std::vector<AnyTensor>>>
class TaskIteratorOf : public AnyTaskIterator {
 public:
  // `element` starts empty and `end_of_sequence` false. The tensors are shared with the readers,
  // not copied, so do not write to them afterwards.
  virtual AnyStatus GetNext(std::vector<AnyTensor> &element, bool &end_of_sequence) = 0;

  virtual Saved Save() { return errors::Unimplemented("this iterator cannot be saved"); }
  virtual AnyStatus Restore(const std::vector<AnyTensor> & /*saved*/) {
    return errors::Unimplemented("this iterator cannot be restored");
  }

 private:
  Status NextForLibrary(std::vector<Tensor> &element, bool &end_of_sequence) final {
    if constexpr (std::is_same_v<AnyTensor, Tensor>) {
      return GetNext(element, end_of_sequence);
    } else {
      std::vector<AnyTensor> theirs;
      PODLINK_RETURN_IF_ERROR(GetNext(theirs, end_of_sequence));
      if (end_of_sequence) return {};
      PODLINK_ASSIGN_OR_RETURN(element, Convert<Tensor>(theirs));
      return {};
    }
  }
};

// What the user implements. The library calls GetNext on threads of its own, one call at a time,
// and destroys the iterator on one of them. An exception reaches the reader as UNKNOWN.
class TaskIterator : public TaskIteratorOf<Tensor> {};

}  // namespace podlink

#endif
