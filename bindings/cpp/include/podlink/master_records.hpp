// The C++ requests and responses of a master to and from the structs of podlink/master.h.
#ifndef PODLINK_MASTER_RECORDS_HPP
#define PODLINK_MASTER_RECORDS_HPP

#include <forward_list>
#include <memory>
#include <string>
#include <vector>

#include "podlink/batch.hpp"
#include "podlink/master.h"
#include "podlink/master_messages.hpp"

namespace podlink::internal {

inline PodlinkSpan SpanOf(const std::string &bytes) { return {bytes.data(), bytes.size()}; }

// Holds what one request points to, besides the strings and tensors that it was made of.
class RequestRoom {
 public:
  // Not OK if some text would be cut short, or a tensor cannot be described.
  const Status &status() const { return status_; }

  const char *Text(const std::string &text) {
    status_.Update(CheckText(text, "a name or handle"));
    return text.c_str();
  }

  template <typename Item>
  PodlinkNames Names(const std::vector<Item> &items) {
    if (items.empty()) return {};
    std::vector<const char *> &names = names_.emplace_front();
    for (const Item &item : items) names.push_back(Text(NameOf(item)));
    return {names.data(), names.size()};
  }

  template <typename Message>
  PodlinkSignature Signature(const Message &message) {
    return {Names(message.feed()), Names(message.fetch()), Names(message.target())};
  }

  // A room holds one list of values.
  template <typename Item>
  PodlinkBatchList Values(const std::vector<Item> &items) {
    for (const Item &item : items)
      batches_.push_back({Keep(TensorOf(item).Describe()), 1, nullptr, 0, 0, false});
    return {batches_.data(), batches_.size(), 0};
  }
  PodlinkBatchList Values(const std::vector<Batch> &values) {
    for (const Batch &value : values)
      batches_.push_back(
          Keep(DescribeBatch(value.tensors(), views_.emplace_front(), value.structure())));
    return {batches_.data(), batches_.size(), 0};
  }

 private:
  template <typename T>
  T Keep(const StatusOr<T> &described) {
    if (!described.ok()) status_.Update(described.status());
    return described.value_or(T());
  }

  static const std::string &NameOf(const std::string &name) { return name; }
  static const std::string &NameOf(const NamedTensorProto &named) { return named.name(); }
  static const Tensor &TensorOf(const Tensor &tensor) { return tensor; }
  static const Tensor &TensorOf(const NamedTensorProto &named) { return named.tensor(); }

  Status status_;
  std::forward_list<std::vector<const char *>> names_;
  std::forward_list<std::vector<PodlinkTensor>> views_;
  std::vector<PodlinkBatch> batches_;
};

// Takes `owner` over, and replaces the tensors with one for each value.
inline Status TakeValues(const PodlinkBatchList &values, PodlinkHandle owner,
                         std::vector<Tensor> *tensors) {
  tensors->clear();
  if (owner == 0) return {};
  auto shared = std::make_shared<const Handle>(Handle(owner));
  for (size_t i = 0; i < values.count; i++) {
    if (values.batches[i].count != 1)
      return errors::InvalidArgument("value ", i, " holds ", values.batches[i].count,
                                     " tensors, but C++ takes one, except in ExposeWithBatches and "
                                     "CallPeerWithBatches");
    tensors->emplace_back(values.batches[i].tensors[0], shared);
  }
  SplitOwner(*tensors);
  return {};
}

// TakeValues for values of any number of tensors.
inline Status TakeValues(const PodlinkBatchList &values, PodlinkHandle owner,
                         std::vector<Batch> *batches) {
  batches->clear();
  auto shared = std::make_shared<const Handle>(Handle(owner));
  std::vector<Tensor> all;
  for (size_t i = 0; i < values.count; i++)
    for (size_t j = 0; j < values.batches[i].count; j++)
      all.emplace_back(values.batches[i].tensors[j], shared);
  SplitOwner(all);
  const Tensor *next = all.data();
  for (size_t i = 0; i < values.count; i++) {
    const PodlinkBatch &value = values.batches[i];
    batches->emplace_back(std::vector<Tensor>(next, next + value.count), StructureOf(value));
    next += value.count;
  }
  return {};
}

inline Status TakeResult(const PodlinkStepResult &result, std::vector<Tensor> *tensors,
                         RunMetadata *metadata) {
  const char *bytes = static_cast<const char *>(result.metadata.data);
  metadata->set_executor_metadata(std::string(bytes, bytes + result.metadata.size));
  return TakeValues(result.values, result.owner, tensors);
}

inline std::vector<DeviceAttributes> CopyDevices(const PodlinkDevice *devices, size_t count) {
  std::vector<DeviceAttributes> copies(count);
  for (size_t i = 0; i < count; i++) {
    copies[i].set_name(devices[i].name);
    copies[i].set_device_type(devices[i].type);
    copies[i].set_memory_limit(devices[i].memory_bytes);
  }
  return copies;
}

}  // namespace podlink::internal

#endif
