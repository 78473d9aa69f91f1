// Conversions that report their failure, for the tensors of podlink/tensorflow.hpp and torch.hpp.
#ifndef PODLINK_CONVERT_HPP
#define PODLINK_CONVERT_HPP

#include <type_traits>
#include <utility>
#include <vector>

#include "podlink/tensor.hpp"

namespace podlink {

// Converts a framework's tensor, shape or data type to podlink's, or the other way.
template <typename To, typename From>
StatusOr<To> Convert(const From &from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else if constexpr (std::is_same_v<To, Tensor> || std::is_same_v<To, TensorShape> ||
                       std::is_same_v<To, DataType>) {
    return internal::Bridge<To, From>::In(from);
  } else {
    return internal::Bridge<From, To>::Out(from);
  }
}

// Convert for each of a list.
template <typename To, typename From>
StatusOr<std::vector<To>> Convert(const std::vector<From> &list) {
  std::vector<To> converted;
  converted.reserve(list.size());
  for (const From &from : list) {
    StatusOr<To> to = Convert<To>(from);
    if (!to.ok())
      return Status(to.status().code(),
                    "tensor " + std::to_string(converted.size()) + ": " + to.status().message());
    converted.push_back(*std::move(to));
  }
  return converted;
}

// Makes a FinishResponseCB of one that takes a framework's tensor. If the response cannot be
// converted, its status says why.
template <typename AnyTensor, typename Callback>
auto ResponseCallbackOf(Callback callback) {
  return
      [callback = std::move(callback)](const Tensor &tensor, bool is_dead, Status status) mutable {
        StatusOr<AnyTensor> theirs = Convert<AnyTensor>(tensor);
        status.Update(theirs.status());
        callback(std::move(theirs).value_or(AnyTensor()), is_dead, status);
      };
}

// Makes a Function of one whose inputs and outputs are vectors of a framework's tensors.
template <typename AnyTensor, typename Callback>
auto FunctionOf(Callback function) {
  return [function = std::move(function)](const auto &call, const std::vector<Tensor> &inputs,
                                          std::vector<Tensor> *outputs) mutable -> Status {
    PODLINK_ASSIGN_OR_RETURN(const auto theirs, Convert<AnyTensor>(inputs));
    std::vector<AnyTensor> results;
    PODLINK_RETURN_IF_ERROR(function(call, theirs, &results));
    PODLINK_ASSIGN_OR_RETURN(*outputs, Convert<Tensor>(results));
    return {};
  };
}

}  // namespace podlink

#endif
