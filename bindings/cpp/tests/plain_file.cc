#include "plain_file.hpp"

#include "../../../capi/dlpack_abi.h"

using namespace podlink;

Tensor ReadOnlySeven() {
  alignas(64) static const int32_t seven = 7;
  static DLManagedTensorVersioned managed{};
  managed.major = DLPACK_MAJOR, managed.flags = DLPACK_READ_ONLY, managed.device_type = DLPACK_CPU;
  managed.data = const_cast<int32_t *>(&seven), managed.bits = 32, managed.lanes = 1;
  return *Tensor::FromDLPack(&managed);
}

StatusOr<Tensor> LastOfFirstElement(std::unique_ptr<AnyTaskIterator> iterator) {
  FirstComeFirstServedTaskRunner runner(std::move(iterator));
  GetElementResult result;
  PODLINK_RETURN_IF_ERROR(runner.GetNext(result));
  return result.components.back();
}
