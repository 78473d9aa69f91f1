// Serving and reading feeds. podlink/feed.h has the rules.
#ifndef PODLINK_FEED_HPP
#define PODLINK_FEED_HPP

#include <algorithm>
#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "podlink/feed.h"
#include "podlink/node.hpp"
#include "podlink/source.hpp"
#include "podlink/upload.hpp"

namespace podlink {
namespace internal {

// They are valid as long as `addresses` is.
inline StatusOr<std::vector<const char *>> AddressTexts(const std::vector<std::string> &addresses) {
  std::vector<const char *> texts;
  for (const std::string &address : addresses) {
    PODLINK_RETURN_IF_ERROR(CheckText(address, "an address"));
    texts.push_back(address.c_str());
  }
  return texts;
}

}  // namespace internal

// The fields of PodlinkServeOptions. Zero selects the default.
struct ServeOptions {
  int64_t consumers = 0;
  int64_t cache_bytes = 0;
  int64_t prefetch_elements = 0;
  int64_t prefetch_bytes = 0;
};

// A source that a node serves under a name. Destroying it closes it, so Wait first.
class Feed {
 public:
  // Takes the source's stream over. Go on using `source` to Put and End.
  static StatusOr<Feed> Serve(const Node &node, const std::string &name, const Source &source,
                              const ServeOptions &options = {}) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the feed's name"));
    auto in = PODLINK_INIT(PodlinkServeOptions);
    in.consumers = options.consumers;
    in.cache_bytes = options.cache_bytes;
    in.prefetch_elements = options.prefetch_elements;
    in.prefetch_bytes = options.prefetch_bytes;
    Feed feed;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkNodeServe, node.handle(), name.c_str(),
                                           source.handle(), &in, feed.handle_.out()));
    return feed;
  }
  static StatusOr<Feed> Serve(const Node &node, const std::string &name,
                              std::unique_ptr<AnyTaskIterator> iterator,
                              const ServeOptions &options = {}) {
    StatusOr<Source> source = Source::FromIterator(std::move(iterator));
    PODLINK_RETURN_IF_ERROR(source.status());
    return Serve(node, name, *source, options);
  }

  // Waits until the feed has been read to its end and at least `readers` have been told so. It
  // gives the source's error, if that failed.
  Status Wait(int32_t readers = 1, Within within = {}) const {
    return internal::Call(PodlinkFeedWait, handle(), readers, within.timeout_us(),
                          within.cancellation());
  }
  // Stops the source and frees the name. Readers count the worker as lost unless it had finished.
  Status Close() const { return internal::Call(PodlinkFeedClose, handle()); }
  // A JSON object.
  StatusOr<std::string> Stats() const { return internal::FetchString(PodlinkFeedStats, handle()); }

  PodlinkFeed handle() const { return handle_.get(); }

 private:
  Feed() = default;

  Handle handle_;
};

// The fields of PodlinkReadOptions. Empty and unset select the default.
struct ReadOptions {
  std::optional<int32_t> consumer;
  std::string trainer;
  bool allow_lost_workers = false;
  OptionalTimeout connect_timeout;
};

// A batch that is in line at a reader, and is not yet taken.
struct PeekedBatch {
  uint64_t id = 0;
  Batch batch;
};

// Reads one feed from any number of workers. Destroying it gives back what it has not taken.
class Reader {
 public:
  class iterator;

  // Takes over a reader of the C interface, such as a pass over a data set. `prepare`, if set, runs
  // before each wait for a batch, which fails if it does.
  explicit Reader(Handle handle, std::function<Status(Within)> prepare = {})
      : handle_(std::move(handle)), prepare_(std::move(prepare)) {}

