#include "wrapper.h"

PodlinkCode PodlinkDeviceCheck(int32_t kind, int32_t index, PodlinkBytes *description,
                               PodlinkError *error) {
  return CALL_GO(goPodlinkDeviceCheck(kind, index, description, error));
}
