// Sources: the streams of elements that task runners and feeds hand out.
#ifndef PODLINK_SOURCE_HPP
#define PODLINK_SOURCE_HPP

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "podlink/batch.hpp"
#include "podlink/source.h"
#include "podlink/task_iterator.hpp"

namespace podlink {
namespace internal {

// Reads a user's iterator, and describes its elements for the C interface.
class Puller {
 public:
  static StatusOr<std::unique_ptr<Puller>> Create(std::unique_ptr<AnyTaskIterator> iterator) {
    std::vector<std::string> names = iterator->TensorNames();
    auto puller = std::make_unique<Puller>();
    puller->iterator_ = std::move(iterator);
    puller->name_count_ = names.size();
    if (!names.empty()) {
      PODLINK_ASSIGN_OR_RETURN(puller->structure_, StructureFromNames(names));
    }
    return puller;
  }

  // *end starts false. *batch is valid until the next call.
  Status Next(PodlinkBatch *batch, bool *end) {
    element_.clear();
    PODLINK_RETURN_IF_ERROR(iterator_->NextForLibrary(element_, *end));
    if (!*end && name_count_ > 0 && element_.size() != name_count_)
      return errors::InvalidArgument("the iterator gave ", element_.size(), " tensors, but has ",
                                     name_count_, " TensorNames");
    if (*end) element_.clear();
    PODLINK_ASSIGN_OR_RETURN(*batch, DescribeBatch(element_, room_, structure_));
    return {};
  }
  void Cancel() noexcept { iterator_->OnCancel(); }

 private:
  std::unique_ptr<AnyTaskIterator> iterator_;
  size_t name_count_ = 0;
  std::string structure_;
  std::vector<Tensor> element_;
  std::vector<PodlinkTensor> room_;
};

}  // namespace internal

// Serves one runner or feed, and may be destroyed once that has taken it.
class Source {
 public:
  // A source that the library pulls from.
  static StatusOr<Source> FromIterator(std::unique_ptr<AnyTaskIterator> iterator) {
    if (!iterator) return errors::InvalidArgument("the source's iterator is null");
    int64_t cardinality = iterator->Cardinality();
    return FromIterator(std::move(iterator), cardinality);
  }
  static StatusOr<Source> FromIterator(std::unique_ptr<AnyTaskIterator> iterator,
                                       int64_t cardinality) {
    if (!iterator) return errors::InvalidArgument("the source's iterator is null");
    PODLINK_ASSIGN_OR_RETURN(auto puller, internal::Puller::Create(std::move(iterator)));
    PodlinkIterator table{sizeof table, puller.get(), GetNext, Cancel, Destroy};
    Source source;
    PODLINK_RETURN_IF_ERROR(
        internal::Call(PodlinkSourceFromIterator, &table, cardinality, source.handle_.out()));
    static_cast<void>(puller.release());
    return source;
  }

  // A source to fill with Put. If it is destroyed before End, its readers get ABORTED.
  static StatusOr<Source> Create(int64_t cardinality = kUnknownCardinality) {
    Source source;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkSourceCreate, cardinality, source.handle_.out()));
    return source;
  }

  // Waits for room and adds an element, whose tensors are shared. CANCELLED is the cue to stop.
  Status Put(const std::vector<Tensor> &element, Within within = {}) const {
    return PutWithStructure(element, {}, within);
  }
  // Put for an element whose tensors have names.
  Status PutBatch(const Batch &element, Within within = {}) const {
    return PutWithStructure(element.tensors(), element.structure(), within);
  }

  // Put for a failure, which one call gets in place of an element.
  Status PutError(const Status &failure, Within within = {}) const {
    PodlinkError described;
    failure.CopyTo(&described);
    return internal::Call(PodlinkSourcePutError, handle(), &described, within.timeout_us(),
                          within.cancellation());
  }

  // After the elements, every call gets the end of sequence, or `failure` if that is not OK.
  Status End(const Status &failure = {}) const {
    PodlinkError described;
    failure.CopyTo(&described);
    return internal::Call(PodlinkSourceEnd, handle(), &described);
  }

  PodlinkSource handle() const { return handle_.get(); }

 private:
  static PodlinkCode GetNext(void *puller, PodlinkBatch *batch, bool *end,
                             PodlinkError *error) noexcept {
    return internal::Report(
        error, [&] { return static_cast<internal::Puller *>(puller)->Next(batch, end); });
  }
  static void Cancel(void *puller) noexcept { static_cast<internal::Puller *>(puller)->Cancel(); }
  static void Destroy(void *puller) noexcept { delete static_cast<internal::Puller *>(puller); }

  Source() = default;

  Status PutWithStructure(const std::vector<Tensor> &tensors, std::string_view structure,
                          Within within) const {
    std::vector<PodlinkTensor> room;
    PODLINK_ASSIGN_OR_RETURN(PodlinkBatch batch, internal::DescribeBatch(tensors, room, structure));
    PodlinkBatchList list{&batch, 1, 0};
    return internal::Call(PodlinkSourcePut, handle(), &list, within.timeout_us(),
                          within.cancellation());
  }

  Handle handle_;
};

}  // namespace podlink

#endif