  // Does not wait for the workers, so reading reports their faults.
  static StatusOr<Reader> Open(const Node &node, const std::string &name,
                               const std::vector<std::string> &addresses,
                               const ReadOptions &options = {}) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the feed's name"));
    PODLINK_ASSIGN_OR_RETURN(auto workers, internal::AddressTexts(addresses));
    auto in = PODLINK_INIT(PodlinkReadOptions);
    PODLINK_RETURN_IF_ERROR(internal::OptionText(options.trainer, "trainer", &in.trainer));
    in.consumer = options.consumer.value_or(0);
    in.has_consumer = options.consumer.has_value();
    in.allow_lost_workers = options.allow_lost_workers;
    in.connect_timeout_us = internal::OptionMicros(options.connect_timeout);
    Reader reader;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkNodeRead, node.handle(), name.c_str(),
                                           workers.data(), workers.size(), &in,
                                           reader.handle_.out()));
    return reader;
  }

  // Takes the next batch, which outlives the reader and the worker, or sets `end_of_sequence`. A
  // time-out or cancellation takes nothing.
  Status GetNext(std::vector<Tensor> &batch, bool &end_of_sequence, Within within = {}) const {
    return Next(batch, end_of_sequence, within, internal::TakeBatch);
  }
  // GetNext that keeps the names of the tensors.
  Status GetNext(Batch &batch, bool &end_of_sequence, Within within = {}) const {
    return Next(batch, end_of_sequence, within, [](const PodlinkBatch &taken) {
      std::string structure = internal::StructureOf(taken);  // while the owner is sure to live
      return Batch(internal::TakeBatch(taken), std::move(structure));
    });
  }

  // Waits for a batch, and makes `line` the next ones, up to `count` of 16 at most, or none at the
  // end. Pass the same `line` each time. It takes none, so call Take before you use the first.
  Status PeekAhead(std::vector<PeekedBatch> &line, size_t count, Within within = {}) const {
    if (prepare_) PODLINK_RETURN_IF_ERROR(prepare_(within));
    std::vector<uint64_t> known(std::min(count, kMaxAhead)), ids(known.size());
    for (size_t i = 0; i < std::min(known.size(), line.size()); i++) known[i] = line[i].id;
    PodlinkBatchList fresh{};
    int64_t losses = 0;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkReaderPeekAhead, handle(), within.timeout_us(),
                                           within.cancellation(), known.data(), ids.data(), count,
                                           &fresh, &losses));
    auto owner = std::make_shared<const Handle>(Handle(fresh.owner));
    std::vector<PeekedBatch> next;
    for (size_t i = 0; i < ids.size() && ids[i] != 0; i++) {
      if (auto at = std::find(known.begin(), known.end(), ids[i]); at != known.end()) {
        next.push_back(line[static_cast<size_t>(at - known.begin())]);
        continue;
      }
      next.push_back({ids[i], internal::ShareBatch(*fresh.batches++, owner)});
    }
    line = std::move(next);
    return {};
  }
  // Takes a batch from PeekAhead. ABORTED means that it is not the first in line: peek again.
  Status Take(uint64_t id) const { return internal::Call(PodlinkReaderTakeId, handle(), id); }

  // A loop's items are StatusOr<std::vector<Tensor>>, so that a failure cannot pass for the end. A
  // failure is the last item. A loop that is left early loses no batch.
  iterator begin() const;
  iterator end() const;

  // A JSON object.
  StatusOr<std::string> Stats() const {
    return internal::FetchString(PodlinkReaderStats, handle());
  }

  PodlinkReader handle() const { return handle_.get(); }

 private:
  static constexpr size_t kMaxAhead = 16;

  Reader() = default;

  template <typename Result, typename Take>
  Status Next(Result &batch, bool &end_of_sequence, Within within, Take take) const {
    batch = Result();
    end_of_sequence = false;
    if (prepare_) PODLINK_RETURN_IF_ERROR(prepare_(within));
    PodlinkBatch taken{};
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkReaderNext, handle(), within.timeout_us(),
                                           within.cancellation(), &taken, &end_of_sequence));
    if (!end_of_sequence) batch = take(taken);
    return {};
  }

  Handle handle_;
  std::function<Status(Within)> prepare_;
};

class Reader::iterator {
 public:
  using iterator_category = std::input_iterator_tag;
  using value_type = StatusOr<std::vector<Tensor>>;
  using difference_type = std::ptrdiff_t;
  using pointer = value_type *;
  using reference = value_type &;

  iterator() = default;

  reference operator*() const { return *item_; }
  pointer operator->() const { return &*item_; }
  iterator &operator++() {
    if (item_->ok()) {
      Fetch();
    } else {
      item_.reset();
    }
    return *this;
  }
  iterator operator++(int) {
    iterator before = *this;
    ++*this;
    return before;
  }

  friend bool operator==(const iterator &a, const iterator &b) {
    return a.item_.has_value() == b.item_.has_value();
  }
  friend bool operator!=(const iterator &a, const iterator &b) { return !(a == b); }

 private:
  friend class Reader;
  explicit iterator(const Reader *reader) : reader_(reader) { Fetch(); }

  void Fetch() {
    item_.reset();
    std::vector<Tensor> batch;
    bool end = false;
    if (Status status = reader_->GetNext(batch, end); !status.ok()) {
      item_.emplace(std::move(status));
    } else if (!end) {
      item_.emplace(std::move(batch));
    }
  }

  const Reader *reader_ = nullptr;
  mutable std::optional<value_type> item_;
};

inline Reader::iterator Reader::begin() const { return iterator(this); }
inline Reader::iterator Reader::end() const { return {}; }

}  // namespace podlink

#endif
