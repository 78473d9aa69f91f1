// Serving and reading data sets. podlink/dataset.h has the rules.
#ifndef PODLINK_DATASET_HPP
#define PODLINK_DATASET_HPP

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "podlink/dataset.h"
#include "podlink/dataset_serving.hpp"
#include "podlink/feed.hpp"

namespace podlink::dataset {

// What becomes of the last batches of an epoch, if there are fewer than ranks.
enum class Remainder : PodlinkRemainder {
  kDrop = PODLINK_REMAINDER_DROP,
  kPad = PODLINK_REMAINDER_PAD,
  kUneven = PODLINK_REMAINDER_UNEVEN,
};

// The fields of PodlinkDatasetOptions. Zero and unset select the default.
struct Options {
  int32_t rank = 0;
  int32_t world_size = 0;
  Remainder remainder = Remainder::kDrop;
  int32_t interleave = 0;
  int64_t steps = 0;
  int64_t prefetch = 0;
  OptionalTimeout connect_timeout;
};

// Gives the key of an index or a split.
using KeyFunction = std::function<StatusOr<Batch>(int64_t index)>;

// The batches of one rank. Destroying it ends its passes. The methods that take a Within wait for a
// first worker.
class Dataset {
 public:
  // Does not wait for the workers, and asks for no batch before the first pass.
  static StatusOr<Dataset> Open(const Node &node, const std::string &name,
                                const std::vector<std::string> &addresses,
                                const Options &options = {}) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the data set's name"));
    PODLINK_ASSIGN_OR_RETURN(auto workers, internal::AddressTexts(addresses));
    auto in = PODLINK_INIT(PodlinkDatasetOptions);
    in.rank = options.rank;
    in.world_size = options.world_size;
    in.remainder = static_cast<PodlinkRemainder>(options.remainder);
    in.interleave = options.interleave;
    in.steps = options.steps;
    in.prefetch = options.prefetch;
    in.connect_timeout_us = internal::OptionMicros(options.connect_timeout);
    Dataset opened;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkNodeOpenDataset, node.handle(), name.c_str(),
                                           workers.data(), workers.size(), &in,
                                           opened.handle_.out()));
    return opened;
  }

  // Starts a pass, at the start of the epoch or once at a loaded position. One that reaches its end
  // advances the epoch. Reading reports a failure to start, so a loop may run over the result.
  Reader Pass() const { return Begin(0, nullptr); }
  // A pass over a keyed data set, whose workers get key i with index or split i. One thread at a
  // time may read it.
  Reader Pass(std::vector<Batch> keys) const {
    auto count = static_cast<int64_t>(keys.size());
    return Pass(count,
                [keys = std::move(keys)](int64_t i) { return keys[static_cast<size_t>(i)]; });
  }
  // The same with `count` keys, or kInfiniteCardinality. The reading thread asks for them a little
  // ahead of need, and never for those before a loaded position. If `key` fails, so does that read,
  // and the next one asks again.
  Reader Pass(int64_t count, KeyFunction key) const {
    if (!key) return Failed(errors::InvalidArgument("the function for keys is null"));
    if (count < 0 && count != kInfiniteCardinality)
      return Failed(errors::InvalidArgument("the count of keys is ", count,
                                            ", but must be 0 or more, or kInfiniteCardinality"));
    return Begin(count < 0 ? INT64_MAX : count, std::move(key));
  }

  // The rank's steps in a whole epoch. It fails if only reading can tell.
  StatusOr<int64_t> Length(Within within = {}) const {
    int64_t steps = 0;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkDatasetLength, handle(), within.timeout_us(),
                                           within.cancellation(), &steps));
    if (steps >= 0) return steps;
    return errors::FailedPrecondition(
        "the data set has no length, since its splits or keys decide how many batches there are; "
        "for splits, the option `steps` fixes that");
  }
  // What the workers serve, as a JSON object: "length", "splits", "version" and "keyed".
  StatusOr<std::string> Describe(Within within = {}) const {
    return internal::FetchString(PodlinkDatasetDescribe, handle(), within.timeout_us(),
                                 within.cancellation());
  }

  // The epoch that is being read, or between passes the one that is next.
  StatusOr<int64_t> Epoch() const {
    int64_t epoch = 0;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkDatasetEpoch, handle(), &epoch));
    return epoch;
  }
  // Chooses the epoch of the next pass. If it is that already, a loaded position is kept.
  Status SetEpoch(int64_t epoch) const {
    return internal::Call(PodlinkDatasetSetEpoch, handle(), epoch);
  }
  // Has the next pass over a data set with a length start at a step of this rank.
  Status Seek(int64_t epoch, int64_t step, Within within = {}) const {
    return internal::Call(PodlinkDatasetSeek, handle(), epoch, step, within.timeout_us(),
                          within.cancellation());
  }

  // The position after the batches that the latest pass has given, as JSON for a checkpoint.
  StatusOr<std::string> State(Within within = {}) const {
    return internal::FetchString(PodlinkDatasetState, handle(), within.timeout_us(),
                                 within.cancellation());
  }
  // Has the next pass start at a state. That of another data set is FAILED_PRECONDITION.
  Status LoadState(std::string_view state, Within within = {}) const {
    return internal::Call(PodlinkDatasetLoadState, handle(), state.data(), state.size(),
                          within.timeout_us(), within.cancellation());
  }
  // LoadState with those of all ranks, which splits need to resume on another world size.
  Status LoadStates(const std::vector<std::string> &states, Within within = {}) const {
    std::string list = "[";
    for (size_t i = 0; i < states.size(); i++) list.append(i > 0 ? "," : "").append(states[i]);
    return LoadState(list + "]", within);
  }

  // Replaces the workers' addresses, even in mid-pass.
  Status SetAddresses(const std::vector<std::string> &addresses) const {
    PODLINK_ASSIGN_OR_RETURN(auto workers, internal::AddressTexts(addresses));
    return internal::Call(PodlinkDatasetSetAddresses, handle(), workers.data(), workers.size());
  }
  // A JSON object.
  StatusOr<std::string> Stats() const {
    return internal::FetchString(PodlinkDatasetStats, handle());
  }

  PodlinkDataset handle() const { return handle_.get(); }

 private:
  Dataset() = default;

  static Reader Failed(Status why) {
    return Reader(Handle(), [why = std::move(why)](Within) { return why; });
  }

  Reader Begin(int64_t count, KeyFunction key) const {
    Handle pass;
    if (Status status = internal::Call(PodlinkDatasetBegin, handle(), pass.out()); !status.ok())
      return Failed(std::move(status));
    if (!key) return Reader(std::move(pass));
    auto supply = [reader = pass.get(), count, key = std::move(key)](Within within) {
      PodlinkError error;
      PodlinkCode code =
          internal::Report(&error, [&] { return Supply(reader, count, key, within); });
      return code == PODLINK_OK ? Status() : Status(error);
    };
    return Reader(std::move(pass), std::move(supply));
  }

  // Gives a pass the keys that it wants now.
  static Status Supply(PodlinkReader pass, int64_t count, const KeyFunction &key, Within within) {
    int64_t next = 0, wanted = 0;
    auto put = [&](int64_t first, PodlinkBatchList keys, bool last) {
      return internal::Call(PodlinkReaderPutKeys, pass, first, &keys, last, within.timeout_us(),
                            within.cancellation(), &next, &wanted);
    };
    PODLINK_RETURN_IF_ERROR(put(0, {}, false));
    if (wanted == 0) return {};
    int64_t first = std::min(next, count), limit = first + std::min(wanted, count - first);
    std::vector<Batch> keys;
    for (int64_t index = first; index < limit; index++) {
      PODLINK_ASSIGN_OR_RETURN(keys.emplace_back(), key(index));
    }
    std::vector<std::vector<PodlinkTensor>> rooms(keys.size());
    std::vector<PodlinkBatch> described(keys.size());
    for (size_t i = 0; i < keys.size(); i++) {
      PODLINK_ASSIGN_OR_RETURN(
          described[i], internal::DescribeBatch(keys[i].tensors(), rooms[i], keys[i].structure()));
    }
    return put(first, {described.data(), described.size(), 0}, limit == count);
  }

  Handle handle_;
};

}  // namespace podlink::dataset

#endif
