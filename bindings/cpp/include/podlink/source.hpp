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
    std::vector<std::string> names = iterator->TensorNames();
    std::unique_ptr<Puller> puller(new Puller{std::move(iterator), names.size(), {}, {}, {}});
    if (!names.empty()) {
      PODLINK_ASSIGN_OR_RETURN(puller->structure, StructureFromNames(names));
    }
    PodlinkIterator table{sizeof table, puller.get(), Puller::GetNext, Puller::Cancel,
                          Puller::Destroy};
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
  struct Puller {
    std::unique_ptr<AnyTaskIterator> iterator;
    size_t name_count;
    std::string structure;
    std::vector<Tensor> element;
    std::vector<PodlinkTensor> room;

    static PodlinkCode GetNext(void *context, PodlinkBatch *batch, bool *end,
                               PodlinkError *error) noexcept {
      return internal::Report(error, [&]() -> Status {
        auto &self = *static_cast<Puller *>(context);
        self.element.clear();
        PODLINK_RETURN_IF_ERROR(self.iterator->NextForLibrary(self.element, *end));
        if (!*end && self.name_count > 0 && self.element.size() != self.name_count)
          return errors::InvalidArgument("the iterator gave ", self.element.size(),
                                         " tensors, but has ", self.name_count, " TensorNames");
        if (*end) self.element.clear();
        PODLINK_ASSIGN_OR_RETURN(*batch,
                                 internal::DescribeBatch(self.element, self.room, self.structure));
        return {};
      });
    }
    static void Cancel(void *context) noexcept {
      static_cast<Puller *>(context)->iterator->OnCancel();
    }
    static void Destroy(void *context) noexcept { delete static_cast<Puller *>(context); }
  };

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
