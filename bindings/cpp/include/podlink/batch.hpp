// Tensors with names, as Python's dicts and lists give them. docs/batches.md has the rules.
#ifndef PODLINK_BATCH_HPP
#define PODLINK_BATCH_HPP

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "podlink/tensor.hpp"

namespace podlink {

// The structure that gives tensors these names, in order. It serves any number of batches.
inline StatusOr<std::string> StructureFromNames(const std::vector<std::string> &names) {
  std::vector<const char *> texts;
  for (const std::string &name : names) {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "a tensor's name"));
    texts.push_back(name.c_str());
  }
  return internal::FetchString(PodlinkStructureFromNames, texts.data(), texts.size());
}

// A list of tensors, and the structure that names them. A name is the path that leads to the
// tensor in Python, such as "tokens" or "meta.ids[3]".
class Batch {
 public:
  Batch() = default;
  // With no structure, the names are "[0]", "[1]" and so on.
  explicit Batch(std::vector<Tensor> tensors, std::string structure = {})
      : tensors_(std::move(tensors)), structure_(std::move(structure)) {}

  // Names within one container, such as "meta.id" and "meta.tag", must follow one another.
  static StatusOr<Batch> FromNamed(const std::vector<std::pair<std::string, Tensor>> &named) {
    std::vector<std::string> names;
    Batch batch;
    for (const auto &[name, tensor] : named) {
      names.push_back(name);
      batch.tensors_.push_back(tensor);
    }
    PODLINK_ASSIGN_OR_RETURN(batch.structure_, StructureFromNames(names));
    return batch;
  }

  const std::vector<Tensor> &tensors() const { return tensors_; }
  const std::string &structure() const { return structure_; }

  // One for each tensor. A malformed structure is INVALID_ARGUMENT.
  StatusOr<std::vector<std::string>> Names() const {
    PodlinkBatch outline = Outline();
    PodlinkTensorNames names{};
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkBatchNames, &outline, &names));
    Handle owner(names.owner);
    return std::vector<std::string>(names.names, names.names + names.count);
  }

  // The tensor with a name, or NOT_FOUND. It reads the whole structure, so use Names to find many.
  StatusOr<Tensor> Find(const std::string &name) const {
    PODLINK_RETURN_IF_ERROR(internal::CheckText(name, "the tensor's name"));
    PodlinkBatch outline = Outline();
    size_t index = 0;
    PODLINK_RETURN_IF_ERROR(internal::Call(PodlinkBatchFind, &outline, name.c_str(), &index));
    return tensors_[index];
  }

 private:
  // Enough for the functions on names, which do not read the tensors.
  PodlinkBatch Outline() const {
    return {nullptr, tensors_.size(), structure_.data(), structure_.size(), 0, false};
  }

  std::vector<Tensor> tensors_;
  std::string structure_;
};

namespace internal {

inline std::string StructureOf(const PodlinkBatch &batch) {
  return std::string(batch.structure, batch.structure + batch.structure_bytes);
}

// One of a list of batches from the library, which `owner` keeps alive.
inline Batch ShareBatch(const PodlinkBatch &batch, const std::shared_ptr<const Handle> &owner) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < batch.count; i++) tensors.emplace_back(batch.tensors[i], owner);
  return Batch(std::move(tensors), StructureOf(batch));
}

}  // namespace internal
}  // namespace podlink

#endif
