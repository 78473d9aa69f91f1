// The requests and responses of TensorFlow's master, with the accessors of its protobuf messages.
// They hold native values: a tensor is a Tensor, and what only an executor reads is a string.
#ifndef PODLINK_MASTER_MESSAGES_HPP
#define PODLINK_MASTER_MESSAGES_HPP

#include <string>
#include <utility>
#include <vector>

#include "podlink/message.hpp"
#include "podlink/tensor.hpp"

namespace podlink {

class ConfigProto : public internal::proto::Message<ConfigProto> {
  PODLINK_REPEATED(std::string, device_filters);
  // As in TensorFlow, it has no effect at this level: pass it to Register or CallOptions.
  PODLINK_FIELD(int64_t, operation_timeout_in_ms);
  PODLINK_FIELD(std::string, cluster_def);
  PODLINK_FIELD(std::string, executor_options);
};

class RunOptions : public internal::proto::Message<RunOptions> {
  // As in TensorFlow, it has no effect at this level: copy it into CallOptions.
  PODLINK_FIELD(int64_t, timeout_in_ms);
  PODLINK_FIELD(std::string, executor_options);
};

class RunMetadata : public internal::proto::Message<RunMetadata> {
  PODLINK_FIELD(std::string, executor_metadata);
};

class NamedTensorProto : public internal::proto::Message<NamedTensorProto> {
  PODLINK_FIELD(std::string, name);
  PODLINK_FIELD(Tensor, tensor);
};

class DeviceAttributes : public internal::proto::Message<DeviceAttributes> {
  PODLINK_FIELD(std::string, name);
  PODLINK_FIELD(std::string, device_type);
  PODLINK_FIELD(int64_t, memory_limit);
};

class CallableOptions : public internal::proto::Message<CallableOptions> {
  PODLINK_REPEATED(std::string, feed);
  PODLINK_REPEATED(std::string, fetch);
  PODLINK_REPEATED(std::string, target);
  PODLINK_FIELD(RunOptions, run_options);
};

class CreateSessionRequest : public internal::proto::Message<CreateSessionRequest> {
  PODLINK_FIELD(std::string, graph_def);
  PODLINK_FIELD(ConfigProto, config);
  PODLINK_FIELD(std::string, target);
};

class CreateSessionResponse : public internal::proto::Message<CreateSessionResponse> {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(int64_t, graph_version);
};

class ExtendSessionRequest : public internal::proto::Message<ExtendSessionRequest> {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(std::string, graph_def);
  PODLINK_FIELD(int64_t, current_graph_version);
};

class ExtendSessionResponse : public internal::proto::Message<ExtendSessionResponse> {
  PODLINK_FIELD(int64_t, new_graph_version);
};

class RunStepRequest : public internal::proto::Message<RunStepRequest> {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_REPEATED(NamedTensorProto, feed);
  PODLINK_REPEATED(std::string, fetch);
  PODLINK_REPEATED(std::string, target);
  PODLINK_FIELD(RunOptions, options);
  PODLINK_FIELD(std::string, partial_run_handle);
  // As in TensorFlow's LocalMaster, errors are returned whatever this says.
  PODLINK_FIELD(bool, store_errors_in_response_body);
  PODLINK_FIELD(int64_t, request_id);
};

class RunStepResponse : public internal::proto::Message<RunStepResponse> {
  PODLINK_REPEATED(NamedTensorProto, tensor);
  PODLINK_FIELD(RunMetadata, metadata);
};

class PartialRunSetupRequest : public internal::proto::Message<PartialRunSetupRequest> {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_REPEATED(std::string, feed);
  PODLINK_REPEATED(std::string, fetch);
  PODLINK_REPEATED(std::string, target);
  PODLINK_FIELD(int64_t, request_id);
};

class PartialRunSetupResponse : public internal::proto::Message<PartialRunSetupResponse> {
  PODLINK_FIELD(std::string, partial_run_handle);
};

class CloseSessionRequest : public internal::proto::Message<CloseSessionRequest> {
  PODLINK_FIELD(std::string, session_handle);
};

class CloseSessionResponse : public internal::proto::Message<CloseSessionResponse> {};

class ListDevicesRequest : public internal::proto::Message<ListDevicesRequest> {
  PODLINK_FIELD(std::string, session_handle);
};

class ListDevicesResponse : public internal::proto::Message<ListDevicesResponse> {
  PODLINK_REPEATED(DeviceAttributes, local_device);
  PODLINK_REPEATED(DeviceAttributes, remote_device);
};

class ResetRequest : public internal::proto::Message<ResetRequest> {
  PODLINK_REPEATED(std::string, container);
  PODLINK_REPEATED(std::string, device_filters);
};

class ResetResponse : public internal::proto::Message<ResetResponse> {};

class MakeCallableRequest : public internal::proto::Message<MakeCallableRequest> {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(CallableOptions, options);
  PODLINK_FIELD(int64_t, request_id);
};

class MakeCallableResponse : public internal::proto::Message<MakeCallableResponse> {
  PODLINK_FIELD(int64_t, handle);
};

class RunCallableRequest : public internal::proto::Message<RunCallableRequest> {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(int64_t, handle);
  PODLINK_REPEATED(Tensor, feed);
  PODLINK_FIELD(int64_t, request_id);
};

class RunCallableResponse : public internal::proto::Message<RunCallableResponse> {
  PODLINK_REPEATED(Tensor, fetch);
  PODLINK_FIELD(RunMetadata, metadata);
};

class ReleaseCallableRequest : public internal::proto::Message<ReleaseCallableRequest> {
  PODLINK_FIELD(std::string, session_handle);
  PODLINK_FIELD(int64_t, handle);
};

class ReleaseCallableResponse : public internal::proto::Message<ReleaseCallableResponse> {};

}  // namespace podlink

#endif
